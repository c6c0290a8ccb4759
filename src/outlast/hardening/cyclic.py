"""Cyclic error-correcting codes over the bits of stored numbers.

A *block* is one number, or 64 bits of narrow ones. Its *syndrome* is the remainder of its protected bits,
read as a polynomial, XOR its check bits. That is 0 for a sound block, and otherwise depends on the error
alone, so a table says what to flip back.
"""

import math
from dataclasses import dataclass
from functools import cache, reduce
from itertools import combinations
from operator import xor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outlast.errors import InputError, listing
from outlast.faults.formats import NumberFormat
from outlast.faults.words import as_words
from outlast.modules import is_traced


@dataclass(frozen=True)
class CodeLayout:
    """Which bits of a block are `protected`, by what `generator` polynomial, against how many errors."""

    protected: range
    generator: int
    corrects: int


# These keep their check bits in the lowest bits of the mantissa.
SPARE_BITS = {
    torch.float32: CodeLayout(range(21, 32), 0x149F, 3),  # Golay's even words: length 23, distance 8.
    torch.float16: CodeLayout(range(10, 16), 0x13, 1),  # Hamming's code, shortened to length 10.
    torch.bfloat16: CodeLayout(range(7, 16), 0x13, 1),  # The same, to length 13.
}
# These keep them in a byte apart. A primitive polynomial times x + 1 gives distance 4.
_SECDED = {bits: CodeLayout(range(bits), each, 1) for bits, each in {16: 0x6F, 32: 0xC5, 64: 0x185}.items()}

_TABLE_BITS = 11
_CPU = torch.device("cpu")


class _Tables(NamedTuple):
    """What a code looks up: the remainder of each run of bits, and what to make of each syndrome."""

    remainders: list[Tensor]
    flips: Tensor
    errors: Tensor  # How many bits the flips put right, or more than the code can.


class Code:
    """One layout, ready to use on blocks of `lanes` words. Get it from `code_for`."""

    def __init__(self, name: str, number: NumberFormat) -> None:
        self.name, self.number, self.dtype, self.inline = name, number, number.dtype, name == "spare-bits"
        self._width = width = 8 * self.dtype.itemsize
        self.lanes = number.lanes
        self.layout = layout = SPARE_BITS[self.dtype] if self.inline else _SECDED[width * self.lanes]
        self.check_bits = layout.generator.bit_length() - 1
        self.check_mask = (1 << self.check_bits) - 1
        # What each protected bit adds to the remainder. The rest of an unpacked word only repeats its sign.
        self.columns = {
            bit: _remainder(1 << (self.check_bits + place), layout.generator)
            for place, bit in enumerate(layout.protected)
            if bit % width < number.bits * number.per_word
        }
        # The most that making room for the check bits can move a weight, as a share of it.
        self.rounding = torch.finfo(self.dtype).eps * 2 ** (self.check_bits + 1) if self.inline else 0.0
        starts = range(layout.protected[0], width, _TABLE_BITS)
        self._runs = [(lane, start) for lane in range(self.lanes) for start in starts]
        self._tables = {_CPU: _Tables([self._sums(*run) for run in self._runs], *self._repairs())}

    def __reduce__(self) -> tuple[object, ...]:
        return code_for, (self.name, self.number)

    def blocks(self, values: Tensor) -> Tensor:
        """`[blocks, lanes]`: the words in row-major order, with zeros to fill the last block."""
        words = as_words(values).flatten()
        if missing := -len(words) % self.lanes:
            words = torch.cat([words, words.new_zeros(missing)])
        return words.view(-1, self.lanes)

    def members(self, blocks: Tensor, size: int) -> Tensor:
        """The row-major places, among `size` words, of those in these blocks, which are in order."""
        if self.lanes == 1:
            return blocks
        places = (blocks[:, None] * self.lanes + torch.arange(self.lanes, device=blocks.device)).flatten()
        return places[places < size]

    def remainder(self, values: Tensor) -> Tensor:
        """The check bits of each block: in the numbers' shape if each is one, and otherwise in a vector."""
        lanes = [as_words(values).long()] if self.lanes == 1 else self.blocks(values).long().unbind(1)
        tables = self._tables_on(values.device).remainders
        parts = (
            table.index_select(0, ((lanes[lane] >> start) & (table.numel() - 1)).flatten())
            for (lane, start), table in zip(self._runs, tables, strict=True)
        )
        return reduce(torch.bitwise_xor, parts).view(lanes[0].shape)

    def embed(self, values: Tensor) -> Tensor:
        """Nearby numbers whose lowest bits are their own check bits."""
        limits = torch.finfo(self.dtype)
        largest = limits.max * (1 - self.rounding)
        # Zero stays all zeros, and rounding carries neither into the sign nor up to infinity.
        values = torch.where(values.abs() < limits.tiny * self.rounding, 0, values.clamp(-largest, largest))
        words = as_words(values)
        words += (self.check_mask + 1) // 2 - self.remainder(values)
        words &= ~self.check_mask
        words |= self.remainder(values)
        return values

    def syndromes(self, values: Tensor, checks: Tensor) -> Tensor:
        """Each block's syndrome, in a vector. For an inline code, `checks` are the numbers themselves."""
        return (self.remainder(values) ^ (as_words(checks).long() & self.check_mask)).flatten()

    def correct(self, values: Tensor, checks: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers with their errors corrected, and which of them are past correcting."""
        syndromes, tables = self.syndromes(values, checks), self._tables_on(values.device)
        flips, errors = (
            table.index_select(0, syndromes).view(-1)[: values.numel()].view(values.shape)
            for table in (tables.flips, tables.errors)
        )
        corrected, lost = (as_words(values) ^ flips).view(self.dtype), errors > self.layout.corrects
        if self.inline:
            # At the code's limit a worse error can pass for this one, and land on any exponent. Such a
            # repair stands only if it comes to less than 2.
            lost = lost | (errors == self.layout.corrects) & ~(corrected.abs() < 2)
        return corrected, lost

    def chance_misled(self, rate: float) -> float:
        """About the chance that a block has so many errors that they may pass for a few."""
        errors = 2 * self.layout.corrects + (not self.inline)
        return math.comb(len(self.columns) + self.check_bits, errors) * rate**errors

    def _tables_on(self, device: torch.device) -> _Tables:
        """Each device keeps a copy, since copying from the host would stall every pass."""
        if device in self._tables:
            return self._tables[device]
        remainders, flips, errors = self._tables[_CPU]
        tables = _Tables([each.to(device) for each in remainders], flips.to(device), errors.to(device))
        if not is_traced():  # A trace's tensors hold no values.
            self._tables[device] = tables
        return tables

    def _sums(self, lane: int, start: int) -> Tensor:
        """The remainder of every pattern in a run of bits."""
        sums = np.zeros(1, np.int64)
        for bit in range(start, min(start + _TABLE_BITS, self._width)):
            sums = np.concatenate([sums, sums ^ self.columns.get(lane * self._width + bit, 0)])
        return torch.from_numpy(sums)

    def _repairs(self) -> tuple[Tensor, Tensor]:
        size, corrects = self.dtype.itemsize, self.layout.corrects
        flips = np.zeros((self.check_mask + 1, 1), f"u{size * self.lanes}")
        errors = np.full((len(flips), self.lanes), corrects + 1, np.int32)
        singles = [(column, self._flip(bit)) for bit, column in self.columns.items()]
        singles += [(1 << bit, self.inline << bit) for bit in range(self.check_bits)]
        for count in range(corrects + 1):
            for pattern in combinations(singles, count):
                syndrome = reduce(xor, (column for column, _ in pattern), 0)
                flips[syndrome], errors[syndrome] = sum(flip for _, flip in pattern), count
        # With one lane a lookup keeps its shape, which lets a campaign follow single words through it.
        return torch.from_numpy(flips.view(f"i{size}")).squeeze(1), torch.from_numpy(errors).squeeze(1)

    def _flip(self, bit: int) -> int:
        """The bits of a block that change with this one: an unpacked sign fills its word."""
        number, place = self.number, bit % self._width
        is_sign = number.signed and number.per_word == 1 and place == number.bits - 1
        return ((1 << (self._width - place)) - 1 if is_sign else 1) << bit


@cache
def code_for(name: str, number: NumberFormat | torch.dtype) -> Code:
    """The code of this name for numbers in this format."""
    if isinstance(number, torch.dtype):
        return code_for(name, NumberFormat.of(number))
    if name != "secded" and (name != "spare-bits" or number.dtype not in SPARE_BITS):
        raise InputError(f"{name} has no code for {number.dtype}. It takes {listing(SPARE_BITS)}.")
    return Code(name, number)


def _remainder(polynomial: int, generator: int) -> int:
    while (excess := polynomial.bit_length() - generator.bit_length()) >= 0:
        polynomial ^= generator << excess
    return polynomial
