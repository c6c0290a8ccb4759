"""Service under a repair that rewrites, from one failure to the next. No batch is served between them."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from outlast import batches
from outlast.batches import Batch, Indices
from outlast.cluster.judges import Judge, as_judge
from outlast.healing.readback import Recompensate
from outlast.healing.rewriting import Reload, Rewriting, Vote
from outlast.life.design import Design
from outlast.life.runs import Runs
from outlast.life.service import Service
from outlast.life.serving import Serving
from outlast.stats.rates import Floats


class RewritingServing(Serving):
    """One run. A repair that follows no new failure would change nothing, and is left out.

    Detectors get one batch to look at, straight after the failures of each input's time.
    """

    _repair: Rewriting

    @staticmethod
    def capacity(design: Design, service: Service) -> int:
        is_stateless = as_judge(design.strategy.judge).observe is Judge.observe
        return int(type(design.strategy.repair) in (Reload, Vote, Recompensate) and is_stateless)

    def __init__(self, runs: Runs, cleanup: ExitStack) -> None:
        super().__init__(runs, cleanup)
        worst, repairs = repairs_due(runs)
        looks = np.union1d(worst, _last_in_each(runs, 1)[0]) if self._repair.listens else np.empty(0)
        self._events = sorted([*((at, False) for at in looks), *((at, True) for at in repairs)], reverse=True)
        # Only flips are sure to be gone after a reload.
        self._clears = type(self._repair) is Reload and runs.design.wears[0].fault.recurs
        self._rounds = 0  # Those that were not left out.
        self._mended = 0  # The failures up to the last repair.
        self._state: object = None  # What sets the memory apart from how it has been at other times.

    def advance(self, time: float) -> bool:
        """A repair that is due at `time` itself waits, so that a score taken now is not flattered."""
        while self._events and self._events[-1] < (time, True):
            moment, is_repair = self._events.pop()
            self._advance(max(moment, self._damaged.time))
            if is_repair:
                self._repair.mend()
                self._repair.work.written -= self._repair.routine_writes  # `written` counts every round's.
                self._rounds += 1
            if is_repair or self._raises_alarm(math.ceil(moment)):
                self._mended = self._damaged.failed
        self._advance(time)
        self._log[time] = self._repair.work.written
        before, failed = self._state, self._damaged.failed
        is_clean = not failed or (self._clears and failed == self._mended)
        self._state = None if is_clean else (failed, self._mended, time if self._ages else 0)
        return self._state != before

    def predict(self, runs: Indices, inputs: Batch) -> Any:
        return self._task.predict(self.cluster, inputs)

    def passes(self) -> float:
        return 1 + self._repair.work.forward / max(self._rounds, 1) / (self._repair.every or math.inf)

    def written(self, time: float) -> float:
        return super().written(time) + time // (self._repair.every or math.inf) * self._repair.routine_writes

    def _raises_alarm(self, first: int) -> bool:
        """Answer a batch, and reload if a detector fires."""
        repair = self._repair
        assert isinstance(repair, Reload)
        rows, before = self._runs.rows(first, first + self._runs.design.strategy.batch_size), repair.alarms
        with repair.on_alarm():
            self._task.run(
                self.cluster, batches.take(self._runs.service.stream, torch.from_numpy(rows.ravel()))
            )
        return repair.alarms > before


def repairs_due(runs: Runs) -> tuple[Floats, Floats]:
    """For each of a run's intervals that has any failure: when the last one comes, and when the repair."""
    repair = runs.design.strategy.repair
    if isinstance(repair, Rewriting) and repair.every and repair.every < math.inf:
        return _last_in_each(runs, repair.every)
    return np.empty(0), np.empty(0)


def _last_in_each(runs: Runs, interval: float) -> tuple[Floats, Floats]:
    latest_first = runs.failure_times()[0][::-1]
    rounds, last = np.unique(np.ceil(latest_first / interval).clip(1), return_index=True)
    return latest_first[last], rounds * interval
