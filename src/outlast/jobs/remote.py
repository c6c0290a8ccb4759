"""Tasks on a Dask cluster."""

import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import cloudpickle
from distributed import Client, KilledWorker, WorkerPlugin, as_completed, get_worker
from distributed.comm.addressing import resolve_address

from outlast.errors import InputError
from outlast.jobs.digest import digest, own_source
from outlast.jobs.store import Arrays
from outlast.jobs.worker import Finished, Work, Worker

# Tasks damage their worker's model and seed PyTorch's one generator, so a process runs one at a time.
_ONE_AT_A_TIME = threading.Lock()


class Remote:
    """Runs tasks through a Dask client, or the scheduler at an address."""

    def __init__(self, worker: Worker[Any], scheduler: str | Client, cleanup: ExitStack) -> None:
        self._client: Any = scheduler
        if isinstance(scheduler, str):
            try:
                resolve_address(scheduler)  # A client with a bad address hangs as it closes.
                self._client = cleanup.enter_context(Client(scheduler, set_as_default=False))
            except (OSError, ValueError) as error:
                raise InputError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from error
        # Named by its content, so that a resumed job replaces the shipment that a killed one left behind.
        self._name = f"outlast-{digest(worker, socket.gethostname())[:24]}"
        self._client.register_plugin(_Shipment(cloudpickle.dumps(worker)), name=self._name)
        cleanup.callback(self._client.unregister_worker_plugin, self._name)

    def run(self, work: Work, tasks: Mapping[int, object]) -> Finished:
        """The results of the tasks, in any order."""
        packed = [cloudpickle.dumps((work, task)) for task in tasks.values()]
        futures = self._client.map(_run, packed, shipment=self._name, pure=False)
        places = dict(zip(futures, tasks, strict=True))
        try:
            for future in as_completed(futures, loop=self._client.loop):
                yield places[future], future.result()
                future.release()
        except KilledWorker as error:
            raise ChildProcessError(
                "A task killed several Dask workers, perhaps for lack of memory."
            ) from error
        finally:
            self._client.cancel(futures)


class _Shipment(WorkerPlugin):
    """The models and data. The scheduler hands them once to every worker, also to those that join later."""

    def __init__(self, packed: bytes) -> None:
        self._packed, self._source = packed, own_source()

    @cached_property
    def unpacked(self) -> Worker[Any]:
        if self._source != own_source():
            raise InputError("A Dask worker runs other code than this Outlast. Install the same one on all.")
        worker: Worker[Any] = cloudpickle.loads(self._packed)
        return worker


def _run(work_and_task: bytes, shipment: str) -> Arrays:
    plugin = get_worker().plugins[shipment]
    assert isinstance(plugin, _Shipment)
    with _ONE_AT_A_TIME:
        return plugin.unpacked.run(*cloudpickle.loads(work_and_task))
