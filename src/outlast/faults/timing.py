"""When components fail."""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from numpy.typing import NDArray

from outlast.errors import InputError, require_between, require_count, require_positive


class Timing(ABC):
    """A law for the times at which a model's components fail. A subclass gives `times` and `expected`."""

    @abstractmethod
    def times(self, components: int, horizon: float, rng: np.random.Generator) -> NDArray[np.float64]:
        """Failure times in [0, horizon] and in random order, at most one for each component.

        Args:
            components: How many can fail.
            horizon: The length of the service.
            rng: The only source of chance, so that a seed fixes the schedule.
        """

    @abstractmethod
    def expected(self, components: int, horizon: float) -> float:
        """About how many fail by the horizon.

        Args:
            components: How many can fail.
            horizon: The length of the service.
        """

    def upsets(self, components: int, horizon: float) -> float | None:
        """If the law is a constant rate, the mean number of events by the horizon, none of which uses up its
        component. Otherwise None, and no component is struck twice.
        """
        return None

    def resized(self, ratio: float) -> Timing:
        """The law that gives a model with `ratio` times the components the same rate per component."""
        return self


@dataclass(frozen=True)
class Exactly(Timing):
    """A fixed `count` or `fraction` fails, at uniform times: a Poisson process, given its count.

    Args:
        count: How many components fail.
        fraction: In place of a count, the share of components that fail, from 0 to 1.
    """

    count: int | None = None
    _: KW_ONLY
    fraction: float | None = None

    def __post_init__(self) -> None:
        if (self.count is None) == (self.fraction is None):
            raise InputError("Exactly takes either a count or a fraction.")
        if self.count is not None:
            require_count("count", self.count, low=0)
        if self.fraction is not None:
            require_between("fraction", self.fraction, 0, 1)

    def times(self, components: int, horizon: float, rng: np.random.Generator) -> NDArray[np.float64]:
        count = self.expected(components, horizon)
        if count > components:
            raise InputError(f"Cannot fail {count:,} components: the selection has only {components:,}.")
        if self.fraction and not count:
            raise InputError(
                f"A fraction of {self.fraction:g} of {components:,} components rounds to no failure. "
                "Raise it, or give Poisson a rate per component."
            )
        return horizon * rng.random(count) if horizon else _at_once(count)

    def __repr__(self) -> str:
        return f"Exactly({self.count if self.fraction is None else f'fraction={self.fraction}'})"

    def expected(self, components: int, horizon: float) -> int:
        return self.count if self.count is not None else round((self.fraction or 0) * components)

    def resized(self, ratio: float) -> Timing:
        return self if self.count is None else Exactly(round(self.count * ratio))


@dataclass(frozen=True)
class Poisson(Timing):
    """Failures arrive at `rate` per unit of time in the whole model.

    A bit flip can strike the same bit again. Any other fault goes on until no component is left.

    Args:
        rate: The mean number of failures for each input served, or each training step.
        per_component: Whether `rate` is that of each surviving component, and not of the model.
    """

    rate: float
    _: KW_ONLY
    per_component: bool = False

    def __post_init__(self) -> None:
        require_between("rate", self.rate, 0)

    def times(self, components: int, horizon: float, rng: np.random.Generator) -> NDArray[np.float64]:
        _require_horizon(horizon)
        if self.per_component:
            return _independent_lives(components, horizon, self.rate * horizon, 1, rng)
        expected = self.rate * horizon
        arrivals, elapsed, left = [np.empty(0)], 0.0, components
        while left and elapsed < expected:
            gaps = -np.log1p(-rng.random(math.ceil(min(left, expected - elapsed + 16))))
            arrivals.append(elapsed + gaps.cumsum())
            elapsed, left = arrivals[-1][-1], left - len(gaps)
        in_mean_gaps = np.concatenate(arrivals)
        return rng.permutation(in_mean_gaps[in_mean_gaps <= expected] / self.rate)

    def expected(self, components: int, horizon: float) -> float:
        total = self.rate * horizon
        return -math.expm1(-total) * components if self.per_component else min(total, components)

    def upsets(self, components: int, horizon: float) -> float:
        return self.rate * horizon * (components if self.per_component else 1)

    def resized(self, ratio: float) -> Timing:
        return self if self.per_component else replace(self, rate=self.rate * ratio)


@dataclass(frozen=True)
class FIT(Timing):
    """Each component fails `rate` times in 10⁹ hours, and the horizon stands for a mission of `hours`.

    Args:
        rate: Failures in 10⁹ hours for each component. Divide a figure per megabit by 2²⁰.
        hours: The length of the mission.
    """

    rate: float
    hours: float

    def __post_init__(self) -> None:
        require_between("The FIT rate", self.rate, 0)
        require_positive("hours", self.hours)

    def times(self, components: int, horizon: float, rng: np.random.Generator) -> NDArray[np.float64]:
        return _independent_lives(components, horizon, self.rate * 1e-9 * self.hours, 1, rng)

    def expected(self, components: int, horizon: float) -> float:
        return -math.expm1(-self.rate * 1e-9 * self.hours) * components

    def upsets(self, components: int, horizon: float) -> float:
        return self.rate * 1e-9 * self.hours * components


@dataclass(frozen=True)
class Weibull(Timing):
    """Each component lives a Weibull time: 63% have failed by `scale`, and a `shape` above 1 is wear-out.

    Args:
        scale: The characteristic life, in the horizon's unit.
        shape: Under 1, failures come early; at 1, at a constant rate; above 1, ever faster.
    """

    scale: float
    shape: float = 2.0

    def __post_init__(self) -> None:
        require_positive("scale", self.scale)
        require_positive("shape", self.shape)

    def times(self, components: int, horizon: float, rng: np.random.Generator) -> NDArray[np.float64]:
        _require_horizon(horizon)
        return _independent_lives(components, horizon, (horizon / self.scale) ** self.shape, self.shape, rng)

    def expected(self, components: int, horizon: float) -> float:
        return -math.expm1(-((horizon / self.scale) ** self.shape)) * components


def _at_once(count: int) -> NDArray[np.float64]:
    return np.broadcast_to(0.0, count)


def _require_horizon(horizon: float) -> None:
    if horizon == 0:
        raise InputError("A rate gives no failures in no time: pass a horizon above 0.")


def _independent_lives(
    components: int, horizon: float, hazard: float, shape: float, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Draw how many fail by the horizon, whose cumulative hazard is `hazard`, and then only their times."""
    chance = -math.expm1(-hazard)
    count = rng.binomial(components, chance)
    if not horizon:
        return _at_once(count)
    quantiles = chance * rng.random(count)
    return np.asarray(horizon * (-np.log1p(-quantiles) / hazard) ** (1 / shape))
