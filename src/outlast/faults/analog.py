"""Weights that are weakened, shifted or drifting, but still learn."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.faults.marks import Marks, at
from outlast.faults.memory import Memory
from outlast.faults.records import Hits
from outlast.faults.words import as_words, computable, fading, handy, stored_as


def is_analog(hits: Hits) -> NDArray[np.bool_]:
    """Which hits scale, shift or fade a number without fixing it."""
    gain, offset, decay = (hits.packed(name)[()] for name in ("gain", "offset", "decay"))
    passes = gain != 0
    return np.asarray(passes & ((gain != 1) | (offset != 0) | (decay != 0)) if passes.any() else passes)


def has_analog(hits: Hits) -> bool:
    """Whether any hit `is_analog`. Mostly the first one settles it."""
    if not (hits.uses("gain") or hits.uses("offset") or hits.uses("decay")):
        return False
    if not (gain := hits.packed("gain")).ndim and not gain:
        return False
    return bool(is_analog(hits[:1]).any() or is_analog(hits).any())


class Analog:
    """A write to such a weight counts as a step on the clean one underneath, and shows through the fault.

    Its tensors have an entry for each word that has failed, in the order of `Turns.first`.
    """

    def __init__(self, hits: Hits, marks: Marks, stored: Tensor) -> None:
        self._hits, self._marks, self._struck = hits, marks, 0
        drifts = np.flatnonzero(hits["decay"]) if hits.uses("decay") else np.empty(0, int)
        self._drifts, self._drifting_cells = hits[drifts], marks.turns.cells(drifts)
        self._shown = self._unfaded = stored.new_empty(0)
        self._learnt = computable(self._shown)

    @property
    def drifts(self) -> bool:
        """Whether time alone changes some weight."""
        return bool(len(self._drifts))

    def absorb(self, memory: Memory) -> None:
        """Credit what was written since `note` to the clean weights, and undo the fading."""
        found = self._read(memory)
        differ = handy(as_words(found)) != handy(as_words(self._shown))
        if not (self.drifts or differ.any()):
            return
        learns = self._learns[: len(found)]
        written = learns & torch.as_tensor(differ)
        if written.any():
            gain = torch.as_tensor(at(self._marks.gain, self._marks.turns.latest(self._struck)))
            written &= gain != 0
            step = computable(found) - computable(self._shown)
            self._learnt = torch.cat([self._learnt, step.new_zeros(len(step) - len(self._learnt))])
            self._learnt += torch.where(written & step.isfinite(), step, 0)
            moved = stored_as(self._unfaded + gain * step, found.dtype)
            self._write(memory, torch.where(written, moved, torch.where(learns, self._unfaded, found)))
        elif self.drifts:
            self._write(memory, torch.where(learns, self._unfaded, found))

    def fade(self, memory: Memory, struck: int, now: float) -> None:
        """Show drift. It starts from the unfaded value each time, so rounding does not build up."""
        self._struck = struck
        self._unfaded = values = self._read(memory)
        if started := int(self._drifts["time"].searchsorted(now, "right")):
            shares = np.ones(len(values))
            np.multiply.at(shares, self._drifting_cells[:started], fading(self._drifts[:started], now))
            share = torch.from_numpy(shares).to(self._learnt)
            self._write(memory, torch.where(share == 1, values, stored_as(values * share, values.dtype)))

    def note(self, memory: Memory) -> None:
        """Remember what the weights show now."""
        self._shown = self._read(memory) if self.drifts or self._marks.holds else self._unfaded

    def credit(self, clean: Tensor) -> None:
        """Add what was learnt to the values that the weights had before they failed."""
        taught = clean[: len(self._learnt)]
        taught.copy_(torch.where(self._learnt == 0, taught, stored_as(taught + self._learnt, clean.dtype)))

    @cached_property
    def _learns(self) -> Tensor:
        rows = np.flatnonzero(np.broadcast_to(is_analog(self._hits), len(self._hits)))
        learns = np.zeros(len(self._hits), bool)
        learns[self._marks.turns.cells(rows)] = True
        return torch.from_numpy(learns).to(self._shown.device)

    def _read(self, memory: Memory) -> Tensor:
        return memory.numbers(memory.read(self._marks.turns.first(self._struck)))

    def _write(self, memory: Memory, values: Tensor) -> None:
        memory.words[memory.places[self._marks.turns.first(self._struck)]] = handy(as_words(values))
