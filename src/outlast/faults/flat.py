"""A weight's memory as a flat run of words, whatever its layout."""

import torch
from torch import Tensor

from outlast.faults.words import as_words


class FlatView:
    """Reads and writes the `words` of a tensor in place. Autograd does not see the writes."""

    def __init__(self, stored: Tensor) -> None:
        self.stored = stored
        length = 1 + sum(stride * (size - 1) for size, stride in self._axes())
        self.words = as_words(stored).as_strided([length], [1])

    def offsets(self, index: Tensor) -> Tensor:
        """Where the elements with these row-major numbers lie among the words."""
        if self.stored.is_contiguous():
            return index
        offsets = torch.zeros_like(index)
        for size, stride in reversed(self._axes()):
            offsets += index % size * stride
            index = index // size
        return offsets

    def read(self, offsets: Tensor) -> Tensor:
        """A copy of some numbers."""
        return self.words.index_select(0, offsets).view(self.stored.dtype)

    def write(self, offsets: Tensor, values: Tensor) -> None:
        """Replace some numbers."""
        self.words.scatter_(0, offsets, as_words(values))

    def _axes(self) -> list[tuple[int, int]]:
        return list(zip(self.stored.shape, self.stored.stride(), strict=True))
