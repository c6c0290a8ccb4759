"""Saturation and noise are sized by a weight tensor's range, which training changes."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import nn

from outlast.faults.records import SITES
from outlast.faults.schedule import Schedule
from outlast.faults.targets import locate


def pin(model: nn.Module, schedule: Schedule) -> Callable[[], Schedule]:
    """A call for after training, which gives the schedule that then does what this one does now."""
    if not schedule.kinds & {"saturated", "noise"}:
        return lambda: schedule
    failures = schedule.failures.copy()
    relative = np.isin(failures["fault"], [b"saturated", b"noise"])
    rows = np.flatnonzero(relative & (failures["site"] == SITES.index("weight")))
    before = _offsets(model, schedule[rows])

    def pinned() -> Schedule:
        after, saturated = _offsets(model, schedule[rows]), failures["fault"][rows] == b"saturated"
        rescaled = failures["value"][rows] * before / np.where(after == 0, 1, after)
        failures["value"][rows] = np.where(saturated, before, rescaled)
        failures["fault"][rows[saturated]] = b"stuck"
        return Schedule(failures, schedule.names, schedule.shapes)

    return pinned


def _offsets(model: nn.Module, schedule: Schedule) -> NDArray[np.float64]:
    offsets = np.empty(len(schedule))
    for target in locate(model, schedule):
        offsets[target.rows] = target.hits["offset"]
    return offsets
