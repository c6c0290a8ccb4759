"""How much a cluster has lost, judged without labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from outlast.cluster.meanings import Meaning, Values
from outlast.stats.estimate import Estimate, mean_of
from outlast.stats.rates import bounded_mean

_VISIBLE_CHANGE = 0.05  # Of the distance between the recorded answers and their average.


@dataclass(frozen=True)
class Health:
    """The accuracy or R² `lost` since commissioning, estimated without labels, and whether to act on it."""

    lost: Estimate
    warning: bool

    @classmethod
    def of(
        cls, meaning: Meaning, answers: Tensor, recorded: Tensor, real: Tensor | None, drop: float
    ) -> Health:
        """From today's answers to anchors that were never learnt from, at the `real` positions or at all."""
        counts = None
        if real is not None:
            answers, recorded, counts = answers[real], recorded[real], real.sum(1)
        rows = meaning.score_lost(answers, recorded).clamp(max=1e6).reshape(len(answers), -1).mean(1).cpu()
        if counts is not None:  # The positions of a row are no independent samples.
            rows = torch.stack([each.mean() for each in rows.split(counts[counts > 0].tolist())])
        likely = mean_of(rows)
        if isinstance(meaning, Values):
            return cls(Estimate(likely.value, max(likely.low, 0), likely.high), likely.high > drop / 2)
        # A few anchors can all keep their class by luck. That is no comfort once their answers have moved.
        lost = bounded_mean(rows)
        moved = not meaning.distance(answers, recorded).mean() <= _VISIBLE_CHANGE * meaning.ignorance(
            recorded
        )
        return cls(lost, likely.high > drop / 2 or (moved and lost.high > drop))
