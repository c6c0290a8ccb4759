"""Counting and drawing the patterns of upsets that a model's codes let through. No network runs here.

Between two repairs, upsets seldom pile up in one word. They are therefore counted at a raised density, at
which many do: patterns of k upsets thin out as the k-th power of the density.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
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
from outlast.faults.sites import CHECK_BITS, Site, sites_of
from outlast.faults.wear import Wear
from outlast.hardening.cyclic import Code
from outlast.hardening.memory import stores_of
from outlast.stats.rates import Floats

_UPSETS_IN_A_BLOCK = 0.05  # At the raised density, for each error that the code corrects.
_CENSUS, _LEAST_CENSUS = 400_000, 4000  # Upsets in the whole model, and in its smallest tensor.
_MOST_UPSETS_AT_ONCE = 2**21
_UNCODED = 0  # The order of a single upset that strikes bits which no code covers.


type Part = tuple[str, int]  # A kind of site, and the bits of its numbers.


def part_of(site: Site) -> Part:
    """What a site has in common with those whose bits are taken to do like harm."""
    assert site.format is not None
    return site.kind, site.format.bits


def upsets_in(
    groups: Sequence[Group], burst: Burst, count: int, rng: np.random.Generator, bits: Indices | None = None
) -> Failures:
    """So many upsets, each anywhere among the groups' bits, or at its own of the `bits`.

    `injection` numbers them.
    """
    sizes, widths = np.array([(group.size, group.width) for group in groups]).T
    events = blank_failures(count)
    events["tensor"] = tensor = rng.choice(len(groups), count, p=sizes * widths / (sizes @ widths))
    events["index"] = rng.integers(sizes[tensor])
    events["bit"] = rng.integers(widths[tensor]) if bits is None else bits
    return burst.spread(Schedule(events, [group.name for group in groups]), groups, rng).failures


@dataclass(frozen=True)
class _Region:
    """A tensor under one code, and then its check bits if they lie apart; or like tensors with no code.

    `places` are those of its `groups` among the model's.
    """

    groups: tuple[Group, ...]
    places: tuple[int, ...]
    code: Code | None
    part: Part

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
        block, position, is_covered, is_bare = self._blocks(cells)
        key = (block * intervals + rng.integers(intervals, size=count)[upset])[is_covered]
        _, first, owner, errors = np.unique(key, return_index=True, return_inverse=True, return_counts=True)
        fails = self._fails(errors, owner, position[is_covered])[owner]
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

    def _blocks(self, cells: Failures) -> tuple[Indices, Indices, NDArray[np.bool_], NDArray[np.bool_]]:
        """Each cell's block and place in it; whether the code covers it; and whether it lies bare."""
        index, bit, code = cells["index"], cells["bit"].astype(int), self.code
        assert code is not None
        if code.inline:
            is_covered = (bit < code.check_bits) | np.isin(bit, list(code.columns))
            return index, bit, is_covered, ~is_covered
        is_check = cells["tensor"] == 1
        block, lane = np.divmod(index, np.where(is_check, 1, code.lanes * code.number.per_word))
        position = np.where(is_check, bit, code.check_bits + lane * code.number.bits + bit)
        return block, position, ~is_check | (bit < code.check_bits), np.zeros(len(cells), bool)

    def _fails(self, errors: Indices, owner: Indices, position: Indices) -> NDArray[np.bool_]:
        """Whether each block's `errors` are past the code."""
        assert self.code is not None
        first, last = np.full(len(errors), self.block_bits), np.zeros(len(errors), int)
        np.minimum.at(first, owner, position)
        np.maximum.at(last, owner, position)
        is_run = last - first + 1 == errors
        return np.asarray((errors > self.code.layout.corrects) & ~(is_run & (errors <= self.code.layout.run)))


class Leaks:
    """The kinds of pattern that get through, for intervals of up to `densest` upsets per bit.

    A kind is a region of memory and an order: the number of upsets that make the pattern. Where there is no
    code, each bit of the numbers makes a kind.
    """

    def __init__(self, model: nn.Module, burst: Burst, densest: float, rng: np.random.Generator) -> None:
        self.groups, self.burst = Wear(burst).groups(model), burst
        self._regions = _regions(model, self.groups)
        self.bits = sum(region.bits for region in self._regions)
        self._densities = [
            max(densest, _UPSETS_IN_A_BLOCK * r.code.layout.corrects / r.block_bits if r.code else 0)
            for r in self._regions
        ]
        kinds: list[tuple[float, ...]] = []
        for place, (region, density) in enumerate(zip(self._regions, self._densities, strict=True)):
            if region.code is None:
                width = region.groups[0].width
                kinds += [(place, _UNCODED, np.inf, region.bits / width, 1, 0, bit) for bit in range(width)]
                continue
            upsets = _LEAST_CENSUS + _CENSUS * region.bits / self.bits
            _, orders, intervals = region.patterns(burst, density, upsets, rng)
            kinds += [
                (
                    place,
                    order,
                    found,
                    found / intervals,
                    density,
                    min(region.block_bits, region.bits) * (order != _UNCODED),
                    -1,
                )
                for order, found in zip(*np.unique(orders, return_counts=True), strict=True)
            ]
        table = np.array(kinds, float).reshape(-1, 7).T
        self._region, self._bit = table[[0, 6]].astype(int)
        self._order, self._found, self._each = table[1:4]
        # Kinds that thin out alike share that arithmetic.
        self._laws, self._law = np.unique(table[[1, 4, 5]], axis=1, return_inverse=True)

    def reaches(self, density: float) -> bool:
        """Whether the count was made at a density at least as high, and so has all orders that matter."""
        return all(
            density <= own for own, each in zip(self._densities, self._regions, strict=True) if each.code
        )

    @property
    def stops_single_upsets(self) -> bool:
        """Whether only upsets that pile up get through."""
        return bool((self._order > 1).all())

    def expected(self, density: Floats) -> Floats:
        """`[densities, kinds]`: the patterns that so many upsets per bit leave."""
        return np.asarray(self._thinning(density)[:, self._law] * self._each)

    def total(self, density: Floats, weights: Floats | float = 1) -> Floats:
        """`expected`, summed over the kinds with these weights."""
        return self._thinning(density) @ np.bincount(self._law, self._each * weights, self._laws.shape[1])

    def weighed(self, rates: Mapping[Part, Floats]) -> Floats:
        """For each kind, the mean of the `rates` of the bits that it can strike."""
        found = []
        for place, order, bit in zip(self._region, self._order, self._bit, strict=True):
            region = self._regions[place]
            own, code = rates.get(region.part, np.zeros(region.part[1])), region.code
            if code and order == _UNCODED:
                own = own[code.check_bits : code.layout.protected[0]]
            found.append(own.mean() if code else own[bit])
        return np.array(found)

    def by_tensor(self, values: Floats) -> dict[str, float]:
        """The sum of the kinds' `values` for each tensor that has a code."""
        sums = np.bincount(self._region, values, len(self._regions))
        return {
            each.groups[0].name: own
            for each, own in zip(self._regions, sums.tolist(), strict=True)
            if each.code
        }

    def doubt(self, density: float) -> float:
        """The standard error of the count of all patterns, as a share of it."""
        (expected,) = self.expected(np.array([density]))
        return float(np.sqrt((expected**2 / self._found).sum()) / (expected.sum() or 1))

    def draw(self, counts: Indices, rng: np.random.Generator) -> Failures:
        """Fresh patterns, so many of each kind as `[owners, kinds]` says. `injection` names the owner."""
        parts = [blank_failures(0)]
        owners, kinds = (each.repeat(counts[counts > 0]) for each in np.nonzero(counts))
        # The kinds of a region with no code are drawn together.
        lots = np.where(self._bit[kinds] < 0, kinds, -1 - self._region[kinds])
        for lot in np.unique(lots).tolist():
            own = kinds[lots == lot]
            cells = self._of_kind(lot, len(own), rng) if lot >= 0 else self._uncoded(own, rng)
            cells["injection"] = owners[lots == lot][cells["injection"]]
            parts.append(cells)
        return np.concatenate(parts)

    def _thinning(self, density: Floats) -> Floats:
        order, raised, block_bits = self._laws
        # A pattern has its order only if no further upset strikes its block.
        spared = np.exp(block_bits * (raised - density[:, None]))
        return np.asarray((density[:, None] / raised) ** np.maximum(order, 1) * spared)

    def _uncoded(self, kinds: Indices, rng: np.random.Generator) -> Failures:
        region = self._regions[self._region[kinds[0]]]
        cells = upsets_in(region.groups, self.burst, len(kinds), rng, self._bit[kinds])
        cells["tensor"] = np.array(region.places)[cells["tensor"]]
        return cells

    def _of_kind(self, kind: int, wanted: int, rng: np.random.Generator) -> Failures:
        region, density = self._regions[self._region[kind]], self._densities[self._region[kind]]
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
    alike = defaultdict(list)
    for name, place in places.items():
        if place not in coded:
            alike[part_of(sites[name])].append(place)
    chosen += [(own, None) for own in alike.values()]
    return [
        _Region(tuple(groups[k] for k in own), tuple(own), code, part_of(sites[groups[own[0]].name]))
        for own, code in chosen
    ]
