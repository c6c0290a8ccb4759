"""Scoring more rows only until it is clear on which side of a floor the score lies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast.batches import Batch, Indices
from outlast.evaluation.scorer import Measurement, Scorer
from outlast.faults.wear import Seed
from outlast.stats.rates import Floats

type PredictRuns = Callable[[Indices, Batch], Any]  # Some runs' outputs for the same inputs, run after run.

_GROWTH = 2
_ROWS_AFTER_THE_END = 256
_STANDARD_ERRORS = 3
# The variance allows for this many more rows that changed as much as any can. A look in which nothing has
# changed is then clear only if three standard errors of the whole margin would have shown.
_IMAGINED = 3


class SequentialScores:
    """Some runs' scores as their damage grows.

    It remembers each row's errors from when that was last scored. A random sample then only has to show how
    much they have moved since, which varies far less than the errors do. A measurement stops short of
    `most_rows`, and `is_clear` then says whether every verdict was.
    """

    def __init__(
        self,
        scorer: Scorer,
        runs: int,
        floor: float,
        first_look: int = 128,
        seed: Seed = 0,
        most_rows: float = np.inf,
    ) -> None:
        self._scorer, self._floor, self._rng = scorer, floor, np.random.default_rng(seed)
        self._first_look, self._most_rows, self.rows_scored, self.is_clear = first_look, most_rows, 0, True
        self._errors, self._heaviest = np.array([scorer.initial.errors] * runs), float(scorer.stakes.max())

    def measure(self, predict: PredictRuns, runs: Indices, has_ended: NDArray[np.bool_]) -> Floats:
        """The runs' scores, as exactly as their verdicts need. One whose life `has_ended` gets few rows."""
        scorer, total, order = self._scorer, self._scorer.rows, self._rng.permutation(self._scorer.rows)
        scores, before = np.empty(len(runs)), 1 - self._errors.mean(1)[runs]
        moved, squares, unclear, seen = np.zeros(len(runs)), np.zeros(len(runs)), np.arange(len(runs)), 0
        while len(unclear) and _GROWTH * seen <= self._most_rows:
            wanted = max(self._first_look, _GROWTH * seen)
            rows, own = order[seen : total if wanted > 0.8 * total else wanted], runs[unclear]
            found = scorer.errors(partial(predict, own), rows, len(own))
            found = np.minimum(found, 4 * total)  # Enough to sink any score.
            changes = found - self._errors[own[:, None], rows]
            self._errors[own[:, None], rows], seen = found, seen + len(rows)
            moved[unclear] += changes.sum(1)
            squares[unclear] += np.square(changes).sum(1)
            scores[unclear] = (before - moved / seen)[unclear]
            spread = squares - moved**2 / seen + _IMAGINED * self._heaviest**2
            doubt = _STANDARD_ERRORS**2 * spread * (1 - seen / total) / seen**2
            goes_on = (np.square(scores - self._floor) < doubt) & ~(has_ended & (seen >= _ROWS_AFTER_THE_END))
            unclear = unclear[goes_on[unclear]]
        self.rows_scored, self.is_clear = seen, not len(unclear)
        return np.nan_to_num(scores, nan=scorer.worst).clip(scorer.worst, 1)

    def latest(self, run: int) -> Measurement:
        """From what each row last showed."""
        return self._scorer.measurement(self._errors[run].copy())
