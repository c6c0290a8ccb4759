"""Number formats: what the bits of a stored word mean."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.faults.records import Hits
from outlast.faults.words import as_words, stored_as

type Patterns = NDArray[np.int64]


@dataclass(frozen=True)
class NumberFormat:
    """Numbers of so many `bits`, kept in tensors of `dtype`. By default they are that type's own.

    Narrower ones are integers. They lie `per_word` to a word, from its lowest bits up, and one that has a
    word to itself fills it with its sign. For another meaning, override `decode` and `encode`.

    Args:
        name: What `inventory` calls it.
        dtype: The type of the tensor that holds the numbers.
        bits: Those of one number.
        per_word: How many numbers share an element of the tensor.
        signed: Whether a narrow integer's top bit is its sign.
    """

    name: str
    dtype: torch.dtype
    bits: int
    per_word: int = 1
    signed: bool = False

    @staticmethod
    def of(dtype: torch.dtype) -> NumberFormat:
        """A type's own format."""
        return NumberFormat(str(dtype).removeprefix("torch."), dtype, 8 * dtype.itemsize)

    @staticmethod
    def integers(bits: int, dtype: torch.dtype, *, signed: bool, packed: bool = False) -> NumberFormat:
        """Integers that are narrower than their `dtype`."""
        name = f"{'' if signed else 'u'}int{bits}{' packed' * packed}"
        return NumberFormat(name, dtype, bits, 8 * dtype.itemsize // bits if packed else 1, signed)

    @property
    def is_native(self) -> bool:
        """Whether PyTorch can compute on the tensor as it is."""
        return self == NumberFormat.of(self.dtype) and self.dtype in _COMPUTABLE

    @property
    def lanes(self) -> int:
        """How many of a tensor's elements make a word of memory. Narrow numbers fill one of 64 bits."""
        return 1 if self.bits > 8 else 8 // self.dtype.itemsize

    def decode(self, patterns: Tensor) -> Tensor:
        """The values of these bit patterns."""
        if self.bits == 8 * self.dtype.itemsize:
            return patterns.to(as_words(torch.empty(0, dtype=self.dtype)).dtype).view(self.dtype).double()
        return (patterns - self.signed * (patterns >> (self.bits - 1) << self.bits)).double()

    def encode(self, values: Tensor) -> Tensor:
        """The bit patterns of the nearest numbers."""
        if self.bits == 8 * self.dtype.itemsize:
            return as_words(stored_as(values, self.dtype)).long() & self.field
        least = -self.signed * 2 ** (self.bits - 1)
        return values.round().clamp(least, least + self.field).long() & self.field

    def read(self, stored: Tensor, index: Tensor) -> Tensor:
        """The bit patterns of some of a tensor's numbers."""
        words = as_words(stored).take(index.to(stored.device) // self.per_word).cpu().long()
        return words >> (index % self.per_word * self.bits) & self.field

    def write(self, stored: Tensor, index: Tensor, patterns: Tensor) -> None:
        """Give some of a tensor's numbers, each named once, these bit patterns."""
        flips = self._placed((self.read(stored, index) ^ patterns).numpy(), index.numpy())
        by_word = torch.zeros(stored.numel(), dtype=torch.int64)
        by_word.index_add_(0, index // self.per_word, torch.from_numpy(flips))
        as_words(stored).bitwise_xor_(by_word.view(stored.shape).to(as_words(stored)))

    def on_words(self, hits: Hits, stored: Tensor) -> Hits:
        """Hits on numbers, as hits on the bits of the words that hold them.

        Such numbers do not learn, so what a hit makes of one follows from its healthy value.
        """
        index, gain = torch.tensor(hits["index"]), hits["gain"]
        masks = {name: hits[name] for name in ("flip", "hold", "held")}
        if hits.uses("gain") or hits.uses("offset"):
            old = self.read(stored, index)
            scaled = np.where(gain == 0, 0, gain * self.decode(old).numpy())
            new = self.encode(torch.tensor(scaled + hits["offset"])).numpy()
            moves = (gain != 0) & ((gain != 1) | (hits["offset"] != 0))
            masks["flip"] = masks["flip"] ^ np.where(moves, old.numpy() ^ new, 0)
            masks["hold"] = np.where(gain == 0, self.field, masks["hold"])
            masks["held"] = np.where(gain == 0, new, masks["held"])
        on_words = Hits(len(hits))
        on_words["time"], on_words["index"] = hits.packed("time"), hits["index"] // self.per_word
        for name, mask in masks.items():
            on_words[name] = self._placed(mask, hits["index"])
        return on_words

    @property
    def field(self) -> int:
        """The pattern with all of a number's bits set."""
        return int(np.int64(-1)) if self.bits == 64 else (1 << self.bits) - 1

    def _placed(self, masks: Patterns, index: Patterns) -> Patterns:
        if self.signed and self.per_word == 1:
            return masks | -(masks >> (self.bits - 1)) << self.bits
        return masks << (index % self.per_word * self.bits)


_COMPUTABLE = {
    torch.float64, torch.float32, torch.float16, torch.bfloat16,
    torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8,
}  # fmt: skip
