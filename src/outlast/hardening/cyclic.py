"""Cyclic error-correcting codes over the bits of stored numbers.

A *block* is one number, or several that share their check bits. Its *syndrome* is the remainder of its
protected bits, read as a polynomial, XOR its check bits. That is 0 for a sound block, and otherwise depends
on the error alone, so a table says what to flip back.
"""

import math
from dataclasses import dataclass
from functools import cache, reduce
from itertools import combinations
from operator import xor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.errors import InputError, listing
from outlast.faults.formats import NumberFormat
from outlast.faults.sites import BLOCK_BYTES
from outlast.faults.words import as_words
from outlast.modules import is_traced


@dataclass(frozen=True)
class CodeLayout:
    """Which bits of a block are `protected`, by what `generator` polynomial, against how many errors.

    It also corrects a `run` of up to so many adjacent errors.
    """

    protected: range
    generator: int
    corrects: int
    run: int = 0


# These keep their check bits in the lowest bits of the mantissa.
SPARE_BITS = {
    torch.float32: CodeLayout(range(21, 32), 0x149F, 3),  # Golay's even words: length 23, distance 8.
    torch.float16: CodeLayout(range(10, 16), 0x13, 1),  # Hamming's code, shortened to length 10.
    torch.bfloat16: CodeLayout(range(7, 16), 0x13, 1),  # The same, to length 13.
}
# These keep them in a byte apart. A primitive polynomial times x + 1 gives distance 4.
_SECDED = {bits: CodeLayout(range(bits), each, 1) for bits, each in {16: 0x6F, 32: 0xC5, 64: 0x185}.items()}
# Of the cyclic codes with length 255, 16 check bits and distance 5, this one tells the longest runs apart.
_DEC = CodeLayout(range(8 * BLOCK_BYTES[torch.int16]), 0x1C9CF, 2, run=6)

_TABLE_BITS = 11
_CPU = torch.device("cpu")


class _Tables(NamedTuple):
    """What a code looks up: the remainder of each run of bits, and what to make of each syndrome."""

    remainders: list[Tensor]
    flips: Tensor
    errors: Tensor  # How many bits the flips put right, or more than the code can. A run counts as its limit.


class Code:
    """One layout, ready to use on blocks of `lanes` words. Get it from `code_for`."""

    def __init__(self, name: str, number: NumberFormat) -> None:
        self.name, self.number, self.dtype, self.inline = name, number, number.dtype, name == "spare-bits"
        self._width = width = 8 * self.dtype.itemsize
        self.lanes = len(_DEC.protected) // width if name == "dec" else number.lanes
        self.layout = layout = (
            SPARE_BITS[self.dtype] if self.inline else _DEC if name == "dec" else _SECDED[width * self.lanes]
        )
        self.check_bits = layout.generator.bit_length() - 1
        self.check_mask = (1 << self.check_bits) - 1
        self.check_dtype = torch.int16 if name == "dec" else torch.int8
        # The rest of an unpacked word only repeats its sign.
        bits = [bit for bit in layout.protected if bit % width < number.bits * number.per_word]
        # What each protected bit adds to the remainder. A run must have no gaps in the polynomial.
        self.columns = {
            bit: _remainder(1 << (self.check_bits + place), layout.generator)
            for place, bit in enumerate(bits if layout.run else layout.protected)
            if bit in bits
        }
        # The most that making room for the check bits can move a weight, as a share of it.
        self.rounding = torch.finfo(self.dtype).eps * 2 ** (self.check_bits + 1) if self.inline else 0.0
        self._starts = range(layout.protected[0], width, _TABLE_BITS)
        sums = [
            np.concatenate([self.sums(lane * width + start, width - start) for lane in range(self.lanes)])
            for start in self._starts
        ]
        self._tables = {_CPU: _Tables(list(map(torch.from_numpy, sums)), *self._repairs())}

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
        words = (as_words(values) if self.lanes == 1 else self.blocks(values)).long()
        parts = []
        for start, table in zip(self._starts, self._tables_on(values.device).remainders, strict=True):
            size = table.numel() // self.lanes
            index = (words >> start) & (size - 1)
            if self.lanes > 1:
                index = index + torch.arange(0, table.numel(), size, device=values.device)
            parts.append(table.index_select(0, index.flatten()))
        sums = reduce(torch.bitwise_xor, parts).view(words.shape)
        if self.lanes == 1:
            return sums
        while sums.shape[1] % 2 == 0:  # Halving keeps an exported graph short.
            sums = torch.bitwise_xor(*sums.chunk(2, 1))
        return reduce(torch.bitwise_xor, sums.unbind(1))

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
        flips, errors = (table.index_select(0, syndromes) for table in (tables.flips, tables.errors))
        errors = errors if self.lanes == 1 else errors[:, None].expand(-1, self.lanes)
        flips, errors = (each.reshape(-1)[: values.numel()].view(values.shape) for each in (flips, errors))
        corrected, lost = (as_words(values) ^ flips).view(self.dtype), errors > self.layout.corrects
        if self.inline:
            # At the code's limit a worse error can pass for this one, and land on any exponent. Such a
            # repair stands only if it comes to less than 2.
            lost = lost | (errors == self.layout.corrects) & ~(corrected.abs() < 2)
        return corrected, lost

    def sums(self, start: int, bits: int) -> NDArray[np.int64]:
        """The remainder of every pattern in so many of a block's bits, or in as many as a table holds."""
        sums = np.zeros(1, np.int64)
        for bit in range(start, start + min(bits, _TABLE_BITS)):
            sums = np.concatenate([sums, sums ^ self.columns.get(bit, 0)])
        return sums

    def chance_misled(self, rate: float) -> float:
        """About the chance that a block has so many errors that they may pass for a few."""
        errors = self.layout.corrects + 1 if self.layout.run else 2 * self.layout.corrects + (not self.inline)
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

    def _repairs(self) -> tuple[Tensor, Tensor]:
        size, corrects = self.dtype.itemsize, self.layout.corrects
        singles = [(1 << bit, self.inline << bit) for bit in range(self.check_bits)]
        singles += [(column, self._flip(bit)) for bit, column in self.columns.items()]
        patterns = [each for count in range(corrects + 1) for each in combinations(singles, count)]
        for count in range(corrects + 1, self.layout.run + 1):
            patterns += [tuple(singles[first : first + count]) for first in range(len(singles) - count + 1)]
        syndromes = [reduce(xor, (column for column, _ in each), 0) for each in patterns]
        masks = (sum(flip for _, flip in each).to_bytes(size * self.lanes, "little") for each in patterns)
        flips = np.zeros((self.check_mask + 1, self.lanes), f"i{size}")
        flips[syndromes] = np.frombuffer(b"".join(masks), flips.dtype).reshape(-1, self.lanes)
        errors = np.full(len(flips), corrects + 1, np.int32)
        errors[syndromes] = np.minimum(list(map(len, patterns)), corrects)
        # With one lane a lookup keeps its shape, which lets a campaign follow single words through it.
        return torch.from_numpy(flips).squeeze(1), torch.from_numpy(errors)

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
    if name not in ("secded", "dec") and (name != "spare-bits" or number.dtype not in SPARE_BITS):
        raise InputError(f"{name} has no code for {number.dtype}. It takes {listing(SPARE_BITS)}.")
    return Code(name, number)


def _remainder(polynomial: int, generator: int) -> int:
    while (excess := polynomial.bit_length() - generator.bit_length()) >= 0:
        polynomial ^= generator << excess
    return polynomial
