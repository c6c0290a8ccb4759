"""Faults in one weight tensor, written into it in place, so that a forward pass pays nothing for them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from outlast.errors import InputError
from outlast.faults.analog import Analog, has_analog
from outlast.faults.columns import Rows
from outlast.faults.lasting import Lasting
from outlast.faults.marks import Marks, at
from outlast.faults.memory import Memory
from outlast.faults.records import Hits
from outlast.faults.words import as_words, handy, moved, storage


class WeightFaults:
    """Applies a tensor's hits as they fall due, holds the permanent ones, and takes them all back."""

    _lasting: Lasting | None
    _take_turns = True  # Hits on one word must strike one after another.

    @staticmethod
    def of(name: str, tensor: Tensor, hits: Hits) -> WeightFaults:
        """The fastest kind for these hits."""
        only_flips = hits.uses("flip") and not any(map(hits.uses, ("gain", "offset", "hold", "decay")))
        return (_Flips if only_flips and tensor.is_cpu else WeightFaults)(name, tensor, hits)

    def __init__(self, name: str, tensor: Tensor, hits: Hits) -> None:
        self.name, self.tensor, self.hits = name, tensor, hits
        self.struck = 0
        self.is_covered = False  # By later faults, whose writes are no learning.
        self.changes_gradient = hits.uses("gain")
        self._now, self._times = 0.0, hits.packed("time")
        self._is_versioned = not tensor.is_inference()
        self._marks = Marks(hits, stored := self._stored(), take_turns=self._take_turns)
        self._look_at(stored)
        self._analog = Analog(hits, self._marks, stored) if has_analog(hits) else None
        self._before = self._memory.blank(len(hits))  # The word that each hit met.

    @property
    def without_effect(self) -> int:
        """How many hits have left their number as it was."""
        rows = slice(self.struck)
        unchanged = torch.as_tensor(self._after(rows) == self._before[rows]).cpu().numpy()
        return int((unchanged & (self.hits["decay"][rows] == 0)).sum())

    def advance(self, now: float) -> None:
        """Apply the hits up to `now`."""
        times, self._now = self._times, now
        due = int(times.searchsorted(now, "right")) if times.ndim else len(self.hits) * bool(times <= now)
        if self._analog is None:
            if due > self.struck:
                self._strike_until(due)
        elif due > self.struck or self._analog.drifts:
            self._analog.absorb(self._memory)
            self._hold()
            self._strike_until(due)
            self._show(self._analog)

    def settle(self) -> None:
        """Put the faults back in force after something has written to the tensor."""
        self._follow()
        if self._analog is None or self.is_covered:
            self._hold()
        elif self.struck:
            self._analog.absorb(self._memory)
            self._show(self._analog)

    def fingerprint(self) -> object:
        """A value that changes when the tensor is written to, and is far cheaper to get than `settle`."""
        if self.tensor.data_ptr() != self._address:
            self._follow()
        version = self.tensor._version if self._is_versioned else 0
        # A write through `.data` leaves the version alone, but a look at some words finds it. Where there
        # is no looking, any pass that may be training counts as a write.
        if (probe := self._memory.probe) is None:
            return object() if torch.is_grad_enabled() else (version, self._address)
        return version, self._address, probe.tobytes()

    def scale_gradient(self, gradient: Tensor, *, in_place: bool = False) -> Tensor:
        """The gradient of the clean weight, given that of the damaged one."""
        if not (self.changes_gradient and self.struck) or gradient.is_sparse:
            return gradient
        return self._in_force().scale(gradient, in_place=in_place)

    def restore(self) -> None:
        """Give every failed element its clean value back."""
        if self.struck:
            self._undo(self._marks.turns.first(self.struck))

    def _undo(self, rows: Rows) -> None:
        clean, is_converted = self._before[rows], self._is_converted()
        if not is_converted:
            self._follow()
        if self._analog is not None:
            self._analog.absorb(self._memory)
            self._analog.credit(self._memory.numbers(clean))
        if is_converted:
            stored = self._stored()
            index = torch.tensor(self.hits["index"][rows], device=stored.device)
            stored.put_(index, self._memory.numbers(clean).to(stored))
        else:
            self._memory.words[self._memory.places[rows]] = clean

    def _strike_until(self, due: int) -> None:
        words, places = self._memory.words, self._memory.places
        batches = self._marks.turns.rounds(self.struck, due)
        for number, rows in enumerate(batches):
            own = places[rows]
            self._before[rows] = words[own]
            if not number:  # Every clean value is now kept, so an interruption from here on loses none.
                self.struck = due
            words[own] = self._after(rows)

    def _after(self, rows: Rows) -> Any:
        """The words that these hits leave."""
        keep, toggle = at(self._marks.keep, rows), at(self._marks.toggle, rows)
        if isinstance(keep, int) and not keep:
            return toggle
        words = self._before[rows]
        if self._analog is not None:
            words = handy(as_words(moved(self._memory.numbers(words), self.hits[rows])))
        if not (isinstance(keep, int) and keep == -1):
            words = words & keep
        return words if isinstance(toggle, int) and not toggle else words ^ toggle

    def _hold(self) -> None:
        if self.struck and self._marks.holds:
            self._in_force().hold()

    def _show(self, analog: Analog) -> None:
        analog.fade(self._memory, self.struck, self._now)
        self._hold()
        analog.note(self._memory)

    def _in_force(self) -> Lasting:
        if self._lasting is None:  # Only training needs it.
            self._lasting = Lasting.of(self._memory, self._marks)
        return self._lasting.up_to(self.struck)

    def _follow(self) -> None:
        """Assigning to `.data` moves a tensor's memory."""
        if self._where() != self._address:
            if self._is_converted():
                raise InputError(
                    f"{self.name} changed type or device while damaged. Convert the model first."
                )
            self._look_at(self._stored())

    def _look_at(self, stored: Tensor) -> None:
        index = None if self._marks.are_everywhere else self._marks.index
        self._address, self._memory = stored.data_ptr(), Memory(stored, index)
        self._lasting = None

    def _where(self) -> int:
        return self.tensor.data_ptr() or self._stored().data_ptr()  # A wrapper has no address of its own.

    def _is_converted(self) -> bool:
        if self._where() == self._address:
            return False
        now, then = self._stored(), self._memory.stored
        return (now.dtype, now.device) != (then.dtype, then.device)

    def _stored(self) -> Tensor:
        stored = storage(self.tensor)
        assert stored is not None
        return stored


class _Flips(WeightFaults):
    """Bit flips alone. Their order does not matter, so finding those that share a word can be spared."""

    _take_turns = False

    def __init__(self, name: str, tensor: Tensor, hits: Hits) -> None:
        super().__init__(name, tensor, hits)
        self._volleys: list[slice] = []

    def restore(self) -> None:
        for rows in reversed(self._volleys):
            self._undo(rows)

    def _strike_until(self, due: int) -> None:
        rows = slice(self.struck, due)
        words, places = self._memory.words, self._memory.places[rows]
        self._before[rows] = words[places]
        self._volleys.append(rows)
        self.struck = due
        np.bitwise_xor.at(np.asarray(words), np.asarray(places), np.asarray(at(self._marks.toggle, rows)))
