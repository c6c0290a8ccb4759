"""Weights that are weakened, shifted or drifting, but still learn."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from outlast.faults.collisions import rows_in
from outlast.faults.flat import FlatView
from outlast.faults.rounds import HitRound, is_analog
from outlast.faults.words import Decay, as_words, computable, on_device, rows_of, stored_as


class AnalogWeights:
    """A write to such a weight counts as a step on the clean one underneath, and shows through the fault.

    Its tensors have an entry for each element that has failed, in the order of the first round.
    """

    def __init__(self, rounds: Sequence[HitRound], stored: Tensor) -> None:
        self._rounds, self._first = rounds, rounds[0]
        count = len(self._first.hits)
        entries = [np.arange(count), *(rows_in(self._first.hits, later.hits) for later in rounds[1:])]
        learns = np.zeros(count, bool)
        for each, own in zip(rounds, entries, strict=True):
            learns[own] |= is_analog(each.hits)
        self._entries = [on_device(own, stored, torch.int64) for own in entries]
        self._learns = on_device(learns, stored, torch.bool)
        self.drifts = any(each.hits.uses("decay") for each in rounds)
        self._decays = [Decay(each.hits, stored) for each in rounds] if self.drifts else []
        self._shown = self._unfaded = stored.new_empty(0)
        self._learnt = computable(stored.new_zeros(count))

    def absorb(self, view: FlatView, *, is_step: bool = True) -> None:
        """Credit what was written since `show` to the clean weights if it `is_step`, and undo the fading."""
        failed = slice(len(self._shown))
        offsets, learns = self._first.offsets[failed], self._learns[failed]
        found = view.read(offsets)
        gain = self._product([rows_of(each.gain, slice(each.struck)) for each in self._rounds])[failed]
        is_written = is_step & learns & (gain != 0) & (as_words(found) != as_words(self._shown))
        step = computable(found) - computable(self._shown)
        self._learnt[failed] += torch.where(is_written, step.nan_to_num(0, 0, 0), 0)
        stepped = stored_as(self._unfaded + gain * step, found.dtype)
        view.write(offsets, torch.where(is_written, stepped, torch.where(learns, self._unfaded, found)))

    def show(self, view: FlatView, now: float) -> None:
        """Apply drift, and remember what the weights read as."""
        offsets = self._first.offsets[: self._first.struck]
        # Drift starts from the unfaded values each time, so that rounding does not build up.
        self._unfaded = values = view.read(offsets)
        if self.drifts:
            pairs = zip(self._rounds, self._decays, strict=True)
            share = self._product([decay.share_left(slice(each.struck), now) for each, decay in pairs])
            view.write(offsets, torch.where(share == 1, values, stored_as(values * share, values.dtype)))
        for each in self._rounds:
            each.hold()
        self._shown = view.read(offsets)

    def with_learning(self, clean: Tensor) -> Tensor:
        """The values that the weights had before they failed, plus what they have learnt since."""
        learnt = self._learnt[: len(clean)]
        return torch.where(learnt == 0, clean, stored_as(clean + learnt, clean.dtype))

    def _product(self, factors: Sequence[Tensor]) -> Tensor:
        """For each failed element, the product of the factors that each round gives its hits in force."""
        product = self._learnt.new_ones(self._first.struck)
        for each, entries, factor in zip(self._rounds, self._entries, factors, strict=True):
            own = factor.to(product.dtype).expand(each.struck)
            product.scatter_reduce_(0, entries[: each.struck], own, "prod")
        return product
