"""A weight's memory as a flat run of words, whatever its layout."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.faults.words import as_words, handy


class Memory:
    """`words[places[k]]` is the element of `stored` whose row-major number is `index[k]`."""

    def __init__(self, stored: Tensor, index: NDArray[np.int64]) -> None:
        self.stored = stored
        if stored.is_contiguous():
            self.words = handy(as_words(stored)).reshape(-1)
        else:
            index = np.dot(stored.stride(), np.unravel_index(index, stored.shape))
            length = 1 + int(np.dot(stored.stride(), np.subtract(stored.shape, 1)))
            self.words = handy(as_words(stored).as_strided([length], [1]))
        is_array = isinstance(self.words, np.ndarray)
        self.places = index if is_array else torch.tensor(index, device=stored.device)
        # A live view of a few words. On other devices, looking would stall the work under way.
        self.probe = self.words[len(self.words) // 2 :][:16] if is_array else None

    def numbers(self, words: object) -> Tensor:
        """Words, seen as the numbers that they store."""
        return torch.as_tensor(words).view(self.stored.dtype)

    def blank(self, count: int) -> Any:
        """Room for some words."""
        words = self.words
        return np.empty(count, words.dtype) if isinstance(words, np.ndarray) else words.new_empty(count)
