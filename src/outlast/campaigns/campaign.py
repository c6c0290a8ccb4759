"""Dividing (fault, input) pairs into tasks, and running each by the fastest route that the model allows."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast import calling
from outlast.campaigns.graph.capture import Uncapturable
from outlast.campaigns.graph.route import Graph
from outlast.campaigns.outcomes import RAN_PLAINLY, UNUSED, WITHOUT_EFFECT
from outlast.campaigns.pairs import Pairs, WeightFlaws, slices
from outlast.campaigns.plain import Plain
from outlast.campaigns.subject import Buffers, Subject, require_timeless
from outlast.errors import require_positive
from outlast.faults.schedule import Schedule
from outlast.faults.targets import Target, locate
from outlast.faults.words import storage
from outlast.jobs.jobs import Arrays, Jobs, Pool

MEMORY = 2e9
# Recording costs about as much as this many pairs do by the plain route.
_FEW_PAIRS = 16
# A task's pairs would move about this much memory if each ran the whole model: a second's work or so.
_TASK_BYTES = 2e10
_MOST_ROWS, _BLOCK_BYTES = 8192, 2**27


@dataclass(frozen=True)
class Task:
    """Faults and rows: every fault on every row if they are `crossed`, otherwise each on its own row."""

    schedule: Schedule
    rows: NDArray[np.int64]
    crossed: bool


@dataclass(frozen=True)
class _Plan:
    subject: Subject
    watched: list[tuple[str, str]]
    is_tiny: bool
    memory: int


def start(
    subject: Subject, sites: Sequence[tuple[str, str]], pairs: float, memory: float, jobs: Jobs | None
) -> AbstractContextManager[Pool["Campaign"]]:
    """Workers that are ready for at most so many `pairs`, with faults at these (site, name) pairs."""
    require_positive("memory", memory)
    watched = [(site, name) for site, name in sites if site != "weight"]
    plan = _Plan(subject, watched, pairs <= _FEW_PAIRS, int(memory))
    return (jobs or Jobs()).start(Campaign, plan, {}, worker_bytes=int(min(memory, MEMORY)) // 4)


class Campaign:
    """A model that is ready for faults. The model is this object's own, and is written to."""

    @torch.no_grad()
    def __init__(self, plan: _Plan) -> None:
        self._subject, self._model = plan.subject, plan.subject.model.eval()
        self._state, self._buffers = self._model.state_dict(keep_vars=True), Buffers(self._model)
        self._graph: Graph | None = None
        self._loaded: tuple[NDArray[np.int64], Plain] | None = None
        try:
            if plan.is_tiny:
                raise Uncapturable("the job is too small to repay recording it")
            self._graph = Graph(plan.subject, plan.watched, plan.memory)
            self._route, row_bytes = "graph", self._graph.row_bytes + 1
        except Uncapturable as refusal:
            self._buffers.restore()
            input_bytes = sum(part[0].nbytes for part in calling.tensors(plan.subject.inputs))
            self._route, row_bytes = f"plain, because {refusal}", refusal.row_bytes or 16 * input_bytes

        most = max(1, min(plan.memory // 4 // row_bytes, _MOST_ROWS))
        # Rows that all fit are run once, and shared by every task. Otherwise blocks come and go, and are kept
        # small enough to reuse one another's memory, since fresh pages cost as much as the arithmetic.
        self._keeps_all = len(plan.subject) <= most
        self._block = most if self._keeps_all else min(most, max(8, _BLOCK_BYTES // row_bytes))
        pair_bytes = row_bytes + sum(weight.nbytes for weight in self._model.parameters()) / 16 + 4096
        self._task_pairs = int(_TASK_BYTES / pair_bytes / (1 if self._graph else 8)) + 1
        if self._keeps_all:
            self._load(np.arange(len(plan.subject)))

    def route(self, some_ran_plainly: bool) -> str:
        """How the pairs were run, and why."""
        is_mixed = self._graph is not None and some_ran_plainly
        return self._route + ", but plain for faults that it cannot follow exactly" * is_mixed

    def crossed_tasks(self, schedule: Schedule, rows: NDArray[np.int64]) -> list[Task]:
        """Tasks for every fault on every row: all the faults on one block of rows, then on the next."""
        blocks = [rows[part] for part in slices(len(rows), self._block)]
        parts = list(
            slices(len(schedule), max(1, self._task_size(len(schedule) * len(rows)) // len(blocks[0])))
        )
        return [Task(schedule[part], block, True) for block in blocks for part in parts]

    def paired_tasks(self, schedule: Schedule, rows: NDArray[np.int64]) -> Iterator[Task]:
        """Tasks for each fault on its own row, in order. The rows must be sorted."""
        starts = np.flatnonzero(np.diff(rows, prepend=-1))[:: self._block].tolist()
        for first, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            for part in slices(stop - first, self._task_size(len(rows))):
                yield Task(schedule[first:stop][part], rows[first:stop][part], False)

    def _task_size(self, pairs: int) -> int:
        """Smaller for a job that would otherwise have too few tasks to share among workers."""
        return min(self._task_pairs, max(pairs, self._task_pairs) // 8 + 1)

    def run(self, task: Task) -> Arrays:
        """The `flags` of a task's pairs, as [faults, rows of each]."""
        targets = locate(self._model, task.schedule)
        require_timeless(targets)
        rows, places = np.unique(task.rows, return_inverse=True)
        if self._keeps_all:
            rows, places = np.arange(len(self._subject)), task.rows
        shape = len(task.schedule), len(places) if task.crossed else 1
        flags = calling.tensors(self._subject.inputs)[0].new_zeros(shape, dtype=torch.uint8)
        with torch.no_grad():
            self._fill(flags, self._load(rows), targets, places)
        return {"flags": flags.cpu().numpy()}

    def _load(self, rows: NDArray[np.int64]) -> Plain:
        if self._loaded is None or not np.array_equal(self._loaded[0], rows):
            is_range = rows[-1] - rows[0] < len(rows)
            block = self._subject.take(slice(rows[0], rows[-1] + 1) if is_range else torch.from_numpy(rows))
            if self._graph:
                self._graph.load(block)
            self._loaded = rows, Plain(block, self._buffers)
        return self._loaded[1]

    def _fill(
        self, table: Tensor, plain: Plain, targets: Sequence[Target], places: NDArray[np.int64]
    ) -> None:
        flags, each, work = table.view(-1), table.shape[1], []
        for target in targets:
            ids = (target.rows[:, None] * each + np.arange(each)).ravel()
            columns = ids, np.arange(len(target.rows)).repeat(each), places[ids % len(places)]
            pairs = Pairs(*(torch.from_numpy(column).to(flags.device) for column in columns))
            stored = storage(self._state[target.name]) if target.site == "weight" else None
            flaws = None if stored is None else WeightFlaws(stored, target)
            if flaws and flaws.without_effect.any():
                idle = flaws.without_effect[pairs.faults]
                flags[pairs.ids[idle]], pairs = WITHOUT_EFFECT, pairs.where(~idle)
            work += [(target, flaws, pairs)] * bool(pairs)
        if self._graph:
            self._graph.run(work, flags)
        for target, flaws, pairs in work:
            if left := pairs.where(flags[pairs.ids] == RAN_PLAINLY) if self._graph else pairs:
                flags[left.ids] = plain.run(target, flaws, left) | RAN_PLAINLY
        for target in [] if self._graph else plain.unused(targets):
            table[torch.from_numpy(target.rows)] |= UNUSED
