"""Holding permanent faults against writes, and passing gradients through them."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from outlast.faults.marks import CROWDED, SMALL, Marks, at
from outlast.faults.memory import Memory
from outlast.faults.words import computable, handy


class Lasting(ABC):
    """What remains in force of a tensor's first few hits."""

    def __init__(self, memory: Memory, marks: Marks) -> None:
        self._memory, self._marks, self._struck = memory, marks, 0

    @staticmethod
    def of(memory: Memory, marks: Marks) -> Lasting:
        """The faster kind for these hits."""
        is_crowded = len(memory.words) <= max(SMALL, len(marks.index) / CROWDED)
        return (_Masked if is_crowded else _Scattered)(memory, marks)

    def up_to(self, struck: int) -> Lasting:
        """Take in the hits before `struck`."""
        if struck != self._struck:
            self._take_in(struck)
            self._struck = struck
        return self

    @abstractmethod
    def _take_in(self, struck: int) -> None: ...

    @abstractmethod
    def hold(self) -> None:
        """Give the held bits their values again."""

    @abstractmethod
    def scale(self, gradient: Tensor, *, in_place: bool) -> Tensor:
        """The gradient of the clean weight, given that of the damaged one."""


class _Masked(Lasting):
    """Masks over the whole tensor."""

    def __init__(self, memory: Memory, marks: Marks) -> None:
        super().__init__(memory, marks)
        words, stored = torch.as_tensor(memory.words), memory.stored
        self._free = handy(torch.full_like(words, -1))
        self._held = (
            handy(torch.zeros_like(words)) if torch.as_tensor(marks.toggle & ~marks.keep).any() else None
        )
        gain = torch.ones_like(words, dtype=computable(stored.new_empty(0)).dtype)
        self._gain, self._gain_in_shape = handy(gain), gain.as_strided(stored.shape, stored.stride())

    def _take_in(self, struck: int) -> None:
        marks = self._marks
        for rows in marks.turns.rounds(self._struck, struck):
            places, keep = self._memory.places[rows], at(marks.keep, rows)
            self._free[places], self._gain[places] = keep, at(marks.gain, rows)
            if self._held is not None:
                self._held[places] = at(marks.toggle, rows) & ~keep

    def hold(self) -> None:
        self._memory.words &= self._free
        if self._held is not None:
            self._memory.words |= self._held

    def scale(self, gradient: Tensor, *, in_place: bool) -> Tensor:
        if in_place:
            return gradient.mul_(self._gain_in_shape)
        scaled = gradient * self._gain_in_shape
        return scaled if scaled.dtype == gradient.dtype else scaled.to(gradient.dtype)


class _Scattered(Lasting):
    """The failed words alone."""

    def _take_in(self, struck: int) -> None:
        marks, rows = self._marks, self._marks.turns.latest(struck)
        self._places, self._free = self._memory.places[rows], at(marks.keep, rows)
        self._held: Any = at(marks.toggle, rows) & ~self._free
        self._index = torch.tensor(marks.index[rows], device=self._memory.stored.device)
        self._gain = torch.as_tensor(at(marks.gain, rows))

    def hold(self) -> None:
        words = self._memory.words
        words[self._places] = words[self._places] & self._free | self._held

    def scale(self, gradient: Tensor, *, in_place: bool) -> Tensor:
        scaled = (gradient.take(self._index) * self._gain).to(gradient.dtype)
        return (gradient.put_ if in_place else gradient.put)(self._index, scaled)
