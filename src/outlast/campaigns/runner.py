"""What a worker does: running a task's pairs by the fastest route that the model allows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from outlast import batches
from outlast.campaigns.graph.capture import Uncapturable
from outlast.campaigns.graph.route import Graph, rows_that_fit
from outlast.campaigns.graph.tape import OperatorError
from outlast.campaigns.outcomes import RAISED, WITHOUT_EFFECT, Outcomes
from outlast.campaigns.pairs import Volley, WeightFlaws
from outlast.campaigns.plain import Plain
from outlast.campaigns.subject import Indices, Subject, require_timeless
from outlast.evaluation.model_copy import ModelCopy
from outlast.faults.records import Target
from outlast.faults.schedule import Schedule
from outlast.faults.targets import locate
from outlast.jobs.jobs import Arrays
from outlast.modules import evaluating

_BLOCK_BYTES = 2**27


@dataclass(frozen=True)
class RunnerPlan:
    """A subject, the (site, name) pairs whose outputs may be struck, and the bytes that caches may take."""

    subject: Subject
    watched: list[tuple[str, str]]
    is_tiny: bool
    memory: int


@dataclass(frozen=True)
class PairsTask:
    """Faults and rows: every fault on every row if they are `crossed`, otherwise each on its own row."""

    schedule: Schedule
    rows: Indices
    crossed: bool


class Runner:
    """A copy of the model, ready for tasks on at most `block_size` different rows."""

    @evaluating()
    def __init__(self, plan: RunnerPlan) -> None:
        self._subject, self._stand_in = (
            plan.subject,
            ModelCopy(plan.subject.model, plan.subject.inputs, plan.subject.task.run),
        )
        self._plain: tuple[Indices, Plain] | None = None
        self.graph: Graph | None = None
        try:
            if plan.is_tiny:
                raise Uncapturable("the job is too small to repay recording it")
            self.graph = Graph(self._stand_in, plan.subject, plan.watched, plan.memory)
            self.route, self.row_bytes = "graph", self.graph.row_bytes
        except Uncapturable as refusal:
            self._stand_in.set_apart()
            input_bytes = sum(part[0].nbytes for part in batches.tensors(plan.subject.inputs))
            self.route, self.row_bytes = f"plain, because {refusal}", refusal.row_bytes or 16 * input_bytes

        # Rows that all fit are run once, and shared by every task. Otherwise blocks come and go, and are kept
        # small enough to reuse one another's memory, since fresh pages cost as much as the arithmetic.
        fitting = rows_that_fit(self.row_bytes, plan.memory)
        self._keeps_all = len(plan.subject) <= fitting
        self.block_size = fitting if self._keeps_all else min(fitting, max(8, _BLOCK_BYTES // self.row_bytes))

    @evaluating()
    def run(self, task: PairsTask) -> Arrays:
        """The `outcomes` of a task's pairs, as [faults, rows of each]."""
        targets = locate(self._stand_in.model, task.schedule, self._stand_in.state)
        require_timeless(targets)
        if self._keeps_all:
            block, places = np.arange(len(self._subject)), task.rows
        else:
            block, places = np.unique(task.rows, return_inverse=True)
        shape = len(task.schedule), len(places) if task.crossed else 1
        outcomes = Outcomes.blank(shape, batches.tensors(self._subject.inputs)[0].device)
        rows = torch.from_numpy(places.reshape(-1, shape[1])).to(outcomes.flags.device)
        volleys, failure = [self._volley(target, rows, outcomes.flags) for target in targets], None
        if self.graph:
            try:
                volleys = self.graph.run(block, volleys, outcomes)
            except OperatorError as error:  # A fault can make one fail. The plain route finds out which.
                failure = error
        for volley in volleys:
            if volley.pairs:
                self._plain_on(block).run(volley, outcomes)
        if failure and not (outcomes.flags & RAISED).any():
            raise RuntimeError("An operator failed on the graph route, and not in the model.") from failure
        return {"outcomes": outcomes.records()}

    def _volley(self, target: Target, rows: Tensor, flags: Tensor) -> Volley:
        """A target's faults. Those that leave the stored number as it was are flagged, and go no further."""
        places = torch.tensor(target.rows, device=flags.device)
        rows = rows.expand(len(places), -1) if len(rows) == 1 else rows[places]
        if target.site != "weight":
            return Volley(target, None, places, rows, live=flags.new_ones(1, 1, dtype=torch.bool))
        flaws = WeightFlaws(self._stand_in, target)
        flags[places[~flaws.has_effect]] = WITHOUT_EFFECT
        return Volley(target, flaws, places, rows, live=flaws.has_effect[:, None])

    def _plain_on(self, block: Indices) -> Plain:
        if self._plain is None or not np.array_equal(self._plain[0], block):
            outputs = self.graph.outputs_on(block) if self.graph else None
            self._plain = block, Plain(self._stand_in, self._subject.take(block), outputs)
        return self._plain[1]
