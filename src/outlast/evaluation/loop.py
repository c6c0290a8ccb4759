"""The one loop: damage, predict, score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from outlast.batches import Batch, Indices
from outlast.errors import is_bad_value
from outlast.evaluation.scorer import Measurement, Predict, Scorer
from outlast.evaluation.sequential import PredictRuns, SequentialScores
from outlast.stats.rates import Floats

_FOLLOWED_DROPS = 3  # A run is followed until it has lost this many times what ends its life.


class Hardware(Protocol):
    """One or several `runs` of a model, as their hardware fails."""

    runs: int

    def advance(self, time: float) -> bool:
        """Meet the failures up to `time`, and say whether any output may differ from before."""

    def predict(self, runs: Indices, inputs: Batch) -> Any:
        """Some runs' outputs as they are now, run after run. Nothing learns from them."""


class Damaged:
    """A single run of a model, whose faults `advance` puts in force."""

    runs = 1

    def __init__(self, advance: Callable[[float], None], predict: Predict) -> None:
        self._advance, self._predict = advance, predict

    def advance(self, time: float) -> bool:
        self._advance(time)
        return True

    def predict(self, runs: Indices, inputs: Batch) -> Any:
        return self._predict(inputs)


@dataclass(frozen=True)
class History:
    """`scores` are `[runs, times]`, and NaN once a run is no longer followed.

    `deviations` are those of each run's measurement at the end of its life, or else at the last time.
    """

    scores: Floats
    deviations: Floats


def follow(
    scorer: Scorer, hardware: Hardware, times: Sequence[float], drop: float = np.inf, deviations: bool = True
) -> History:
    """Each run's score at these times. Until `hardware` reports a change, it is the scorer's initial one.

    With a `drop`, the question is only when that much of the score is lost. Rows are then scored until the
    verdict is clear, and a run is left once it is far past that.
    """
    count, floor = hardware.runs, scorer.healthy.score - drop
    is_sequential = drop < np.inf and not scorer.task.has_metric
    meter = SequentialScores(scorer, count, floor) if is_sequential else _FullScores(scorer, count)
    scores, now = np.full((count, len(times)), np.nan), np.full(count, scorer.initial.score)
    followed, has_ended, kept = np.arange(count), np.zeros(count, bool), [np.empty(0)] * count
    for step, time in enumerate(times):
        try:
            if hardware.advance(time):
                now[followed] = meter.measure(hardware.predict, followed, has_ended[followed])
        except (IndexError, RuntimeError) as error:
            if not is_bad_value(error):
                raise
            now[followed] = scorer.worst  # The fault leaves no answer at all.
        scores[followed, step] = now[followed]
        for run in np.flatnonzero(~has_ended & ((now < floor - 1e-9) | (step == len(times) - 1))).tolist():
            has_ended[run], kept[run] = True, meter.latest(run).deviations() if deviations else kept[run]
        followed = np.flatnonzero(~has_ended | (now >= scorer.healthy.score - _FOLLOWED_DROPS * drop))
        if not len(followed):
            break
    return History(scores, np.array(kept))


class _FullScores:
    """Like `SequentialScores`, but on all rows every time."""

    def __init__(self, scorer: Scorer, runs: int) -> None:
        self._scorer, self._latest = scorer, [scorer.initial] * runs

    def measure(self, predict: PredictRuns, runs: Indices, has_ended: NDArray[np.bool_]) -> Floats:
        for run in runs:
            self._latest[run] = self._scorer.measure(partial(predict, run[None]))
        return np.array([self._latest[run].score for run in runs])

    def latest(self, run: int) -> Measurement:
        return self._latest[run]
