"""The values that a number with stuck bits can still hold. They come in runs of consecutive ones."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from outlast.faults.formats import NumberFormat


class StuckBits(NamedTuple):
    """For each of some numbers, the bits that are stuck, and those of them that read 1."""

    hold: Tensor
    held: Tensor


class Runs:
    """Finds, for each of some numbers, the ends of the run that is nearest to a wanted value."""

    def __init__(self, number: NumberFormat, stuck: StuckBits) -> None:
        self._number, self._stuck, self._table = number, stuck, None
        if number.bits <= 8 and not number.dtype.is_floating_point:
            self._table = _table(number)
            self._starts = (self._table.ternary[stuck.hold] + self._table.ternary[stuck.held]) << number.bits

    def nearest(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Their low and high ends. With no stuck bit, they are infinite."""
        if (table := self._table) is None:
            return searched(self._number, wanted, self._stuck)
        places = self._starts + (wanted - table.least).round_().clamp_(0, self._number.field).long()
        return table.low.take(places), table.high.take(places)


def searched(number: NumberFormat, wanted: Tensor, stuck: StuckBits) -> tuple[Tensor, Tensor]:
    """`Runs.nearest`, for any format."""
    struck = stuck.hold != 0
    aim, hold, held = wanted[struck], stuck.hold[struck], stuck.held[struck]
    patterns, free = number.encode(aim), ~hold & number.field
    below = (patterns ^ held) & hold
    for doubling in range((number.bits - 1).bit_length()):
        below |= below >> 2**doubling
    # The allowed patterns that agree above the highest wrong bit lie together: try their ends and neighbours.
    first = patterns & free & ~below
    last = first | free & below
    candidates = torch.stack([first, last, first - 1, (last | ~free) + 1], 1) & free[:, None] | held[:, None]
    distances = (number.decode(candidates) - aim[:, None]).abs().nan_to_num(torch.inf)
    patterns = candidates.gather(1, distances.argmin(1, keepdim=True))[:, 0]

    run = (hold & -hold) - 1  # The bits under the lowest stuck one.
    one, other = number.decode(patterns & ~run), number.decode(patterns | run)
    endless = torch.full_like(one, torch.inf).copysign(one)  # A float's last patterns are NaN.
    other = torch.where(other.isnan(), endless, other)
    low, high = torch.full_like(wanted, -torch.inf), torch.full_like(wanted, torch.inf)
    low[struck], high[struck] = one.fmin(other).to(wanted), one.fmax(other).to(wanted)
    return low, high


class _Table(NamedTuple):
    """The run for each state of a narrow integer's bits, a digit in base 3 apiece, and for each code."""

    low: Tensor
    high: Tensor
    least: float
    ternary: Tensor  # A pattern's binary digits, read in base 3.


@cache
def _table(number: NumberFormat) -> _Table:
    bits, patterns = torch.arange(number.bits), torch.arange(2**number.bits)
    states = torch.arange(3**number.bits)[:, None] // 3**bits % 3
    stuck = (((states > k).long() << bits).sum(1, keepdim=True).expand(-1, len(patterns)) for k in (0, 1))
    codes = number.decode(patterns).float().sort().values
    low, high = searched(number, codes.repeat(len(states), 1), StuckBits(*stuck))
    return _Table(low, high, float(codes[0]), ((patterns[:, None] >> bits & 1) * 3**bits).sum(1))
