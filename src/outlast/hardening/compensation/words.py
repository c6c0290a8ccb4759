"""Weights in digital memory, some of whose bits are stuck."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from outlast.faults.formats import NumberFormat
from outlast.faults.records import Hits
from outlast.faults.sites import Site
from outlast.faults.weights import WeightFaults
from outlast.faults.words import as_words
from outlast.hardening.compensation.solver import Memory


def read_back(site: Site, hits: Hits, written: int) -> Tensor:
    """What a site's failed memory reads when every word is `written` so, as a memory test finds out."""
    scratch = torch.empty_like(site.tensor, memory_format=torch.contiguous_format)
    as_words(scratch).fill_(written)
    WeightFaults(replace(site, tensor=scratch, write_back=None), hits).advance(float("inf"))
    return scratch


class Stuck(NamedTuple):
    """For each number, the bits that are stuck, and those of them that read 1."""

    hold: Tensor
    held: Tensor

    @classmethod
    def found(cls, site: Site, hits: Hits, index: Tensor) -> Stuck:
        """Those of some of a site's numbers."""
        assert site.format is not None
        zeros, ones = (site.format.read(read_back(site, hits, word), index) for word in (0, -1))
        return cls(~(zeros ^ ones) & site.format.field, zeros)


class Words(Memory):
    """The numbers at `index` of a site, each of which stands for the weight `zero + unit * number`.

    Free bits keep a number within `limits`. Beyond `farthest`, no other weight could make up for it.
    """

    def __init__(
        self, site: Site, stuck: Stuck, index: Tensor, zero: Tensor, unit: Tensor, limits: tuple[float, float]
    ) -> None:
        assert site.format is not None
        self._site, self._number, self._index = site, site.format, index
        self._zero, self._unit, self._limits = zero, unit, limits
        self._hold, self._held = (each.flatten() for each in stuck)
        self._is_partly_stuck = bool(((self._hold != 0) & (self._hold != self._number.field)).any())
        self._last: tuple[Tensor, Tensor] | None = None
        self.step = None if site.tensor.is_floating_point() else unit.abs()

    def bounds(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        if self._last is None or self._is_partly_stuck:
            numbers = self._as_numbers(wanted).flatten()
            ends = [torch.full_like(numbers, limit) for limit in self._limits]
            struck = self._struck
            found = nearest_run(self._number, numbers[struck], self._hold[struck], self._held[struck])
            farthest = 1000 * max(map(abs, self._limits))
            low, high = (each.clamp(-farthest, farthest) for each in found)
            for end, limit in zip(ends, self._limits, strict=True):
                end[struck] = low.clamp(min=limit).minimum(high).to(end)
            one, other = (self._zero + self._unit * end.view(wanted.shape).to(wanted) for end in ends)
            self._last = one.minimum(other), one.maximum(other)
        return self._last

    def write(self, weights: Tensor) -> None:
        patterns = self._number.encode(self._as_numbers(weights).flatten())
        self._number.write(
            self._site.tensor.detach(), self._index.flatten(), patterns & ~self._hold | self._held
        )
        if self._site.write_back:
            self._site.write_back()

    @cached_property
    def _struck(self) -> Tensor:
        return self._hold.nonzero()[:, 0]

    def _as_numbers(self, weights: Tensor) -> Tensor:
        return ((weights - self._zero) / self._unit).nan_to_num(0, 0, 0).cpu()


def nearest_run(number: NumberFormat, wanted: Tensor, hold: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """The ends of the nearest run of consecutive numbers whose bits in `hold` are as in `held`."""
    patterns, free = number.encode(wanted), ~hold & number.field
    differing = (patterns ^ held) & hold
    wrong = differing.nonzero()[:, 0]
    patterns[wrong] = _nearest(
        number, wanted[wrong], patterns[wrong], differing[wrong], free[wrong], held[wrong]
    )
    run = (hold & -hold) - 1  # The bits under the lowest stuck one.
    one, other = number.decode(patterns & ~run), number.decode(patterns | run)
    endless = torch.full_like(one, torch.inf).copysign(one)  # A float's last patterns are NaN.
    other = torch.where(other.isnan(), endless, other)
    return one.fmin(other), one.fmax(other)


def _nearest(
    number: NumberFormat, wanted: Tensor, patterns: Tensor, differing: Tensor, free: Tensor, held: Tensor
) -> Tensor:
    """Allowed patterns that agree above the highest wrong bit lie together: try their ends and neighbours."""
    below = differing
    for doubling in range((number.bits - 1).bit_length()):
        below = below | below >> 2**doubling
    first = patterns & free & ~below
    last = first | free & below
    candidates = torch.stack([first, last, first - 1, (last | ~free) + 1], 1) & free[:, None] | held[:, None]
    distances = (
        (number.decode(candidates) - wanted[:, None])
        .abs()
        .nan_to_num(torch.inf, torch.finfo(torch.float64).max)
    )
    return candidates.gather(1, distances.argmin(1, keepdim=True))[:, 0]
