"""Tasks on this machine. The caller runs them itself, and other processes join in once they are ready."""

import os
import sys
import uuid
import warnings
from collections import deque
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Executor
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread, Timer
from typing import Any

import torch

from outlast.jobs.processes import Processes
from outlast.jobs.shipping import pack, unpack
from outlast.jobs.store import Arrays
from outlast.jobs.worker import Call, Finish, Worker, one_thread

_HEAD_START = 0.5  # Seconds. A job that is over by then starts no process.


@dataclass(frozen=True)
class _PendingCalls:
    """Calls that are `waiting`. A helper that takes one reports None, or else the call and its error."""

    waiting: deque[Call]
    finish: Finish
    reports: SimpleQueue[tuple[Call, BaseException] | None] = field(default_factory=SimpleQueue)

    def take(self) -> Call | None:
        with suppress(IndexError):
            return self.waiting.popleft()
        return None


class Local:
    """Shares a job's calls between this process and so many `helpers`, each fed by a thread.

    A helper takes no call until it has prepared its state, so the caller never waits for one to start.
    """

    def __init__(self, worker: Worker[Any], processes: Processes, helpers: int) -> None:
        self._worker, self._processes, self._helpers = worker, processes, helpers
        self._executor: Executor | None = None
        self._feeders: list[SimpleQueue[_PendingCalls | None]] = []
        self._starter = Timer(0 if processes.count else _HEAD_START, self._start)
        self._starter.start()

    def run(self, calls: Sequence[Call], finish: Finish) -> None:
        """Hand each result to `finish` as it comes, from any thread."""
        round_ = _PendingCalls(deque(calls), finish)
        try:
            if self._helpers and len(calls) > 1:
                self._share(round_)
            with one_thread():
                for _ in calls:
                    self._settle_one(round_)
        except BaseException:
            self._dismiss()
            raise

    def close(self) -> None:
        """Leave the processes to the next job."""
        self._starter.cancel()
        self._starter.join()
        while self._feeders:
            self._feeders.pop().put(None)

    def _start(self) -> None:
        if self._helpers:
            self._executor = self._processes.start(self._helpers, __name__)

    def _share(self, round_: _PendingCalls) -> None:
        if not self._feeders:
            try:
                shipment = _Shipment(pack(self._worker))
            except Exception as error:  # The user's objects can refuse in any way.
                self._go_on_alone(error)
                return
            self._feeders = [SimpleQueue() for _ in range(self._helpers)]
            for rounds in self._feeders:
                Thread(target=self._feed, args=(shipment, rounds), daemon=True).start()
        for rounds in self._feeders:
            rounds.put(round_)

    def _settle_one(self, round_: _PendingCalls) -> None:
        """Run a call here, or else see to one that a helper took."""
        if round_.reports.empty() and (call := round_.take()):
            round_.finish(call, self._worker.run(call))
        elif failure := round_.reports.get():
            call, error = failure
            if self._helpers and isinstance(error, BrokenExecutor):
                message = "A worker process died, perhaps for lack of memory. Try again with fewer workers."
                raise ChildProcessError(message) from error
            round_.finish(call, self._worker.run(call))  # If the task is at fault, this raises its error.
            self._go_on_alone(error)

    def _feed(self, shipment: _Shipment, rounds: SimpleQueue[_PendingCalls | None]) -> None:
        self._starter.join()
        if not (executor := self._executor):
            return
        with suppress(Exception):  # The first call will fail in the same way, and report it.
            executor.submit(_load, shipment).result()
        for round_ in iter(rounds.get, None):
            for call in iter(round_.take, None):
                try:
                    round_.finish(call, _run_in(executor, shipment, pack(call)))
                except BaseException as error:
                    round_.reports.put((call, error))
                    return
                round_.reports.put(None)

    def _go_on_alone(self, reason: BaseException) -> None:
        if self._helpers:
            self._dismiss()
            message = f"This job runs on one core, as it fails in another process: {reason!r}"
            warnings.warn(f"{message}. Ask for one worker to silence this.", RuntimeWarning, stacklevel=1)

    def _dismiss(self) -> None:
        self._helpers = 0
        self.close()
        self._processes.stop()


def _run_in(executor: Executor, shipment: _Shipment, call: bytes) -> Arrays:
    """The shipment goes along only if the call reaches a helper that lacks it, as one that is new does."""
    try:
        return executor.submit(_run, shipment.key, call).result()
    except _NotLoadedError:
        return executor.submit(_run, shipment.key, call, shipment).result()


class _NotLoadedError(Exception):
    pass


@dataclass(frozen=True)
class _Shipment:
    """A packed worker, and the caller's surroundings, which may have changed since a helper started."""

    worker: bytes
    key: uuid.UUID = field(default_factory=uuid.uuid4)
    environment: dict[str, str] = field(default_factory=os.environ.copy)
    folder: str = field(default_factory=os.getcwd)
    import_path: list[str] = field(default_factory=lambda: list(sys.path))


_loaded: dict[uuid.UUID, Worker[Any]] = {}  # In a helper, the job that it serves.


def _load(shipment: _Shipment) -> None:
    if shipment.key not in _loaded:
        _loaded.clear()
        os.environ.clear()
        os.environ.update(shipment.environment)
        os.chdir(shipment.folder)
        sys.path[:] = shipment.import_path
        torch.set_num_threads(1)
        _loaded[shipment.key] = unpack(shipment.worker)
        _ = _loaded[shipment.key].state


def _run(key: uuid.UUID, call: bytes, shipment: _Shipment | None = None) -> Arrays:
    if shipment:
        _load(shipment)
    if key not in _loaded:
        raise _NotLoadedError
    return _loaded[key].run(unpack(call))
