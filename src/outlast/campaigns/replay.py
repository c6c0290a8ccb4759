"""Each given fault alone, against each input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from outlast.campaigns import outcomes
from outlast.campaigns.campaign import MEMORY, start
from outlast.campaigns.workload import Workload, campaign_arguments
from outlast.errors import InputError
from outlast.faults.injections import Injections
from outlast.faults.schedule import Schedule
from outlast.faults.sites import sites_of, stored
from outlast.faults.targets import locate
from outlast.jobs.digest import digest
from outlast.jobs.jobs import Jobs
from outlast.memory_limits import require_memory
from outlast.tasks.choice import Prediction, Request, TaskLike

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Replay:
    """What each fault of a `schedule` did to each input, and the `route` by which that was found.

    A fault is one injection: a row, or all the rows that share an `injection` number. They are in the order
    of their first rows. Generated text is written past its `first_change` only when more is asked for, and
    the model must then still be as it was.
    """

    schedule: Schedule
    route: str
    _outcomes: outcomes.Records
    _labelled: bool
    _kinds: tuple[str, ...]
    _finish: Callable[[], outcomes.Records] | None = None

    @property
    def changed(self) -> NDArray[np.bool_]:
        """[faults, inputs]: whether the prediction differs from the healthy model's, or is not finite."""
        return self._has(outcomes.CHANGED)

    @property
    def non_finite(self) -> NDArray[np.bool_]:
        """[faults, inputs]: whether the output holds a NaN or an infinity."""
        return np.asarray(self._finished["flags"] & outcomes.NON_FINITE != 0)

    @property
    def first_change(self) -> NDArray[np.int16]:
        """[faults, inputs]: the first generated token that differs, counted from 0; or -1 if none does."""
        if "diverged" not in self._kinds:
            raise InputError("Only generated text has a first change: pass task=outlast.Generation().")
        return np.asarray(self._outcomes["differences"][..., self._kinds.index("diverged")] - 1)

    @property
    def alarmed(self) -> NDArray[np.bool_]:
        """[faults, inputs]: whether a detector raised the alarm, with or without a change."""
        return self._has(outcomes.ALARMED)

    @property
    def differences(self) -> dict[str, NDArray[np.int16]]:
        """For each kind of change that the task tells apart, [faults, inputs]: how many there were."""
        return {kind: self._finished["differences"][..., place] for place, kind in enumerate(self._kinds)}

    def to_frame(self) -> pd.DataFrame:
        """Each fault's first row, with the share of inputs on which the fault had each outcome.

        A fault is `without_effect` if it left the stored number as it was, and `unused` if the output does
        not depend on the tensor that it struck.
        """
        columns: dict[str, Any] = {"sdc": self.changed.mean(1), "non_finite": self.non_finite.mean(1)}
        columns["alarmed"] = self.alarmed.mean(1)
        columns |= {kind: (counts != 0).mean(1) for kind, counts in self.differences.items()}
        if self._labelled:
            columns["accuracy_lost"] = self._outcomes["lost"].mean(1, float)
        columns["without_effect"] = self._has(outcomes.WITHOUT_EFFECT)[:, 0]
        columns["unused"] = self._has(outcomes.UNUSED).all(1)
        return Injections(self.schedule).to_frame().assign(**columns)

    def __repr__(self) -> str:
        (faults, inputs), changed = self._outcomes.shape, self.changed
        return (
            f"Replay of {faults:,} faults on {inputs:,} inputs: {changed.sum():,} predictions changed, "
            f"by {changed.any(1).sum():,} faults. Route: {self.route}."
        )

    @cached_property
    def _finished(self) -> outcomes.Records:
        return self._outcomes if self._finish is None else self._finish()

    def _has(self, flag: int) -> NDArray[np.bool_]:
        return np.asarray(self._outcomes["flags"] & flag != 0)


def replay(
    model: nn.Module,
    x: Any,
    schedule: Schedule,
    *,
    labels: Any = None,
    task: TaskLike = None,
    prediction: Prediction | None = None,
    tolerance: float | None = None,
    memory: float = MEMORY,
    jobs: Jobs | None = None,
) -> Replay:
    """Try each fault alone on each input, against the healthy model in evaluation mode.

    Args:
        model: It stays as it is, and is run in evaluation mode.
        x: A tensor, a tuple or dict of tensors, or a DataLoader.
        schedule: The faults. Rows that share an `injection` are one, and strike in the order of their times.
        labels: The targets of the inputs, which a DataLoader may bring.
        task: What the outputs mean. By default what the model declares, or a plain case.
        prediction: Short for a task: "class", "next-token", "logit", "probability", or a function of the
            healthy and the faulty outputs that returns a bool for each row.
        tolerance: Short for a `Regression` with that tolerance, on each of the model's outputs.
        memory: The bytes that each worker's caches may take.
        jobs: Workers, progress and resuming.

    >>> import outlast, torch
    >>> model = torch.nn.Linear(2, 2, bias=False)
    >>> _ = torch.nn.init.eye_(model.weight)
    >>> faults = outlast.Schedule.from_map({"weight": [[True, True], [False, False]]}, "dead")
    >>> outlast.replay(model, torch.tensor([[2.0, 1.0], [1.0, 2.0]]), faults).changed.tolist()
    [[True, False], [False, False]]
    """
    inputs, labels, settled = campaign_arguments(model, x, labels, Request.of(task, prediction, tolerance))
    workload = Workload.checked(model, inputs, labels, settled)
    sites = [(target.site, target.name) for target in locate(model, schedule)]
    injections = Injections(schedule)
    faults, rows = len(injections), len(workload)
    require_memory(f"the outcomes of {faults:,} faults on {rows:,} inputs", 12 * faults * rows)
    begin = partial(start, workload, sites, faults=faults, pairs=faults * rows, memory=memory, jobs=jobs)
    with begin() as campaign:
        found = campaign.crossed(injections, np.arange(rows), "Replaying")
    is_unfinished = campaign.cuts_short and (found["flags"] & outcomes.CHANGED).any()
    finish = partial(_finish, begin, model, _state_of(model), injections, found) if is_unfinished else None
    return Replay(schedule, campaign.route, found, workload.targets is not None, tuple(settled.kinds), finish)


def _finish(
    begin: Callable[..., Any], model: nn.Module, state: str, injections: Injections, found: outcomes.Records
) -> outcomes.Records:
    """The outcomes once the changed texts are written to their ends."""
    if _state_of(model) != state:
        raise InputError("The model has changed since the replay, so its texts cannot be finished.")
    faults, rows = np.nonzero(found["flags"] & outcomes.CHANGED)
    pairs = injections.take(faults)
    pairs.failures["injection"] = np.arange(len(faults)).repeat(np.bincount(injections.owners)[faults])
    with begin(sorts=True) as campaign:
        again = campaign.paired(Injections(pairs), rows, "Finishing")[:, 0]
    # In another batch a tie may fall the other way.
    finished, agrees = found.copy(), again["flags"] & outcomes.CHANGED != 0
    finished[faults[agrees], rows[agrees]] = again[agrees]
    return finished


def _state_of(model: nn.Module) -> str:
    return digest([site.tensor for site in stored(sites_of(model))])
