"""A weight's memory as a flat run of words, whatever its layout."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.faults.columns import Rows
from outlast.faults.words import as_words, handy


class Memory:
    """`words[places[k]]` is the element of `stored` whose row-major number is `index[k]`.

    Without an `index`, the elements are all of them in order.
    """

    def __init__(self, stored: Tensor, index: NDArray[np.int64] | None) -> None:
        self.stored = stored
        if stored.is_contiguous():
            self.words = handy(as_words(stored)).reshape(-1)
        else:
            index = np.arange(stored.numel()) if index is None else index
            index = np.dot(stored.stride(), np.unravel_index(index, stored.shape))
            length = 1 + int(np.dot(stored.stride(), np.subtract(stored.shape, 1)))
            self.words = handy(as_words(stored).as_strided([length], [1]))
        self.is_array = isinstance(self.words, np.ndarray)
        self.places: Any = _InOrder()
        if index is not None:
            self.places = index if self.is_array else torch.tensor(index, device=stored.device)
        # A live view of a few words. On other devices, looking would stall the work under way.
        self.probe = self.words[len(self.words) // 2 :][:16] if self.is_array else None

    def read(self, rows: Rows) -> Any:
        """A copy of the words at some of the places."""
        words = self.words[places := self.places[rows]]
        if not isinstance(places, slice):
            return words
        return words.copy() if self.is_array else words.clone()

    def numbers(self, words: object) -> Tensor:
        """Words, seen as the numbers that they store."""
        return torch.as_tensor(words).view(self.stored.dtype)

    def blank(self, count: int) -> Any:
        """Room for some words."""
        return np.empty(count, self.words.dtype) if self.is_array else self.words.new_empty(count)


class _InOrder:
    """The places 0, 1, 2 and so on, so that a run of them is a slice, and needs no gathering."""

    def __getitem__(self, rows: Rows) -> Rows:
        return rows
