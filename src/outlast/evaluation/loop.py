"""The one loop: damage, predict, score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from outlast.evaluation.scorer import Predict, Scorer
from outlast.evaluation.sequential import SequentialScore
from outlast.stats.rates import Floats

_FOLLOWED_DROPS = 3  # A run is followed until it has lost this many times what ends its life.
_ROWS_AFTER_THE_END = 256


class Hardware(Protocol):
    """One or several runs of a model, as their hardware fails."""

    predictors: Sequence[Predict]  # For each run, its outputs as they are now.

    def advance(self, time: float) -> bool:
        """Meet the failures up to `time`, and say whether any output may differ from before."""


class Damaged:
    """A single run of a model, whose faults `advance` puts in force."""

    def __init__(self, advance: Callable[[float], None], predict: Predict) -> None:
        self._advance = advance
        self.predictors: Sequence[Predict] = [predict]

    def advance(self, time: float) -> bool:
        self._advance(time)
        return True


@dataclass(frozen=True)
class History:
    """`scores` are `[runs, times]`, and NaN once a run is no longer followed.

    `deviations` are those of each run's measurement at the end of its life, or else at the last time.
    """

    scores: Floats
    deviations: Floats


def follow(
    scorer: Scorer,
    hardware: Hardware,
    times: Sequence[float],
    drop: float = np.inf,
    *,
    first_run: int = 0,
    deviations: bool = True,
) -> History:
    """Each run's score at these times. Until `hardware` reports a change, it is the scorer's initial one.

    With a `drop`, the question is only when that much of the score is lost. Rows are then scored until the
    verdict is clear, and a run is left once it is far past that.
    """
    runs = [_Progress(scorer, each, drop, first_run + k) for k, each in enumerate(hardware.predictors)]
    scores = np.full((len(runs), len(times)), np.nan)
    for step, time in enumerate(times):
        if not (followed := [(place, run) for place, run in enumerate(runs) if run.is_followed]):
            break
        has_changed = hardware.advance(time)
        for place, run in followed:
            if has_changed:
                run.measure()
            scores[place, step] = run.score
            if deviations and run.deviations is None and (run.score < run.floor or step == len(times) - 1):
                run.keep_deviations()
    return History(scores, np.array([[] if run.deviations is None else run.deviations for run in runs]))


class _Progress:
    """One run's latest score. It has `deviations` once its life has ended."""

    def __init__(self, scorer: Scorer, predict: Predict, drop: float, number: int) -> None:
        self._scorer, self._predict, self._measured = scorer, predict, scorer.initial
        is_sequential = drop < np.inf and not scorer.task.has_metric
        self._sequential = SequentialScore(scorer, number) if is_sequential else None
        self.score, self.floor = scorer.initial.score, scorer.healthy.score - drop
        self._lowest = scorer.healthy.score - _FOLLOWED_DROPS * drop
        self.deviations: Floats | None = None

    @property
    def is_followed(self) -> bool:
        return self.deviations is None or self.score >= self._lowest

    def measure(self) -> None:
        if self._sequential:
            most = None if self.deviations is None else _ROWS_AFTER_THE_END
            self.score = self._sequential.measure(self._predict, self.floor, most)
        else:
            self._measured = self._scorer.measure(self._predict)
            self.score = self._measured.score

    def keep_deviations(self) -> None:
        self.deviations = (self._sequential.latest() if self._sequential else self._measured).deviations()
