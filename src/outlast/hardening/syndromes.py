"""Finding the blocks of a coded CPU tensor that have errors, in one compiled pass that copies nothing."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from outlast.faults.words import as_words
from outlast.hardening.cyclic import Code

_BLOCK = 2048  # Words whose syndromes stay in the first-level cache.
_GROUP = 11  # Bits to a pass: few enough that the compiler unrolls them.


def find_errors(code: Code, values: Tensor, checks: Tensor) -> NDArray[np.int64]:
    """The places, in a CPU tensor, of the blocks whose syndrome is not 0."""
    bits, columns = _groups(code)
    words = (as_words(values) if code.lanes == 1 else code.blocks(values)).numpy().ravel().view(bits.dtype)
    stored = words if code.inline else checks.numpy().ravel()
    return _compiled()(words, stored, code.check_mask, bits, columns)


@cache
def _groups(code: Code) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each protected bit's mask and its column of the code, as wide as a block, padded to whole groups."""
    size, count = code.dtype.itemsize * code.lanes, len(code.columns)
    table = np.zeros((2, -(-count // _GROUP) * _GROUP), f"u{size}")
    table[:, :count] = [[1 << bit for bit in code.columns], list(code.columns.values())]
    bits, columns = table.view(f"i{size}").reshape(2, -1, _GROUP)
    return bits, columns


@cache
def _compiled() -> Callable[..., NDArray[np.int64]]:
    import numba

    return numba.njit(cache=True, nogil=True)(_check_syndromes)


def _check_syndromes(
    words: NDArray[Any], checks: NDArray[Any], mask: int, bits: NDArray[Any], columns: NDArray[Any]
) -> NDArray[np.int64]:
    word = words.dtype.type  # Numba widens every integer to 64 bits, which would halve the lanes.
    places, found = np.empty(0, np.int64), 0
    syndromes = np.empty(_BLOCK, words.dtype)
    for start in range(0, len(words), _BLOCK):
        block, stored, seen = words[start : start + _BLOCK], checks[start : start + _BLOCK], word(0)
        for place in range(len(block)):
            syndromes[place] = stored[place] & mask
        for group in range(len(bits)):
            seen = word(0)
            for place in range(len(block)):
                syndrome = syndromes[place]
                for bit in range(_GROUP):
                    added = word(syndrome ^ columns[group, bit])
                    syndrome = added if word(block[place] & bits[group, bit]) else syndrome
                syndromes[place], seen = syndrome, word(seen | syndrome)
        if seen:
            if found + _BLOCK > len(places):
                places = np.concatenate((places, np.empty(len(places) + _BLOCK, np.int64)))
            for place in range(len(block)):
                places[found] = start + place
                found += syndromes[place] != 0
    return places[:found]
