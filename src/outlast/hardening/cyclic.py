"""Cyclic error-correcting codes over the bits of a floating-point word.

A word's *syndrome* is the remainder of its protected bits, read as a polynomial, XOR its check bits.
It is 0 for a sound word, and otherwise depends on the error alone, so a table says what to flip back.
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
from outlast.faults.words import as_words
from outlast.modules import is_traced


@dataclass(frozen=True)
class CodeLayout:
    """Which bits of a word are `protected`, by what `generator` polynomial, against how many errors."""

    protected: range
    generator: int
    corrects: int

    def chance_misled(self, rate: float) -> float:
        """About the chance that a word has twice the errors that can be corrected, which may pass for few."""
        length, errors = len(self.protected) + self.generator.bit_length() - 1, 2 * self.corrects
        return math.comb(length, errors) * rate**errors


# "spare-bits" keeps its check bits in the lowest bits of the mantissa; "secded" keeps them in a byte apart.
LAYOUTS: dict[str, dict[torch.dtype, CodeLayout]] = {
    "spare-bits": {
        torch.float32: CodeLayout(range(21, 32), 0x149F, 3),  # Golay's even words: length 23, distance 8.
        torch.float16: CodeLayout(range(10, 16), 0x13, 1),  # Hamming's code, shortened to length 10.
        torch.bfloat16: CodeLayout(range(7, 16), 0x13, 1),  # The same, to length 13.
    },
    "secded": {  # A primitive polynomial times x + 1 gives distance 4.
        torch.float64: CodeLayout(range(64), 0x185, 1),
        torch.float32: CodeLayout(range(32), 0xC5, 1),
        torch.float16: CodeLayout(range(16), 0x6F, 1),
        torch.bfloat16: CodeLayout(range(16), 0x6F, 1),
    },
}

_TABLE_BITS = 11
_CPU = torch.device("cpu")


class _Tables(NamedTuple):
    """What a code looks up: the remainder of each run of `_TABLE_BITS` bits, and each syndrome's repair."""

    remainders: list[Tensor]
    flips: Tensor
    vetoes: Tensor


class Code:
    """One layout, ready to use. Get it from `code_for`."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        layout = LAYOUTS[name][dtype]
        self.name, self.dtype, self.inline = name, dtype, name == "spare-bits"
        self.lowest, self.check_bits = layout.protected[0], layout.generator.bit_length() - 1
        self.check_mask = (1 << self.check_bits) - 1
        # What each protected bit adds to the remainder.
        self.columns = tuple(
            _remainder(1 << (self.check_bits + place), layout.generator)
            for place in range(len(layout.protected))
        )
        # The most that making room for the check bits can move a weight, as a share of it.
        self.rounding = torch.finfo(dtype).eps * 2 ** (self.check_bits + 1) if self.inline else 0.0
        starts = range(0, len(self.columns), _TABLE_BITS)
        remainders = [_all_sums(self.columns[start : start + _TABLE_BITS]) for start in starts]
        self._tables = {_CPU: _Tables(remainders, *self._repairs(layout))}

    def __reduce__(self) -> tuple[object, ...]:
        return code_for, (self.name, self.dtype)

    def remainder(self, values: Tensor) -> Tensor:
        """The check bits that go with each number."""
        words = as_words(values)
        parts = (
            table[((words >> (self.lowest + run * _TABLE_BITS)) & (len(table) - 1)).int()]
            for run, table in enumerate(self._tables_on(values.device).remainders)
        )
        return reduce(torch.bitwise_xor, parts)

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
        """Each word's syndrome. For an inline code, `checks` are the words themselves."""
        return self.remainder(values) ^ (as_words(checks).int() & self.check_mask)

    def decode(self, values: Tensor, checks: Tensor) -> Tensor:
        """The numbers with their errors corrected, and 0 for each that is past correcting."""
        syndromes, tables = self.syndromes(values, checks), self._tables_on(values.device)
        words = as_words(values) ^ tables.flips[syndromes]
        vetoed = (words & tables.vetoes[syndromes]) != 0
        return words.masked_fill(vetoed, 0).view(self.dtype)

    def _tables_on(self, device: torch.device) -> _Tables:
        """Each device keeps a copy, since copying from the host would stall every pass."""
        if device in self._tables:
            return self._tables[device]
        remainders, flips, vetoes = self._tables[_CPU]
        tables = _Tables([each.to(device) for each in remainders], flips.to(device), vetoes.to(device))
        if not is_traced():  # A trace's tensors hold no values.
            self._tables[device] = tables
        return tables

    def _repairs(self, layout: CodeLayout) -> tuple[Tensor, Tensor]:
        """For each syndrome, the bits to flip back, and the bits that veto the result if any is set."""
        size = self.dtype.itemsize
        flips = np.zeros(self.check_mask + 1, f"u{size}")
        vetoes = ~flips
        errors = [(column, 1 << bit) for column, bit in zip(self.columns, layout.protected, strict=True)]
        errors += [(1 << bit, self.inline << bit) for bit in range(self.check_bits)]
        for count in range(layout.corrects + 1):
            # At the code's limit a worse error can pass for this one, and land on any exponent. Such a
            # repair stands only if the top exponent bit is clear, so that no wrong guess exceeds 2.
            veto = 1 << (8 * size - 2) if self.inline and count == layout.corrects else 0
            for pattern in combinations(errors, count):
                syndrome = reduce(xor, (column for column, _ in pattern), 0)
                flips[syndrome], vetoes[syndrome] = sum(flip for _, flip in pattern), veto
        return torch.from_numpy(flips.view(f"i{size}")), torch.from_numpy(vetoes.view(f"i{size}"))


@cache
def code_for(name: str, dtype: torch.dtype) -> Code:
    """The code of this name for numbers of this type."""
    if dtype not in LAYOUTS[name]:
        raise InputError(f"{name} has no code for {dtype}. It takes {listing(LAYOUTS[name])}.")
    return Code(name, dtype)


def _remainder(polynomial: int, generator: int) -> int:
    while (excess := polynomial.bit_length() - generator.bit_length()) >= 0:
        polynomial ^= generator << excess
    return polynomial


def _all_sums(columns: tuple[int, ...]) -> Tensor:
    """The XOR of each subset of the columns, indexed by the subset's bits."""
    sums = np.zeros(1, np.int32)
    for column in columns:
        sums = np.concatenate([sums, sums ^ column])
    return torch.from_numpy(sums)
