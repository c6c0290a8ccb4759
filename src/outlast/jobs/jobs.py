"""Where a job's tasks run."""

import itertools
import multiprocessing
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loky import cpu_count

from outlast.errors import InputError, require_count
from outlast.jobs.local import Local
from outlast.jobs.numerics import Numerics
from outlast.jobs.processes import Processes
from outlast.jobs.progress import progress_bar
from outlast.jobs.store import Arrays as Arrays
from outlast.jobs.store import job_folder, read_result, result_path, write_result
from outlast.jobs.worker import Call, Worker
from outlast.memory_limits import fitting, require_memory

if TYPE_CHECKING:
    from distributed import Client

    from outlast.jobs.remote import Remote

_PROCESS_BYTES = 300_000_000  # Python with PyTorch imported.


@dataclass(frozen=True)
class Jobs:
    """How to run a long computation. None of this changes its result.

    Args:
        workers: Local processes, the caller's among them: by default one for each core, or one in all for a
            model on a GPU. Calls that share a `Jobs` share its processes.
        progress: Show a progress bar on standard error.
        folder: Where finished tasks are kept. The same call resumes from them.
        scheduler: A Dask client or address, whose cluster then runs the tasks.
    """

    workers: int | None = None
    progress: bool = False
    folder: str | os.PathLike[str] | None = None
    scheduler: "str | Client | None" = None  # noqa: UP037  `inspect.signature` would look Client up.

    def __post_init__(self) -> None:
        if self.workers is not None:
            require_count("workers", self.workers)
        if self.scheduler is not None and self.workers is not None:
            raise InputError("Give either workers or a scheduler: a Dask cluster has its own workers.")
        if self.scheduler is not None and not find_spec("distributed"):
            raise InputError("A scheduler needs Dask: install Outlast with its `dask` extra.")

    @contextmanager
    def start[Shared, State](
        self,
        prepare: Callable[[Shared], State],
        shared: Shared,
        settings: Mapping[str, Any],
        worker_bytes: int = 0,
        *,
        copy: bool = True,
    ) -> Iterator[Pool[State]]:
        """Workers that each hold `prepare(shared)`, made from their own copy of every model in `shared`.

        `shared` and `settings` are everything that decides the results. Put the healthy model's outputs in
        `settings`: they show changes to its code that no hash can see. Each worker needs `worker_bytes`.
        Without `copy`, `prepare` gets the models themselves, and must see to it that they stay as they are.
        """
        numerics = Numerics.current()
        worker = Worker(prepare, shared, copy, numerics)
        if self.scheduler is None:
            for device in (None, *worker.accelerators):
                require_memory("this job", worker_bytes, device)
        job = prepare, shared, settings, numerics
        folder = None if self.folder is None else job_folder(Path(self.folder), job)
        with ExitStack() as cleanup:
            runner = cache(partial(self._runner, worker, worker_bytes, cleanup))
            yield Pool(worker, runner, folder, self.progress)

    def _runner(self, worker: Worker[Any], worker_bytes: int, cleanup: ExitStack) -> Local | Remote:
        if self.scheduler is not None:
            from outlast.jobs.remote import Remote

            return Remote(worker, self.scheduler, cleanup)
        local = Local(worker, self._processes, self._helpers(worker, worker_bytes))
        return cleanup.enter_context(closing(local))

    def _helpers(self, worker: Worker[Any], worker_bytes: int) -> int:
        """How many processes to run beside this one."""
        wanted = self.workers or (1 if worker.accelerators else cpu_count())
        if wanted == 1 or multiprocessing.current_process().daemon:  # A daemon may have no children.
            return 0
        each = worker_bytes + _PROCESS_BYTES + 2 * worker.shared_bytes  # Packed, and unpacked.
        return min(fitting(wanted, each, device) for device in (None, *worker.accelerators)) - 1

    @cached_property
    def _processes(self) -> Processes:
        processes = Processes()
        weakref.finalize(self, processes.stop)
        return processes


class Pool[State]:
    """Workers with their state in place. Nothing starts until a task needs it."""

    def __init__(
        self,
        worker: Worker[State],
        runner: Callable[[], Local | Remote],
        folder: Path | None,
        progress: bool,
    ) -> None:
        self._worker, self._runner, self._folder, self._progress = worker, runner, folder, progress
        self._rounds = itertools.count()

    @property
    def state(self) -> State:
        """This process's own state."""
        return self._worker.state

    def map[Item](
        self, work: Callable[[State, Item], Arrays], tasks: Sequence[Item], label: str
    ) -> list[Arrays]:
        """`work(state, task)` for every task, in order. No result may depend on which tasks ran before it."""
        number = next(self._rounds)
        calls = [Call(work, task, number, place) for place, task in enumerate(tasks)]
        paths = [result_path(self._folder, call) for call in calls] if self._folder else []
        results = {place: kept for place, kept in enumerate(map(read_result, paths)) if kept is not None}
        if pending := [call for call in calls if call.place not in results]:
            with progress_bar(label, len(results), len(calls), shown=self._progress) as advance:

                def finish(call: Call, result: Arrays) -> None:
                    if paths:
                        write_result(paths[call.place], result)
                    results[call.place] = result
                    advance()

                self._runner().run(pending, finish)
        return [results[call.place] for call in calls]
