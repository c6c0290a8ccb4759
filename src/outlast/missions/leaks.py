"""Counting and drawing the patterns of upsets that a model's codes let through. No network runs here.

Between two repairs, upsets seldom pile up in one word. They are therefore counted at a raised density, at
which many do: patterns of k upsets thin out as the k-th power of the density.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import nn

from outlast.batches import Indices
from outlast.faults.components import Group
from outlast.faults.patterns import Burst
from outlast.faults.records import Failures, blank_failures
from outlast.faults.schedule import Schedule
from outlast.faults.sites import CHECK_BITS, sites_of
from outlast.faults.wear import Wear
from outlast.hardening.cyclic import Code
from outlast.hardening.memory import stores_of
from outlast.stats.rates import Floats

_UPSETS_IN_A_BLOCK = 0.05  # At the raised density.
_CENSUS, _LEAST_CENSUS = 400_000, 4000  # Upsets in the whole model, and in its smallest tensor.
_MOST_UPSETS_AT_ONCE = 2**21
_UNCODED = 0  # The order of a single upset that strikes bits which no code covers.


def upsets_in(groups: Sequence[Group], burst: Burst, count: int, rng: np.random.Generator) -> Failures:
    """So many upsets, each anywhere among the groups' bits. `injection` numbers them."""
    sizes, widths = np.array([(group.size, group.width) for group in groups]).T
    events = blank_failures(count)
    events["tensor"] = tensor = rng.choice(len(groups), count, p=sizes * widths / (sizes @ widths))
    events["index"], events["bit"] = rng.integers(sizes[tensor]), rng.integers(widths[tensor])
    return burst.spread(Schedule(events, [group.name for group in groups]), groups, rng).failures


@dataclass(frozen=True)
class _Region:
    """A tensor under one code, and then its check bits if they lie apart; or all that has no code.

    `places` are those of its `groups` among the model's.
    """

    groups: tuple[Group, ...]
    places: tuple[int, ...]
    code: Code | None

    @property
    def bits(self) -> int:
        return sum(group.size * group.width for group in self.groups)

    @property
    def block_bits(self) -> int:
        return len(self.code.columns) + self.code.check_bits if self.code else 0

    def patterns(
        self, burst: Burst, density: float, upsets: float, rng: np.random.Generator
    ) -> tuple[Failures, Indices, int]:
        """The patterns that get through in whole intervals of about so many `upsets` in all.

        Returns their cells, numbered by `injection`; each one's order; and the number of intervals.
        """
        intervals = math.ceil(upsets / (density * self.bits))
        count = rng.poisson(intervals * density * self.bits)
        cells = upsets_in(self.groups, burst, count, rng)
        upset = cells["injection"].copy()
        block, is_covered, is_bare = self._blocks(cells)
        key = (block * intervals + rng.integers(intervals, size=count)[upset])[is_covered]
        _, first, owner, errors = np.unique(key, return_index=True, return_inverse=True, return_counts=True)
        fails = (errors > (self.code.layout.corrects if self.code else 0))[owner]
        # Upsets that meet in a failed block are one pattern.
        links = upset[is_covered][fails], upset[is_covered][first[owner[fails]]]
        _, pattern = connected_components(coo_array((np.ones(fails.sum()), links), (count, count)), False)
        orders = np.full(count, -1)
        orders[pattern[upset[is_bare]]] = _UNCODED
        orders[pattern[links[0]]] = np.bincount(pattern)[pattern[links[0]]]
        leaks = orders >= 0
        cells["injection"] = (leaks.cumsum() - 1)[pattern[upset]]
        cells["tensor"] = np.array(self.places)[cells["tensor"]]
        return cells[leaks[pattern[upset]]], orders[leaks], intervals

    def _blocks(self, cells: Failures) -> tuple[Indices, NDArray[np.bool_], NDArray[np.bool_]]:
        """Each cell's block; whether the code covers it; and whether it is part of a number and is not."""
        index, bit = cells["index"], cells["bit"]
        if (code := self.code) is None:
            return index, np.zeros(len(cells), bool), np.ones(len(cells), bool)
        if code.inline:
            is_covered = (bit < code.check_bits) | np.isin(bit, list(code.columns))
            return index, is_covered, ~is_covered
        is_check = cells["tensor"] == 1
        block = np.where(is_check, index, index // (code.lanes * code.number.per_word))
        return block, ~is_check | (bit < code.check_bits), np.zeros(len(cells), bool)


class Leaks:
    """The kinds of pattern that get through, for intervals of up to `densest` upsets per bit.

    A kind is a region of memory and an order: the number of upsets that make the pattern.
    """

    def __init__(self, model: nn.Module, burst: Burst, densest: float, rng: np.random.Generator) -> None:
        self.groups, self.burst = Wear(burst).groups(model), burst
        self._regions = _regions(model, self.groups)
        self.bits = sum(region.bits for region in self._regions)
        self._densities = [max(densest, _UPSETS_IN_A_BLOCK / (r.block_bits or 1)) for r in self._regions]
        kinds: list[tuple[float, ...]] = []
        for place, (region, density) in enumerate(zip(self._regions, self._densities, strict=True)):
            if region.code is None:
                kinds.append((place, _UNCODED, np.inf, region.bits, 1, 0))
                continue
            upsets = _LEAST_CENSUS + _CENSUS * region.bits / self.bits
            _, orders, intervals = region.patterns(burst, density, upsets, rng)
            kinds += [
                (place, order, found, found / intervals, density, region.block_bits * (order != _UNCODED))
                for order, found in zip(*np.unique(orders, return_counts=True), strict=True)
            ]
        table = np.array(kinds, float).reshape(-1, 6).T
        self._region, self._order, self._found, self._each, self._density, self._block_bits = table

    @property
    def stops_single_upsets(self) -> bool:
        """Whether only upsets that pile up get through."""
        return bool((self._order > 1).all())

    def expected(self, density: Floats) -> Floats:
        """`[densities, kinds]`: the patterns that so many upsets per bit leave."""
        thinning = (density[:, None] / self._density) ** np.maximum(self._order, 1)
        # A pattern has its order only if no further upset strikes its block.
        spared = np.exp(self._block_bits * (self._density - density[:, None]))
        return np.asarray(self._each * thinning * spared)

    def doubt(self, density: float) -> float:
        """The standard error of the count of all patterns, as a share of it."""
        (expected,) = self.expected(np.array([density]))
        return float(np.sqrt((expected**2 / self._found).sum()) / (expected.sum() or 1))

    def draw(self, counts: Indices, rng: np.random.Generator) -> Failures:
        """Fresh patterns, so many of each kind as `[owners, kinds]` says. `injection` names the owner."""
        parts = [blank_failures(0)]
        for kind in np.flatnonzero(counts.any(0)).tolist():
            owners = np.arange(len(counts)).repeat(counts[:, kind])
            cells = self._of_kind(kind, len(owners), rng)
            cells["injection"] = owners[cells["injection"]]
            parts.append(cells)
        return np.concatenate(parts)

    def _of_kind(self, kind: int, wanted: int, rng: np.random.Generator) -> Failures:
        region, density = self._regions[place := int(self._region[kind])], self._densities[place]
        if region.code is None:
            cells = upsets_in(region.groups, self.burst, wanted, rng)
            cells["tensor"] = np.array(region.places)[cells["tensor"]]
            return cells
        parts, found = [], 0
        while found < wanted:
            upsets = min(
                (wanted - found + 3) * density * region.bits / self._each[kind], _MOST_UPSETS_AT_ONCE
            )
            cells, orders, _ = region.patterns(self.burst, density, upsets, rng)
            chosen = rng.permutation(np.flatnonzero(orders == self._order[kind]))[: wanted - found]
            numbers = np.full(len(orders), -1)
            numbers[chosen] = found + np.arange(len(chosen))
            cells["injection"] = numbers[cells["injection"]]
            parts.append(cells[cells["injection"] >= 0])
            found += len(chosen)
        return np.concatenate(parts)


def _regions(model: nn.Module, groups: Sequence[Group]) -> list[_Region]:
    sites, places = sites_of(model), {group.name: place for place, group in enumerate(groups)}
    codes = {id(store.words): store.code for store in stores_of(model)}
    chosen: list[tuple[list[int], Code | None]] = []
    for name, place in places.items():
        if code := codes.get(id(sites[name].tensor)):
            chosen.append(([place] if code.inline else [place, places[sites[name + CHECK_BITS].name]], code))
    coded = {place for own, _ in chosen for place in own}
    chosen.append(([place for place in places.values() if place not in coded], None))
    return [_Region(tuple(groups[k] for k in own), tuple(own), code) for own, code in chosen if own]
