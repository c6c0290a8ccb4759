"""Every single fault that a model can suffer, in strata of one tensor and one bit."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from outlast.errors import require_count
from outlast.faults.components import Group
from outlast.faults.patterns import Pattern
from outlast.faults.records import SITES, blank_failures
from outlast.faults.schedule import Schedule
from outlast.faults.wear import Wear
from outlast.stats.strata import Integers, Survey


class Population:
    """The faults of one kind in some `groups`. A stratum has an `owner` (its group), a `bit` and a size."""

    def __init__(self, wear: Wear, groups: Sequence[Group]) -> None:
        self.fault, self.groups, self._wear = wear.fault, list(groups), wear
        strata = []
        for place, group in enumerate(groups):
            bits, size = wear.positions(group), wear.places(group)
            strata += [(place, bit, size, group.width) for bit in ([-1] if bits is None else bits)]
        require_count("The number of faults that could strike", len(strata))
        self.owner, self.bit, self.sizes, self._widths = np.array(strata).T
        self.count, self.extent = int(self.sizes.sum()), wear.extent(groups)

    @cached_property
    def is_random(self) -> bool:
        """Whether a fault draws values of its own, so that there is no one list of all faults."""
        if isinstance(self.fault, Pattern) and self.fault.is_random:
            return True
        failures = blank_failures(4096)
        self.fault.draw(failures, np.random.default_rng(0))
        return any(len(np.unique(failures[column])) > 1 for column in ("fault", "value"))

    def survey(self) -> Survey:
        """An empty survey of the strata. It starts out suspicious of the top bit of an exponent."""
        families = np.unique(self._widths * 128 + self.bit, return_inverse=True)[1]
        guess = np.where(self.bit == self._widths - 2, 0.25, 1e-4)
        in_cache = np.array([group.site == "cache" for group in self.groups], int)[self.owner]
        return Survey(self.sizes, families, guess, in_cache if 0 < in_cache.mean() < 1 else None)

    def draw(self, strata: Integers, rng: np.random.Generator) -> Schedule:
        """A random fault from each of these strata."""
        return self._schedule(strata, rng.integers(self.sizes[strata]), rng)

    def listed(self, part: slice) -> tuple[Integers, Schedule]:
        """A part of the list of all faults, and their strata."""
        numbers, starts = np.arange(part.start, part.stop), self.sizes.cumsum() - self.sizes
        strata = np.searchsorted(starts, numbers, side="right") - 1
        return strata, self._schedule(strata, numbers - starts[strata], np.random.default_rng(0))

    def _schedule(self, strata: Integers, index: Integers, rng: np.random.Generator) -> Schedule:
        failures = blank_failures(len(strata))
        failures["tensor"] = self.owner[strata]
        failures["index"] = index
        failures["bit"] = self.bit[strata]
        failures["site"] = np.array([SITES.index(group.site) for group in self.groups])[failures["tensor"]]
        self.fault.draw(failures, rng)
        return self._wear.spread(Schedule(failures, [group.name for group in self.groups]), self.groups, rng)
