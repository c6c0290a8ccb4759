"""A weight's hits, prepared on its device so that applying them copies nothing from the host."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.faults.collisions import rows_in, without_collisions
from outlast.faults.flat import FlatView
from outlast.faults.records import Hits
from outlast.faults.words import Effects, as_words, computable, on_device, rows_of, stored_as

# Past this share of failed elements, masking the whole tensor is quicker than picking them out.
_DENSE = 1 / 8


def is_analog(hits: Hits) -> NDArray[np.bool_]:
    """Which hits scale, shift or fade a number without fixing it. It has no axis if they are all alike."""
    gain, offset, decay = (hits.packed(name) for name in ("gain", "offset", "decay"))
    return np.asarray((gain != 0) & ((gain != 1) | (offset != 0) | (decay != 0)))


class HitRound:
    """Hits on distinct elements, in time order. The first `struck` of them are in force."""

    def __init__(self, hits: Hits, bitwise: Hits, view: FlatView) -> None:
        self.hits, self.struck = hits, 0
        self._effects, self._holds = Effects(bitwise, view.stored), bitwise.uses("hold")
        self.index = on_device(hits["index"], view.stored, torch.int64)
        self.gain = on_device(hits.packed("gain"), computable(view.stored.new_empty(0)))
        self.before = view.words.new_empty(len(hits))  # The word that each hit met.
        self.point_at(view)

    def point_at(self, view: FlatView) -> None:
        """Work on this memory from now on."""
        self._words, self.offsets = view.words, view.offsets(self.index)
        self._masks: Tensor | None = None  # What `hold` makes of words with every bit clear, and set.
        self._gains: Tensor | None = None

    def strike(self, due: int) -> None:
        """Apply the hits before row `due`."""
        rows = slice(self.struck, due)
        offsets = self.offsets[rows]
        before = torch.index_select(self._words, 0, offsets, out=self.before[rows])
        self.struck = due  # The clean words are kept, so an interruption from here on loses none.
        self._words.scatter_(0, offsets, self._effects.apply_to_words(before, rows))
        self._note(rows)

    def hold(self) -> None:
        """Give the stuck bits their values again."""
        if not (self._holds and self.struck):
            return
        if self._masks is None and self.struck > _DENSE * len(self._words):
            self._masks = self._words.new_tensor([[0], [-1]]).repeat(1, len(self._words))
            self._note(slice(self.struck))
        if self._masks is None:
            self._hold_in(self._words, slice(self.struck))
        else:
            self._words.bitwise_and_(self._masks[1]).bitwise_or_(self._masks[0])

    def scaled(self, gradient: Tensor) -> Tensor:
        """A flat gradient times the gains in force."""
        if self._gains is None and self.struck > _DENSE * len(gradient):
            self._gains = torch.ones_like(gradient)
            self._note(slice(self.struck))
        if self._gains is not None:
            return gradient * self._gains
        return self._scale_in(gradient.clone(), slice(self.struck))

    def count_without_effect(self) -> int:
        """How many hits have left their number as it was."""
        rows = slice(self.struck)
        is_same = self._effects.apply_to_words(self.before[rows], rows) == self.before[rows]
        return int((is_same.cpu().numpy() & (self.hits["decay"][rows] == 0)).sum())

    def _note(self, rows: slice) -> None:
        for mask in () if self._masks is None else self._masks:
            self._hold_in(mask, rows)
        if self._gains is not None:
            self._gains.index_fill_(0, self.index[rows], 1)
            self._scale_in(self._gains, rows)

    def _hold_in(self, words: Tensor, rows: slice) -> None:
        offsets = self.offsets[rows]
        words.scatter_(0, offsets, self._effects.hold(words.index_select(0, offsets), rows))

    def _scale_in(self, values: Tensor, rows: slice) -> Tensor:
        index = self.index[rows]
        scaled = values.index_select(0, index) * rows_of(self.gain, rows)
        return values.scatter_(0, index, scaled.to(values.dtype))


def rounds_of(hits: Hits, view: FlatView) -> list[HitRound]:
    """A tensor's hits, split so that round k has the k-th hit on each element."""
    rounds, earlier = [], None
    for own in without_collisions(hits):
        bitwise = _with_stuck_numbers_as_bits(own, view.stored.dtype)
        if earlier is not None and earlier.uses("hold"):  # Stuck bits stay so, unless they stick anew.
            stuck, hold = earlier[rows_in(earlier, own)], bitwise["hold"]
            bitwise["held"], bitwise["hold"] = bitwise["held"] | stuck["held"] & ~hold, hold | stuck["hold"]
        rounds.append(HitRound(own, bitwise, view))
        earlier = bitwise
    return rounds


def _with_stuck_numbers_as_bits(hits: Hits, dtype: torch.dtype) -> Hits:
    """The same hits, where a gain of 0 is said by holding every bit."""
    bitwise = hits.copy()
    if (is_stuck := hits.packed("gain") == 0).any():
        offset, flip, hold, held = (hits.packed(name) for name in ("offset", "flip", "hold", "held"))
        value = as_words(stored_as(torch.tensor(offset), dtype)).numpy() if hits.uses("offset") else 0
        bitwise["held"] = np.where(is_stuck, (value ^ flip) & ~hold | held, held)
        bitwise["hold"] = np.where(is_stuck, -1, hold)
    if not is_analog(hits).any():
        bitwise["gain"], bitwise["offset"] = 1, 0
    return bitwise
