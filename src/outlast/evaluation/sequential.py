"""Scoring more rows only until it is clear on which side of a floor the score lies."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from outlast.evaluation.scorer import Measurement, Predict, Scorer

_FIRST_LOOK = 128
_GROWTH = 1.6, 4  # Each look takes as many rows as should settle it, within these multiples of the last.
_STANDARD_ERRORS = 3
# The variance allows for this many more rows that changed as much as any can. A look in which nothing has
# changed is then clear only if three standard errors of the whole margin would have shown.
_IMAGINED = 3


class SequentialScore:
    """One run's score as its damage grows.

    It remembers each row's errors from when that was last scored. A random sample then only has to show how
    much they have moved since, which varies far less than the errors do.
    """

    def __init__(self, scorer: Scorer, run: int) -> None:
        self._scorer, self._run = scorer, run
        self._errors, self._heaviest = np.array(scorer.initial.errors), float(scorer.stakes.max())
        self._looks = 0

    def measure(self, predict: Predict, floor: float, most: int | None = None) -> float:
        """The score, as exactly as it takes to compare it with the `floor`, on at `most` so many rows."""
        scorer, errors, total = self._scorer, self._errors, self._scorer.rows
        self._looks += 1
        order = _permutation(total, (self._run + self._looks) % 32)
        before, moved, squares, seen, wanted = 1 - errors.mean(), 0.0, 0.0, 0, most or _FIRST_LOOK
        while True:
            rows = order[seen : total if wanted > 0.8 * total else wanted]
            found = np.minimum(scorer.errors(predict, rows), 4 * total)  # Enough to sink any score.
            changes, errors[rows], seen = found - errors[rows], found, seen + len(rows)
            moved, squares = moved + changes.sum(), squares + changes @ changes
            score = float(1 - errors.mean() if seen == total else before - moved / seen)
            spread = squares - moved**2 / seen + _IMAGINED * self._heaviest**2
            doubt, gap = _STANDARD_ERRORS**2 * spread * (1 - seen / total) / seen**2, (score - floor) ** 2
            if most or gap >= doubt:
                return min(max(score, scorer.worst), 1.0)
            wanted = int(seen * min(max(doubt / (gap or 1e-30), _GROWTH[0]), _GROWTH[1]))

    def latest(self) -> Measurement:
        """From what each row last showed."""
        return self._scorer.measurement(self._errors.copy())


@lru_cache(32)
def _permutation(rows: int, seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(rows)
