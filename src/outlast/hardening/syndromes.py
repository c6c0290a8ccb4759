"""Finding the blocks of a coded CPU tensor that have errors, in one compiled pass that copies nothing."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from outlast.faults.words import as_words
from outlast.hardening.cyclic import Code


def find_errors(code: Code, values: Tensor, checks: Tensor) -> NDArray[np.int64]:
    """The places, in a CPU tensor, of the blocks whose syndrome is not 0."""
    words = (as_words(values) if code.lanes == 1 else code.blocks(values)).numpy().ravel()
    stored = words if code.inline else checks.numpy().ravel()
    check = _compiled(code.dtype.itemsize * code.lanes, code.layout.protected[0] // 8)
    return np.flatnonzero(check(words.view(np.uint8), stored, code.check_mask, _sums(code)))


@cache
def _sums(code: Code) -> NDArray[np.uint16]:
    """`[bytes of a block, 256]`: what each value of each byte adds to the remainder."""
    return np.array([code.sums(8 * byte, 8) for byte in range(code.dtype.itemsize * code.lanes)], np.uint16)


@cache
def _compiled(size: int, first: int) -> Callable[..., NDArray[np.bool_]]:
    """For blocks of `size` bytes, protected from the `first` on. As constants, they unroll the inner loop."""
    import numba

    def unsound(data: NDArray[Any], checks: NDArray[Any], mask: int, sums: NDArray[Any]) -> NDArray[np.bool_]:
        is_unsound = np.empty(len(checks), np.bool_)
        for block in range(len(checks)):
            syndrome = checks[block] & mask
            for byte in range(first, size):
                syndrome ^= sums[byte, data[block * size + byte]]
            is_unsound[block] = syndrome != 0
        return is_unsound

    return numba.njit(cache=True, nogil=True)(unsound)
