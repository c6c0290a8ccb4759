"""Each given fault alone, against each input."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from outlast.campaigns import outcomes
from outlast.campaigns.campaign import MEMORY, start
from outlast.campaigns.outcomes import Prediction
from outlast.campaigns.subject import Subject
from outlast.capacity import require_memory
from outlast.faults.schedule import Schedule
from outlast.faults.targets import locate
from outlast.jobs.jobs import Jobs

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Replay:
    """What each fault of a `schedule` did to each input, and the `route` by which that was found."""

    schedule: Schedule
    route: str
    _flags: outcomes.Flags
    _labelled: bool

    @property
    def changed(self) -> NDArray[np.bool_]:
        """[faults, inputs]: whether the prediction differs from the healthy model's, or is not finite."""
        return self._has(outcomes.CHANGED)

    @property
    def non_finite(self) -> NDArray[np.bool_]:
        """[faults, inputs]: whether the output holds a NaN or an infinity."""
        return self._has(outcomes.NON_FINITE)

    def to_frame(self) -> pd.DataFrame:
        """The schedule, with the share of inputs on which each fault had each outcome.

        A fault is `without_effect` if it left the stored number as it was, and `unused` if the output does
        not depend on the tensor that it struck.
        """
        columns: dict[str, Any] = {"sdc": self.changed.mean(1), "non_finite": self.non_finite.mean(1)}
        if self._labelled:
            columns["accuracy_lost"] = self._has(outcomes.LOST).mean(1) - self._has(outcomes.GAINED).mean(1)
        columns["without_effect"] = self._has(outcomes.WITHOUT_EFFECT)[:, 0]
        columns["unused"] = self._has(outcomes.UNUSED).all(1)
        return self.schedule.to_frame().assign(**columns)

    def __repr__(self) -> str:
        (faults, inputs), changed = self._flags.shape, self.changed
        return (
            f"Replay of {faults:,} faults on {inputs:,} inputs: {changed.sum():,} predictions changed, "
            f"by {changed.any(1).sum():,} faults. Route: {self.route}."
        )

    def _has(self, flag: int) -> NDArray[np.bool_]:
        return np.asarray(self._flags & flag != 0)


def replay(
    model: nn.Module,
    x: Any,
    schedule: Schedule,
    *,
    labels: Any = None,
    prediction: Prediction = "class",
    tolerance: float | None = None,
    memory: float = MEMORY,
    jobs: Jobs | None = None,
) -> Replay:
    """Try each fault alone on each input, against the healthy model in evaluation mode.

    `prediction` is "class", "next-token", "logit", "probability", or a function of the healthy and the faulty
    outputs that returns a bool for each row. A `tolerance` judges a regression instead. Each worker keeps its
    caches within `memory` bytes.

    >>> import outlast, torch
    >>> model = torch.nn.Linear(2, 2, bias=False)
    >>> _ = torch.nn.init.eye_(model.weight)
    >>> faults = outlast.Schedule.from_map({"weight": [[True, True], [False, False]]}, "dead")
    >>> outlast.replay(model, torch.tensor([[2.0, 1.0], [1.0, 2.0]]), faults).changed.tolist()
    [[True, False], [False, False]]
    """
    subject = Subject.checked(model, x, labels, prediction, tolerance)
    sites = [(target.site, target.name) for target in locate(model, schedule)]
    faults, rows = len(schedule), len(subject)
    require_memory(f"the outcomes of {faults:,} faults on {rows:,} inputs", 3 * faults * rows)
    with start(subject, sites, faults=faults, pairs=faults * rows, memory=memory, jobs=jobs) as campaign:
        flags = campaign.crossed(schedule, np.arange(rows), "Replaying")
    return Replay(schedule, campaign.route, flags, subject.labels is not None)
