"""Dividing (fault, input) pairs into tasks for the workers, and putting their answers together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from outlast import batches
from outlast.batches import Indices, slices
from outlast.campaigns.outcomes import RAN_PLAINLY, Records, blank_records
from outlast.campaigns.runner import PairsTask, Runner, RunnerPlan
from outlast.campaigns.workload import Workload, weight_bytes
from outlast.errors import require_positive
from outlast.faults.injections import Injections
from outlast.jobs.jobs import Jobs, Pool

MEMORY = 2e9
# Recording a model does not pay for so few faults, if their pairs × the bytes of its weights are few too.
_FEW_FAULTS, _LITTLE_WORK = 32, 1e8
# A task's pairs would move about this much memory if each ran the whole model: a second's work or so.
_TASK_BYTES = 2e10
_TEXT_PAIRS = 1024  # Few texts change, and writing many at once costs little more than one.
_CACHE_PER_INPUT = 512  # A deep network's healthy values are up to about this many times its inputs.


@contextmanager
def start(
    workload: Workload,
    sites: Sequence[tuple[str, str]],
    *,
    faults: float,
    pairs: float,
    memory: float,
    jobs: Jobs | None,
    sorts: bool = False,
) -> Iterator[Campaign]:
    """A campaign of at most so many `faults` and `pairs`, which strike these (site, name) pairs.

    One that `sorts` outcomes flags pairs as CORRECTED, and spares the runs that would flag as ALARMED those
    that did not change.
    """
    require_positive("memory", memory)
    size = weight_bytes(workload.model)
    is_tiny = faults <= _FEW_FAULTS and pairs * size <= _LITTLE_WORK
    plan = RunnerPlan(
        workload, [(site, name) for site, name in sites if site != "weight"], is_tiny, int(memory), sorts
    )
    input_bytes = sum(part.nbytes for part in batches.tensors(workload.inputs))
    worker_bytes = int(min(memory / 4, MEMORY / 4, size + _CACHE_PER_INPUT * input_bytes))
    with (jobs or Jobs()).start(Runner, plan, {"healthy": workload.sample}, worker_bytes, copy=False) as pool:
        yield Campaign(pool, size, len(workload.task.kinds))


class Campaign:
    """Finds out what becomes of pairs. A `label` is for the progress bar."""

    def __init__(self, pool: Pool[Runner], model_bytes: int, kinds: int) -> None:
        self._pool, self._runner, self._kinds = pool, pool.state, kinds
        self._ran_plainly = False
        pair_bytes = self._runner.row_bytes + model_bytes / 16 + 4096
        self._task_pairs = int(_TASK_BYTES / pair_bytes / (1 if self._runner.fast else 8)) + 1

    @property
    def route(self) -> str:
        """How the pairs so far were run, and why."""
        if self._runner.graph and self._runner.listens:
            return "graph, but plain for changed predictions, so that its detectors see them"
        if self._runner.fast and self._ran_plainly:
            return f"{self._runner.route}, but plain for faults that it cannot follow exactly"
        return self._runner.route

    @property
    def cuts_short(self) -> bool:
        """Whether a text was followed only up to the first token that differs."""
        return self._runner.text is not None and not self._runner.text.finishes

    def crossed(self, faults: Injections, rows: Indices, label: str) -> Records:
        """[faults, rows]: every fault on each of these rows."""
        outcomes = blank_records((len(faults), len(rows)), self._kinds)
        order = faults.firsts.failures["tensor"].argsort(kind="stable")  # A task then visits few layers.
        blocks = list(slices(len(rows), self._runner.block_size))
        faults_in_task = max(1, self._task_size(outcomes.size) // blocks[0].stop)
        cells = [(order[part], block) for block in blocks for part in slices(len(order), faults_in_task)]
        tasks = [PairsTask(faults.take(chosen), rows[block], crossed=True) for chosen, block in cells]
        for cell, answer in zip(cells, self._run(tasks, label), strict=True):
            outcomes[cell] = answer
        return outcomes

    def paired(self, faults: Injections, rows: Indices, label: str) -> Records:
        """[faults, 1]: each fault on its own row."""
        tensors, size = faults.firsts.failures["tensor"], self._task_size(len(rows))
        blocks = self._blocks(rows, tensors)
        order = np.lexsort((tensors, blocks))
        by_block = np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1)
        cells = [block[part] for block in by_block for part in slices(len(block), size)]
        outcomes = blank_records((len(rows), 1), self._kinds)
        tasks = [PairsTask(faults.take(cell), rows[cell], crossed=False) for cell in cells]
        outcomes[order] = np.concatenate(self._run(tasks, label))
        return outcomes

    def _blocks(self, rows: Indices, tensors: Indices) -> Indices:
        """A block for each pair. Rows struck only in late layers go together: less is kept for those."""
        distinct, places = np.unique(rows, return_inverse=True)
        earliest = np.full(len(distinct), tensors.max())
        np.minimum.at(earliest, places, tensors)
        rank = earliest.argsort(kind="stable").argsort()
        return rank[places] // self._runner.block_size

    def _task_size(self, pairs: int) -> int:
        """Smaller for a job that would otherwise have too few tasks to share among workers."""
        if self._runner.text:
            return _TEXT_PAIRS
        return min(self._task_pairs, max(pairs, self._task_pairs) // 8 + 1)

    def _run(self, tasks: Sequence[PairsTask], label: str) -> list[Records]:
        answers = [result["outcomes"] for result in self._pool.map(Runner.run, tasks, label)]
        self._ran_plainly |= any((each["flags"] & RAN_PLAINLY).any() for each in answers)
        return answers
