"""What a tensor's hits do to its stored words, worked out before any of them strikes."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.faults.columns import Rows
from outlast.faults.records import Hits
from outlast.faults.repeats import Repeats, Turns
from outlast.faults.words import as_words, handy, stored_as

CROWDED = 1 / 16  # If this share of a tensor fails, a pass over all of it beats gathering and scattering.
SMALL = 2**16  # As it does if the tensor has no more elements than this.


class Marks:
    """After hit k its word is `word & keep[k] ^ toggle[k]`, and passes `gain[k]` of its gradient.

    The bits that are not kept are held from then on. All three allow for earlier hits on the same word, and
    each is a plain number where it is the same for every hit.
    """

    def __init__(self, hits: Hits, stored: Tensor, *, take_turns: bool) -> None:
        self.index = index = hits["index"]
        ascends = take_turns and not np.count_nonzero(index[1:] <= index[:-1])
        self.are_everywhere = ascends and len(index) == stored.numel()  # And in order.
        keep, toggle, gain = *_bitwise(hits, stored), hits.packed("gain")
        self.holds = bool(np.count_nonzero(keep != -1))
        repeat = take_turns and not ascends and _has_repeats(index, stored.numel())
        self.turns = Repeats(index) if repeat else Turns()
        if isinstance(self.turns, Repeats) and (self.holds or hits.uses("gain")):
            keep, toggle, gain = _compounded(self.turns, len(hits), keep, toggle, gain)
        wide = np.float64 if stored.dtype == torch.float64 else np.float32
        self.keep, self.toggle = _for_use_with(stored, keep), _for_use_with(stored, toggle)
        self.gain = _for_use_with(stored, gain, wide)


def at(marks: Any, rows: Rows) -> Any:
    """Some rows of `keep`, `toggle` or `gain`."""
    return marks if isinstance(marks, int | float) else marks[rows]


def _bitwise(hits: Hits, stored: Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each hit's own `keep` and `toggle`. A hit that scales or shifts a number leaves its bits to others."""
    words, hold, whole = f"i{stored.element_size()}", hits.packed("hold"), hits.packed("gain") == 0
    keep, toggle = np.asarray((~hold).astype(words) * ~whole), hits.packed("flip")
    if hits.uses("offset") and whole.any():
        values = stored_as(torch.tensor(hits.packed("offset")), stored.dtype)
        toggle = toggle ^ as_words(values).numpy() * whole
    if hits.uses("hold"):
        toggle = toggle & ~hold | hits.packed("held")
    return keep, toggle.astype(words)


def _compounded(repeats: Repeats, count: int, *own: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    keep, toggle, gain = (np.broadcast_to(each, count).copy() for each in own)
    for rows in repeats.rounds(0, count)[1:]:
        earlier = repeats.previous[rows]
        forced = keep[rows] & ~keep[earlier]
        toggle[rows] = toggle[rows] & ~forced | toggle[earlier] & forced
        keep[rows] &= keep[earlier]
        gain[rows] *= gain[earlier]
    return keep, toggle, gain


def _has_repeats(index: NDArray[np.int64], size: int) -> bool:
    if size > max(SMALL, len(index) / CROWDED):
        return not np.diff(np.sort(index)).all()
    seen = np.zeros(size, bool)
    seen[index] = True
    return bool(np.count_nonzero(seen) < len(index))


def _for_use_with(stored: Tensor, values: NDArray[Any], dtype: type | None = None) -> Any:
    if not values.ndim:
        return values.item()
    return handy(torch.from_numpy(np.asarray(values, dtype)).to(stored.device))
