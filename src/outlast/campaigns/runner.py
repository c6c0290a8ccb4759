"""What a worker does: running a task's pairs by the fastest route that the model allows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from outlast import batches
from outlast.batches import Indices
from outlast.campaigns.emulation import emulation
from outlast.campaigns.graph.capture import Uncapturable
from outlast.campaigns.graph.route import GraphRoute, rows_that_fit
from outlast.campaigns.graph.trace import OperatorError
from outlast.campaigns.graph.undecoded import to_record
from outlast.campaigns.outcomes import (
    ALARMED,
    CHANGED,
    CORRECTED,
    RAISED,
    RAN_PLAINLY,
    WITHOUT_EFFECT,
    Outcomes,
    Records,
)
from outlast.campaigns.pairs import FaultBatch
from outlast.campaigns.plain import PlainRoute
from outlast.campaigns.protections import bare_workloads, has_detectors, summed_sites
from outlast.campaigns.resumed import ResumedRoute
from outlast.campaigns.strikes import Strikes, WeightPatches, sort_into_lots
from outlast.campaigns.text.route import TextRoute
from outlast.campaigns.workload import UnhealthyError, Workload, require_timeless
from outlast.errors import InputError
from outlast.evaluation.model_copy import ModelCopy
from outlast.faults.cache import NO_CACHE
from outlast.faults.injections import Injections
from outlast.faults.schedule import Schedule
from outlast.faults.targets import locate
from outlast.jobs.jobs import Arrays
from outlast.jobs.numerics import without_tf32
from outlast.modules import evaluating
from outlast.tasks.detection import Detection
from outlast.tasks.generation import Generation

_BLOCK_BYTES = 2**27


class FastRoute(Protocol):
    """A way to run pairs that skips work."""

    def run(self, rows: Indices, fault_batches: Sequence[FaultBatch], outcomes: Outcomes) -> list[FaultBatch]:
        """Fill in the outcomes of pairs on a block of rows, and return those that it cannot follow."""


@dataclass(frozen=True)
class RunnerPlan:
    """A workload, the (site, name) pairs whose outputs may be struck, and the bytes that caches may take.

    One that `sorts` outcomes flags the corrected pairs, and needs the alarms of only those that changed.
    It writes a changed text to its end.
    """

    workload: Workload
    watched: list[tuple[str, str]]
    is_tiny: bool
    memory: int
    sorts: bool = False


@dataclass(frozen=True)
class PairsTask:
    """Injections and rows: each on every row if they are `crossed`, otherwise each on its own row."""

    schedule: Schedule
    rows: Indices
    crossed: bool


class Runner:
    """A copy of the model, ready for tasks on at most `block_size` different rows."""

    @evaluating()
    @without_tf32()
    def __init__(self, plan: RunnerPlan) -> None:
        self._workload = workload = plan.workload
        if not isinstance(task := workload.task, Generation) and "cache" in dict(plan.watched):
            raise InputError(NO_CACHE)
        self._sorts, self._bare = plan.sorts, []
        if plan.sorts and (bare := list(bare_workloads(workload))):
            plan = replace(plan, memory=plan.memory // 2)
            for each in bare:
                with suppress(UnhealthyError):  # A member with no answer has none that a fault could change.
                    share = plan.memory // len(bare)
                    self._bare.append(Runner(RunnerPlan(each, plan.watched, plan.is_tiny, share)))
        self._model_copy = ModelCopy(workload.model, workload.inputs, task.run, task.outline)
        self._plain: tuple[Indices, PlainRoute] | None = None
        self._summed: set[str] | None  # The sites that raise an alarm, or None if only listening can tell.
        self.graph: GraphRoute | None = None
        self.text: TextRoute | None = None
        self.fast: FastRoute | None = None
        try:
            if plan.is_tiny:
                raise Uncapturable("the job is too small to repay recording it")
            if isinstance(task, Generation):
                self._follow_text(plan)
            else:
                self._follow_graph(plan)
        except Uncapturable as refusal:
            self._model_copy.set_apart()
            self._summed = None if has_detectors(workload.model) else set()
            input_bytes = sum(part[0].nbytes for part in batches.tensors(plan.workload.inputs))
            self.route, self.row_bytes = f"plain, because {refusal}", refusal.row_bytes or 16 * input_bytes
            if isinstance(task, Detection) and self._summed is not None:
                self.fast, self.route = ResumedRoute(self._model_copy, workload, plan.memory), "resumed"

        self.listens = self._summed is None

        # Rows that all fit are run once, and shared by every task. Otherwise blocks come and go, and are kept
        # small enough to reuse one another's memory, since fresh pages cost as much as the arithmetic.
        is_singly = isinstance(self.fast, ResumedRoute) or batches.has_sizes(workload.inputs)
        fitting = 1 if is_singly else rows_that_fit(self.row_bytes, plan.memory)
        self._keeps_all = len(plan.workload) <= fitting
        small = min(fitting, max(8, _BLOCK_BYTES // self.row_bytes))
        self.block_size = fitting if self._keeps_all or self.text else small

    def _follow_graph(self, plan: RunnerPlan) -> None:
        workload = to_record(plan.workload, self._model_copy, plan.memory)
        traced = emulation(self._model_copy, plan.workload)
        self._summed = summed_sites(plan.workload)
        if self._summed is None and not (plan.sorts and traced is self._model_copy):
            raise Uncapturable("its detectors must see every pass")
        self.graph, self._model_copy = GraphRoute(traced, workload, plan.watched, plan.memory), traced
        self._workload = workload
        self.fast, self.route, self.row_bytes = self.graph, "graph", self.graph.row_bytes

    def _follow_text(self, plan: RunnerPlan) -> None:
        self.text = TextRoute(self._model_copy, plan.workload, plan.watched, plan.memory, plan.sorts)
        self.fast, self.route, self.row_bytes, self._summed = self.text, "forced", self.text.row_bytes, set()

    @evaluating()
    @without_tf32()
    def run(self, task: PairsTask) -> Arrays:
        """The `outcomes` of a task's pairs, as [faults, rows of each]."""
        found = self._outcomes(task)
        flags = found["flags"]
        for bare in self._bare:
            with suppress(UnhealthyError):
                flags[bare._outcomes(task)["flags"] & ~flags & CHANGED != 0] |= CORRECTED
        return {"outcomes": found}

    def _outcomes(self, task: PairsTask) -> Records:
        targets = locate(self._model_copy.model, task.schedule, self._model_copy.sites)
        require_timeless(targets)
        if self._keeps_all:
            block, places = np.arange(len(self._workload)), task.rows
        else:
            block, places = np.unique(task.rows, return_inverse=True)
        injections = Injections(task.schedule)
        shape = len(injections), len(places) if task.crossed else 1
        device = batches.tensors(self._workload.inputs)[0].device
        outcomes = Outcomes.blank(shape, len(self._workload.task.kinds), device)
        rows = torch.from_numpy(places.reshape(-1, shape[1])).to(outcomes.flags.device)
        lots = sort_into_lots(self._model_copy, targets, injections.owners)
        fault_batches = [_fault_batch(*lot, rows, outcomes.flags) for lot in lots]
        idle = outcomes.flags.clone()
        if self.listens and not self._sorts:  # A fault without effect may meet a false alarm.
            fault_batches = [replace(each, live=torch.ones_like(each.live)) for each in fault_batches]
        self._follow(block, fault_batches, outcomes)
        outcomes.flags.bitwise_or_(idle)
        for fault_batch in fault_batches if self._summed else ():
            for each in fault_batch.strikes:
                if isinstance(each, WeightPatches) and each.target.name in (self._summed or ()):
                    outcomes.flags[fault_batch.places[each.has_effect]] |= ALARMED
        return outcomes.records()

    def _follow(self, block: Indices, fault_batches: list[FaultBatch], outcomes: Outcomes) -> None:
        left, failure = fault_batches, None
        if self.fast:
            try:
                left = self.fast.run(block, fault_batches, outcomes)
                if self.listens:
                    again = outcomes.flags & (CHANGED | RAN_PLAINLY) != 0
                    left = [each.narrowed(again[each.places]) for each in fault_batches]
            except OperatorError as error:  # A fault can make one fail. The plain route finds out which.
                failure = error
        for fault_batch in left:
            if fault_batch.pairs:
                self._plain_on(block).run(fault_batch, outcomes)
        if failure and not (outcomes.flags & RAISED).any():
            raise RuntimeError("An operator failed on the graph route, and not in the model.") from failure

    def _plain_on(self, block: Indices) -> PlainRoute:
        if self._plain is None or not np.array_equal(self._plain[0], block):
            outputs = route.outputs_on(block) if (route := self.graph or self.text) else None
            self._plain = (
                block,
                PlainRoute(self._model_copy, self._workload.take(block), outputs, self.listens),
            )
        return self._plain[1]


def _fault_batch(injections: Indices, strikes: list[Strikes], rows: Tensor, flags: Tensor) -> FaultBatch:
    """A lot of faults. Those that leave the stored numbers as they were are flagged, and go no further."""
    places = torch.tensor(injections, device=flags.device)
    rows = rows.expand(len(places), -1) if len(rows) == 1 else rows[places]
    effects = [each.has_effect for each in strikes if isinstance(each, WeightPatches)]
    if len(effects) < len(strikes):
        return FaultBatch(strikes, places, rows, live=flags.new_ones(1, 1, dtype=torch.bool))
    has_effect = torch.stack(effects).any(0)
    flags[places[~has_effect]] = WITHOUT_EFFECT
    return FaultBatch(strikes, places, rows, live=has_effect[:, None])
