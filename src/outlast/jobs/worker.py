"""Running one task the same way wherever it lands."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outlast.copying import copied
from outlast.jobs.numerics import Numerics
from outlast.jobs.store import Arrays
from outlast.modules import learning, seeded

type Finish = Callable[[Call, Arrays], None]


@dataclasses.dataclass(frozen=True)
class Call:
    """`work` to be done on a `task`, which has this `place` in this `round` of its job."""

    work: Callable[[Any, Any], Arrays]
    task: object
    round: int
    place: int

    @property
    def seed(self) -> int:
        """For PyTorch's global generator."""
        sequence = np.random.SeedSequence(0, spawn_key=(self.round, self.place))
        return int(sequence.generate_state(1, np.uint64)[0])


class Worker[State]:
    """A private state, made on first use, and the calls that run on it."""

    def __init__(
        self, prepare: Callable[[Any], State], shared: object, copy: bool, numerics: Numerics
    ) -> None:
        self._prepare, self._shared, self._copy, self._numerics = prepare, shared, copy, numerics

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (self._prepare, self._shared, self._copy, self._numerics)

    @cached_property
    def state(self) -> State:
        """What `prepare` makes of what is shared."""
        with self._repeatable(seed=0):
            return self._prepare(_with_own_models(self._shared) if self._copy else self._shared)

    @cached_property
    def accelerators(self) -> set[torch.device]:
        """Where any of the shared models or data lies, other than in main memory."""
        return {each.device for part in _leaves(self._shared) for each in _tensors(part) if not each.is_cpu}

    @property
    def shared_bytes(self) -> int:
        """The size of the shared models and data."""
        parts = list(_leaves(self._shared))
        arrays = {id(part): part.nbytes for part in parts if isinstance(part, np.ndarray)}
        tensors = {id(each): each.numel() * each.itemsize for part in parts for each in _tensors(part)}
        return sum((arrays | tensors).values())

    def run(self, call: Call) -> Arrays:
        """One call's result, which owns its memory."""
        state = self.state
        with self._repeatable(call.seed):
            return {name: np.array(values) for name, values in call.work(state, call.task).items()}

    @contextmanager
    def _repeatable(self, seed: int) -> Iterator[None]:
        with one_thread(), seeded(seed), learning(), self._numerics.applied():
            yield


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
