"""The lifetime of worker processes. They import this first, so it must be quick to import."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import Executor
from contextlib import ExitStack
from importlib import import_module
from multiprocessing.connection import Connection
from typing import cast

from loky import ProcessPoolExecutor

_IDLE_SECONDS = 30
# loky would take a worker's growing caches for a leak, and restart it.
_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": str(2**62)}


class Processes:
    """Processes that serve one job after another.

    loky starts them afresh: a fork can inherit a held lock, and "spawn" would run the user's script again.
    """

    def __init__(self) -> None:
        self.count = 0
        self._executor: Executor | None = None
        self._cleanup, self._lock = ExitStack(), threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Processes, ()

    def start(self, count: int, module: str) -> Executor:
        """An executor of `count` processes. New ones begin by importing `module`."""
        with self._lock:
            if self._executor is not None and self.count == count:
                return self._executor
            self.stop()
            # Workers live while this pipe is open, so they end with this process however it ends.
            lifeline, held = multiprocessing.Pipe(duplex=False)
            executor = ProcessPoolExecutor(
                count,
                timeout=_IDLE_SECONDS,
                initializer=_serve,
                initargs=(lifeline, module),
                env=_ENVIRONMENT,
            )
            self._cleanup.enter_context(held)
            self._cleanup.callback(executor.shutdown, wait=False, kill_workers=True)
            executor.submit(int)  # The first call starts them all.
            # `atexit` would come after loky's own handler, which waits for workers that are still starting.
            threading._register_atexit(self.stop)  # type: ignore[attr-defined]
            self._executor, self.count = executor, count
            return cast(Executor, executor)

    def stop(self) -> None:
        """Kill them, whatever they are doing."""
        with self._lock:
            self._executor, self.count = None, 0
            self._cleanup.close()


def _serve(lifeline: Connection, module: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller to act on.
    threading.Thread(target=_exit_with, args=(lifeline,), daemon=True).start()
    import_module(module)


def _exit_with(lifeline: Connection) -> None:
    try:
        lifeline.poll(None)
    finally:
        os._exit(0)
