"""Whether the inputs that are served are like the anchors, for which alone health can speak."""

from collections import deque

import torch
from torch import Tensor

from outlast import batches
from outlast.batches import Batch
from outlast.heads import finite_rows
from outlast.stats.rates import bounded_mean, difference

_REMEMBERED, _FROM_A_BATCH = 128, 16
_USUAL = 0.95  # A row is a stranger if it lies further from the anchors than this share of the witnesses do.


class Recent:
    """Some of the last rows that were served."""

    def __init__(self) -> None:
        self.batches: deque[Batch] = deque()
        self._rows = 0

    def note(self, inputs: Batch) -> None:
        """Remember a few rows of a batch, and forget the oldest."""
        few = batches.take(inputs, batches.spread(batches.count(inputs), _FROM_A_BATCH))
        self.batches.append(batches.each(lambda each: each.detach().clone(), few))
        self._rows += batches.count(few)
        while self._rows - batches.count(self.batches[0]) >= _REMEMBERED:
            self._rows -= batches.count(self.batches.popleft())


def uncovered_share(served: Recent, witnesses: Batch, learnt: Batch) -> float:
    """The share of served rows that are strangers to the anchors, beyond what chance would give.

    The witnesses are anchors that are never learnt from, so they show how far a like row lies from the rest.
    """
    by_shape: dict[object, list[Batch]] = {}
    for batch in served.batches:
        by_shape.setdefault(tuple(each.shape[1:] for each in batches.tensors(batch)), []).append(batch)
    groups = [batches.concatenate(alike) for alike in by_shape.values()]
    usual = _distances(witnesses, learnt)
    found = torch.cat([usual[:0], *(_distances(rows, learnt)[finite_rows(rows).cpu()] for rows in groups)])
    if not len(found):
        return 0.0
    far = 1.001 * usual.quantile(_USUAL, interpolation="higher") + 1e-3
    excess = difference(*(bounded_mean(each > far) for each in (found, usual)))
    return excess.value if excess.low > 0 else 0.0


def _distances(rows: Batch, learnt: Batch) -> Tensor:
    if isinstance(rows, dict) and isinstance(learnt, dict):
        learnt, rows = ({key: each[key] for key in rows if key in learnt} for each in (learnt, rows))
    return torch.stack(batches.tensors(batches.each(_distance, rows, learnt))).sum(0).cpu()


def _distance(rows: Tensor, learnt: Tensor) -> Tensor:
    """For tokens, the share that no anchor has. For numbers, to the nearest anchor, over their range."""
    if not learnt.is_floating_point():
        return torch.isin(rows.long(), learnt.long(), invert=True).reshape(len(rows), -1).float().mean(1)
    if rows.shape[1:] != learnt.shape[1:]:
        return torch.full((len(rows),), torch.inf, device=rows.device)
    ours, theirs = (each.reshape(len(each), -1).float() for each in (rows, learnt))
    low, high = theirs.aminmax(dim=0)
    gain = (1 / (high - low)).where(high > low, 0) / ours.shape[1] ** 0.5
    return torch.cdist((ours - low) * gain, (theirs - low) * gain).amin(1)
