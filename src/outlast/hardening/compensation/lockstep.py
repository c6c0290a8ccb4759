"""Forward passes that wait before a layer, so that all batches reach it before it is solved.

Each runs in a thread, which only keeps its place: one thread runs at a time.
"""

import ctypes
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread

import torch
from torch import Tensor

from outlast.hardening.compensation.products import Product, Products


class Pass:
    """One batch on its way through a model, whose `stored` tensors are watched."""

    def __init__(self, run: Callable[[], object], stored: Mapping[str, Tensor]) -> None:
        self._run, self._stored = run, stored
        self._thread: Thread | None = None
        self._goals: SimpleQueue[Hashable] = SimpleQueue()
        self._reports: SimpleQueue[Product | BaseException | None] = SimpleQueue()

    def until(self, key: Hashable) -> Product | None:
        """Run to the next product with that key. None means that the pass ended; it would start anew."""
        if self._thread is None:
            self._thread = Thread(target=self._work, daemon=True)
            self._thread.start()
        self._goals.put(key)
        report = self._reports.get()
        if isinstance(report, Product):
            return report
        self._thread.join()
        self._thread = None
        if report is not None and not isinstance(report, GeneratorExit):
            raise report
        return None

    def close(self) -> None:
        """Abandon the pass."""
        while self._thread is not None:
            self.until(None)

    def _work(self) -> None:
        goal = self._goals.get()

        def wait(product: Product) -> None:
            nonlocal goal
            if product.key == goal:
                self._reports.put(product)
                goal = self._goals.get()
            if goal is None:
                raise GeneratorExit

        try:
            with torch.no_grad(), Products(self._stored, wait):
                self._run()
        except BaseException as error:
            self._reports.put(error)
        else:
            self._reports.put(None)


@contextmanager
def passes_may_overlap() -> Iterator[None]:
    """A block whose passes may end in any order.

    A dispatch mode saves flags that all threads share, and puts them back when it ends. Only one that
    begins first and ends last leaves them as they were.
    """
    with ThreadPoolExecutor(1) as thread:
        thread.submit((outermost := Products({}, lambda _: None)).__enter__).result()
        try:
            yield
        finally:
            thread.submit(outermost.__exit__, None, None, None).result()


def release_freed_memory() -> None:
    """glibc keeps what each thread has freed for that thread, which comes to gigabytes over many passes."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
