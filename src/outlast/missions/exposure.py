"""How often a design holds damage that could change an answer, and what that damage is.

Only such states are drawn and run. The chance of being in one is known, and multiplies what they show.
Where that chance is large, it tells little, and the states that matter are rare among the others. Some states
are then steered towards suspect patterns, and weigh less by as much as they were made more likely.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.stats import binom

from outlast.batches import Indices
from outlast.faults.patterns import Burst
from outlast.faults.records import Failures
from outlast.faults.schedule import Schedule
from outlast.missions.leaks import Leaks, upsets_in
from outlast.stats.rates import Floats

_MOMENTS = 4096


@dataclass(frozen=True)
class Exposure:
    """A design over so many `hours`, with a repair `every` so many, at a `rate` of upsets per bit and hour.

    Args:
        leaks: What each of the `members` lets through. An answer is safe unless `needed` of them hold some.
        suspicion: For each kind of pattern, how much to favour it. Any figures give right results.
        clears: Whether a repair removes all that they hold. If not, it makes that permanent.
        votes: Whether a repair takes each bit by majority, and so spreads an error that most members have.
    """

    leaks: Leaks
    suspicion: Floats
    members: int
    needed: int
    clears: bool
    votes: bool
    rate: float
    hours: float
    every: float

    def looks(self) -> list[Look]:
        """The first is for the mission's mean figures, and the others for its survival."""
        return [self._throughout(), *self._at_its_worst()]

    def _throughout(self) -> Look:
        """At any moment."""
        # One in each equal part of the mission, at random, since even steps could keep time with the repairs.
        times = (np.arange(_MOMENTS) + np.random.default_rng(0).random(_MOMENTS)) * self.hours / _MOMENTS
        return Look(self, *np.divmod(times / self.every, 1), repeats=1)

    def _at_its_worst(self) -> list[Look]:
        """Just before each repair, for damage that repairs remove; and at the end, for damage that stays."""
        intervals = math.ceil(self.hours / self.every - 1e-9)
        starts = np.arange(_MOMENTS) * intervals // _MOMENTS if intervals > _MOMENTS else np.arange(intervals)
        ages, past = np.minimum(self.hours / self.every - starts, 1), np.array([intervals - 1.0])
        last = self.hours / self.every - past
        if not self.clears:
            return [Look(self, past, last, repeats=1)]
        return [Look(self, 0 * ages, ages, intervals), *[Look(self, past, 0 * last, 1)] * self.votes]

    @property
    def doubt(self) -> float:
        """The standard error of a look's chance, as a share of it."""
        return self.needed * self.leaks.doubt(self.rate * self.every)

    def outvoted_bits(self) -> float:
        """How many bits a vote gets wrong."""
        flips = self.rate * self.every * sum(size * share for size, share in self.leaks.burst.sizes)
        return self.leaks.bits * float(binom.sf(self.members // 2, self.members, -math.expm1(-2 * flips) / 2))


@dataclass(frozen=True)
class Look:
    """Equally likely moments: after so many `past` intervals, and at these `ages` into the next, from 0 to 1.

    A mission has so many independent `repeats` of it.
    """

    exposure: Exposure
    past: Floats
    ages: Floats
    repeats: int

    @cached_property
    def chance(self) -> float:
        """That of a state in which an answer could change."""
        return float(self._chances.mean())

    @property
    def load(self) -> float:
        """In proportion to the harm at most: it goes on growing where `chance` has reached 1."""
        exposure = self.exposure
        ways = math.comb(exposure.members, exposure.needed)
        return float((ways * self._own**exposure.needed + self._shared).mean())

    @property
    def patterns(self) -> float:
        """About the most that a state holds."""
        return float(self._own.max()) * self.exposure.members + 1

    @cached_property
    def steered(self) -> float:
        """The share of states that are steered."""
        return self.chance / 2 if self._suspect.any() else 0.0

    def states(self, count: int, rng: np.random.Generator) -> tuple[list[Schedule], Floats]:
        """So many such states, each as the failures that it holds, and their weights."""
        exposure, members, leaks = self.exposure, self.exposure.members, self.exposure.leaks
        is_steered, moments = rng.random(count) < self.steered, _picks(self._chances, count, rng)
        moments[is_steered] = _picks(self._suspect, int(is_steered.sum()), rng)
        own = self._held(leaks.expected, moments)
        shared, totals = self._shared[moments], self._own[moments]
        has_shared = rng.random(count) * np.where(is_steered, 1, self._chances[moments]) < -np.expm1(-shared)

        odds = binom.pmf(np.arange(members + 1), members, -np.expm1(-totals)[:, None])
        odds[~has_shared, : exposure.needed] = 0
        damaged = (odds.cumsum(1) <= rng.random((count, 1)) * odds.sum(1, keepdims=True)).sum(1)
        parts, suspicions = [], []
        for member in range(members):
            plain = _at_least_one(totals, rng) * (member < damaged)
            counts = rng.multinomial(np.where(is_steered, rng.poisson(totals), plain), _shares(own))
            counts += rng.multinomial(
                is_steered * (member < exposure.needed), _shares(own * exposure.suspicion)
            )
            parts.append(leaks.draw(counts, rng))
            suspicions.append(counts @ exposure.suspicion)
        owners = np.arange(count).repeat(_at_least_one(shared, rng) * has_shared)
        outvoted = upsets_in(leaks.groups, Burst(1), len(owners), rng)
        outvoted["injection"] = owners[outvoted["injection"]]
        schedules = self._schedules([np.concatenate([own, outvoted]) for own in parts], count)
        return schedules, self._weights(np.array(suspicions))

    def _weights(self, suspicions: Floats) -> Floats:
        """From `[members, states]`. An added pattern makes a Poisson state more likely by its suspicion."""
        needed = self.exposure.needed
        products = np.zeros((needed + 1, suspicions.shape[1]))  # Summed over each choice of so many members.
        products[0] = 1
        for own in suspicions:
            products[1:] += own * products[:-1]
        favoured = products[needed] / math.comb(len(suspicions), needed) / (self._suspect.mean() or 1)
        return np.asarray(1 / (1 - self.steered + self.steered * self.chance * favoured))

    def _schedules(self, by_member: list[Failures], count: int) -> list[Schedule]:
        names = [group.name for group in self.exposure.leaks.groups]
        for member, cells in enumerate(by_member):
            cells["tensor"] += member * len(names)
        if len(by_member) > 1:
            names = [f"members.{member}.{name}" for member in range(len(by_member)) for name in names]
        cells = np.concatenate(by_member)
        cells = cells[cells["injection"].argsort(kind="stable")]
        ends = cells["injection"].searchsorted(range(1, count))
        return [Schedule(each, names) for each in np.split(cells, ends)]

    def _held(self, left_by: Callable[[Floats], Floats], moments: Indices | slice = slice(None)) -> Floats:
        """What a member is expected to hold at some moments, from what is `left_by` a density of upsets."""
        exposure, density = self.exposure, self.exposure.rate * self.exposure.every
        kept = np.multiply.outer(self.past[moments] * (not exposure.clears), left_by(np.array([density]))[0])
        return np.asarray(left_by(density * self.ages[moments]) + kept)

    @cached_property
    def _own(self) -> Floats:
        return self._held(self.exposure.leaks.total)

    @cached_property
    def _suspect(self) -> Floats:
        exposure = self.exposure
        return self._held(partial(exposure.leaks.total, weights=exposure.suspicion)) ** exposure.needed

    @property
    def _shared(self) -> Floats:
        return self.past * (self.exposure.outvoted_bits() if self.exposure.votes else 0)

    @cached_property
    def _chances(self) -> Floats:
        enough = binom.sf(self.exposure.needed - 1, self.exposure.members, -np.expm1(-self._own))
        return np.asarray(-np.expm1(-self._shared) + np.exp(-self._shared) * enough)


def _picks(odds: Floats, count: int, rng: np.random.Generator) -> Indices:
    return odds.cumsum().searchsorted(odds.sum() * rng.random(count), "right").clip(max=len(odds) - 1)


def _shares(odds: Floats) -> Floats:
    totals = odds.sum(1, keepdims=True)
    return np.asarray(odds / np.where(totals, totals, 1))


def _at_least_one(means: Floats, rng: np.random.Generator) -> Indices:
    """Poisson counts, given that they are not 0: a first arrival, and those in the time that is left."""
    first = -np.log1p(rng.random(len(means)) * np.expm1(-means))
    return 1 + rng.poisson(np.maximum(means - first, 0))
