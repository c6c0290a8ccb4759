"""Tasks on a Dask cluster."""

import threading
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

from distributed import Client, KilledWorker, Scheduler, WorkerPlugin, as_completed, get_worker
from distributed.comm.addressing import resolve_address

from outlast.errors import InputError
from outlast.jobs.digest import own_source
from outlast.jobs.shipping import pack, unpack
from outlast.jobs.store import Arrays
from outlast.jobs.worker import Call, Finish, Worker

# Tasks damage their worker's model and seed PyTorch's one generator, so a process runs one at a time.
_ONE_AT_A_TIME = threading.Lock()


class Remote:
    """Runs a job's calls through a Dask client, or the scheduler at an address."""

    def __init__(self, worker: Worker[Any], scheduler: str | Client, cleanup: ExitStack) -> None:
        self._client: Any = scheduler
        if isinstance(scheduler, str):
            try:
                resolve_address(scheduler)  # A client with a bad address hangs as it closes.
                self._client = cleanup.enter_context(Client(scheduler, set_as_default=False))
            except (OSError, ValueError) as error:
                raise InputError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from error
        for name in self._client.run_on_scheduler(_abandoned):
            with suppress(ValueError):  # Another job was quicker.
                self._client.unregister_worker_plugin(name)
        self._name = f"outlast {self._client.id} {uuid.uuid4()}"
        self._client.register_plugin(_JobPlugin(pack(worker)), name=self._name)
        cleanup.callback(self._client.unregister_worker_plugin, self._name)

    def run(self, calls: Sequence[Call], finish: Finish) -> None:
        """Hand each result to `finish` as it comes."""
        futures = self._client.map(_run, [pack(call) for call in calls], plugin=self._name, pure=False)
        call_of = dict(zip(futures, calls, strict=True))
        try:
            for future in as_completed(futures, loop=self._client.loop):
                finish(call_of[future], future.result())
                future.release()
        except KilledWorker as error:
            raise ChildProcessError(
                "A task killed several Dask workers, perhaps for lack of memory."
            ) from error
        finally:
            self._client.cancel(futures)


class _JobPlugin(WorkerPlugin):
    """The models and data. The scheduler hands them once to every worker, also to those that join later."""

    def __init__(self, packed: bytes) -> None:
        self._packed, self._source = packed, own_source()

    @cached_property
    def unpacked(self) -> Worker[Any]:
        if self._source != own_source():
            raise InputError("A Dask worker runs other code than this Outlast. Install the same one on all.")
        worker: Worker[Any] = unpack(self._packed)
        return worker


def _abandoned(dask_scheduler: Scheduler) -> list[str]:
    """The plugins of jobs that were killed, whose clients have gone."""
    ours = [name for name in dask_scheduler.worker_plugins if name.startswith("outlast ")]
    return [name for name in ours if name.split()[1] not in dask_scheduler.clients]


def _run(call: bytes, plugin: str) -> Arrays:
    job = get_worker().plugins[plugin]
    assert isinstance(job, _JobPlugin)
    with _ONE_AT_A_TIME:
        return job.unpacked.run(unpack(call))
