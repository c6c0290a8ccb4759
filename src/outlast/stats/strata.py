"""Sampling in rounds that learn where events are, without bending the estimate towards them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast.errors import require_between, require_count, require_positive
from outlast.stats.estimate import Estimate
from outlast.stats.rates import Floats, Sums

type Integers = NDArray[np.int64]

# How each round is split. The part that follows size alone caps the weight of a draw, and with it what a
# stratum without events may hide. The even part gives small strata intervals of their own.
_BY_SIZE, _EVENLY, _BY_RISK = 0.6, 0.05, 0.35
_SET_APART = 0.2
# A stratum's own rate outweighs its family's after this many draws, and a family's outweighs the guess.
_TRUST = 8
_FIRST_ROUND, _LARGEST_ROUND = 1024, 2**20
# A relative margin is never met by a rate of zero, so sampling stops once the rate is surely under this.
NEGLIGIBLE = 1e-4


class Survey:
    """Draws from strata of the given `sizes`, each with outcomes between 0 and 1.

    A draw weighs its stratum's share of the population over its share of that round, which was settled before
    the round was drawn. Strata of one family are expected to be alike, at first near `guess`. Neither
    expectation affects anything but how quickly the intervals narrow. Strata that are marked `apart` get
    enough draws for a rate of their own, however small they are.
    """

    def __init__(
        self, sizes: Integers, families: Integers, guess: Floats, apart: Integers | None = None
    ) -> None:
        self._shares, self._families, self._guess = sizes / sizes.sum(), families, guess
        self._apart = None if apart is None else sizes * apart / (sizes @ apart)
        self.draws = np.zeros_like(sizes)
        self._weights = self._heaviest = np.ones(len(sizes))
        self._w, self._ww = np.zeros((2, len(sizes)))
        self._sums: dict[str, Floats] = defaultdict(lambda: np.zeros((4, len(sizes))))
        self.is_census = True

    def allocate(self, count: int, outcome: str, rng: np.random.Generator) -> Integers:
        """The strata of a round of `count` draws, aimed at narrowing the interval of `outcome`."""
        risk = self._shares * np.sqrt(self.expected(outcome))
        chances = _BY_SIZE * self._shares + _EVENLY / len(risk) + _BY_RISK * risk / risk.sum()
        if self._apart is not None:
            chances = (1 - _SET_APART) * chances + _SET_APART * self._apart
        self._weights = self._shares / chances
        self._heaviest = self._weights if self.is_census else np.maximum(self._heaviest, self._weights)
        self.is_census = False
        # One random offset into evenly spaced points gives each stratum its expected count, to within one.
        order = np.argsort(self._families, kind="stable")
        points = (np.arange(count) + rng.random()) / count
        return order[np.searchsorted(chances[order].cumsum()[:-1], points, side="right")]

    def record(self, strata: Integers, outcomes: Mapping[str, NDArray[Any]]) -> None:
        """Count the outcomes of the round last allocated. Without `allocate`, the draws are a census."""
        size, w = len(self._shares), self._weights
        counts = np.bincount(strata, minlength=size)
        self.draws += counts
        self._w += w * counts
        self._ww += w * w * counts
        for name, values in outcomes.items():
            z, zz = (np.bincount(strata, power, size) for power in (values, values * values))
            self._sums[name] += np.array([z, w * z, w * w * z, w * w * zz])

    def rates(self, outcome: str, groups: Integers) -> Floats:
        """[3, groups]: the outcome's mean and its interval in each group, given the group of each stratum."""
        heaviest = np.zeros(groups.max() + 1)
        np.maximum.at(heaviest, groups, self._heaviest)
        _, wz, wwz, wwzz = self._sums[outcome]
        sums = [np.bincount(groups, part) for part in (self._w, wz, self._ww, wwz, wwzz)]
        rates = Sums(*np.array([*sums, heaviest])).rates()
        return rates[[0, 0, 0]] if self.is_census else rates

    def rate(self, outcome: str) -> Estimate:
        """The outcome's mean over the whole population."""
        return Estimate(*self.rates(outcome, np.zeros_like(self.draws))[:, 0].tolist())

    def expected(self, outcome: str) -> Floats:
        """A guess at each stratum's mean, from its own draws and its family's."""
        events = self._sums[outcome][0]
        in_family = np.bincount(self._families, events)[self._families] + _TRUST * self._guess
        in_family /= np.bincount(self._families, self.draws)[self._families] + _TRUST
        return np.asarray((events + _TRUST * in_family) / (self.draws + _TRUST))


@dataclass(frozen=True)
class Goal:
    """When to stop: at a `margin` or `relative_margin` on both sides of a rate, or after `budget` draws."""

    margin: float | None = None
    relative_margin: float | None = None
    budget: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("margin", self.margin), ("relative_margin", self.relative_margin)):
            if value is not None:
                require_positive(name, value)
                require_between(name, value, 0, 1)
        if self.budget is not None:
            require_count("budget", self.budget)

    def is_met(self, rate: Estimate) -> bool:
        """Whether the interval is as narrow as was asked."""
        return max(rate.high - rate.value, rate.value - rate.low) <= self._allowed(rate) > 0

    def next_round(self, drawn: int, rate: Estimate) -> int:
        """How many more draws to take before looking again: 0 to stop."""
        is_open_ended = self.margin is None and self.budget is None
        if drawn and (self.is_met(rate) or (is_open_ended and rate.high < NEGLIGIBLE)):
            return 0
        wanted = 3 * drawn or _FIRST_ROUND
        if drawn and (allowed := self._allowed(rate)):
            # An interval narrows like 1/√n if events are many, and like 1/n if they are few.
            excess = max(rate.high - rate.value, rate.value - rate.low) / allowed
            wanted = int(drawn * np.clip(excess**1.5 - 1, 0.1, 3))
        left = _LARGEST_ROUND if self.budget is None else self.budget - drawn
        return min(wanted, left, _LARGEST_ROUND)

    def _allowed(self, rate: Estimate) -> float:
        return max(self.margin or 0, (self.relative_margin or 0) * rate.value)
