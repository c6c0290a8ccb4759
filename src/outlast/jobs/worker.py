"""Running one task the same way wherever it lands."""

import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outlast.calling import learning, seeded
from outlast.copying import copied
from outlast.jobs.digest import digest
from outlast.jobs.store import Arrays

type Work = Callable[[Any, Any], Arrays]
# Results as they come, each with its task's place.
type Finished = Generator[tuple[int, Arrays]]


class Worker[State]:
    """A private state, made on first use, and the tasks that run on it."""

    def __init__(self, prepare: Callable[[Any], State], shared: object, copy: bool) -> None:
        self._prepare, self._shared, self._copy = prepare, shared, copy

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (self._prepare, self._shared, self._copy)

    @cached_property
    def state(self) -> State:
        """What `prepare` makes of what is shared."""
        with _repeatable(seed=0):
            return self._prepare(_with_own_models(self._shared) if self._copy else self._shared)

    @property
    def on_accelerator(self) -> bool:
        """Whether any of the shared models or data lies outside main memory."""
        return any(not tensor.is_cpu for part in _leaves(self._shared) for tensor in _tensors(part))

    def run(self, work: Work, task: object) -> Arrays:
        """One task's result, which owns its memory."""
        state = self.state
        with _repeatable(seed=int(digest(task)[:15], 16)):
            return {name: np.array(values) for name, values in work(state, task).items()}


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums split over threads round differently, so a result would depend on the machine's cores."""
    threads = torch.get_num_threads()
    if threads > 1:  # Setting it empties PyTorch's cache of convolution kernels.
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


@contextmanager
def _repeatable(seed: int) -> Iterator[None]:
    with one_thread(), seeded(seed), learning():
        yield


def _with_own_models(shared: object) -> object:
    """A copy in which the data is still shared."""
    parts = list(_leaves(shared))
    models = [part for part in parts if isinstance(part, nn.Module)]
    owned = {id(tensor) for model in models for tensor in _tensors(model)}
    data = [part for part in parts if isinstance(part, Tensor | np.ndarray) and id(part) not in owned]
    memo: dict[int, object] = {id(part): part for part in data}
    for model in models:
        copied(model, memo)  # `deepcopy` then finds the copy there.
    return deepcopy(shared, memo)


def _leaves(value: object) -> Iterator[object]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers()]
    return [value] if isinstance(value, Tensor) else []
