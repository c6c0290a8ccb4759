"""Where a job's tasks run."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loky import cpu_count

from outlast.capacity import fitting, require_memory
from outlast.errors import InputError, require_count
from outlast.jobs.local import Local
from outlast.jobs.progress import progress_bar
from outlast.jobs.store import Arrays as Arrays
from outlast.jobs.store import Store
from outlast.jobs.worker import Worker

if TYPE_CHECKING:
    from distributed import Client

    from outlast.jobs.remote import Remote


@dataclass(frozen=True)
class Jobs:
    """How to run a long computation. None of this changes its result.

    `workers` is the number of local processes: by default one for each core, or one in all for a model on a
    GPU. With a `folder`, finished tasks are kept there, and the same call resumes from them. With a
    `scheduler`, a Dask client or address, the tasks run on that cluster.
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

        `shared` and `settings` are everything that decides the results. Each worker needs `worker_bytes`.
        Without `copy`, `prepare` gets the models themselves, and must see to it that they stay as they are.
        """
        if self.scheduler is None:
            require_memory("this job", worker_bytes)
        store = None if self.folder is None else Store(Path(self.folder), (prepare, shared, settings))
        with ExitStack() as cleanup:
            yield Pool(self, Worker(prepare, shared, copy), worker_bytes, store, cleanup)


class Pool[State]:
    """Workers with their state in place. Nothing starts until a task needs it."""

    def __init__(
        self, jobs: Jobs, worker: Worker[State], worker_bytes: int, store: Store | None, cleanup: ExitStack
    ) -> None:
        self._jobs = jobs
        self._worker = worker
        self._worker_bytes = worker_bytes
        self._store = store
        self._cleanup = cleanup

    @property
    def state(self) -> State:
        """This process's own state."""
        return self._worker.state

    def map[Task](
        self, work: Callable[[State, Task], Arrays], tasks: Sequence[Task], label: str
    ) -> list[Arrays]:
        """`work(state, task)` for every task, in order. Each result depends on its task alone."""
        kept = enumerate(self._store.get((work, task)) for task in tasks) if self._store else ()
        results = {place: result for place, result in kept if result is not None}
        pending = {place: task for place, task in enumerate(tasks) if place not in results}
        if pending:
            with (
                progress_bar(label, len(results), len(tasks), shown=self._jobs.progress) as advance,
                closing(self._runner.run(work, pending)) as finished,
            ):
                for place, result in finished:
                    if self._store:
                        self._store.put((work, tasks[place]), result)
                    results[place] = result
                    advance()
        return [results[place] for place in range(len(tasks))]

    @cached_property
    def _runner(self) -> Local | Remote:
        if self._jobs.scheduler is None:
            return Local(self._worker, self._processes(), self._cleanup)
        from outlast.jobs.remote import Remote

        return Remote(self._worker, self._jobs.scheduler, self._cleanup)

    def _processes(self) -> int:
        if multiprocessing.current_process().daemon:  # Such a process may have no children.
            return 1
        wanted = self._jobs.workers or (1 if self._worker.on_accelerator else cpu_count())
        return fitting(wanted, self._worker_bytes)
