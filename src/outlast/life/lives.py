"""The runs of one strategy, and the settings that they ran under."""

import math
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from outlast.faults.timing import FIT
from outlast.faults.upsets import Upsets
from outlast.faults.wear import Wear
from outlast.healing.rewriting import Rewriting
from outlast.life.strategies import Strategy
from outlast.stats.estimate import Estimate
from outlast.stats.rates import bounded_mean, difference
from outlast.stats.survival import (
    ERRORS,
    crossing,
    median_is_censored,
    median_life_under_error,
    ratio_of_medians,
)


@dataclass(frozen=True)
class Conditions:
    """What was simulated. `reference` is the `score` of the first of the `networks` when healthy."""

    model: str
    data: str
    wear: Wear
    upsets: Upsets | None  # What the wear was made from, if it was.
    every: float | None  # Hours between repairs, as given.
    interval_was_chosen: bool
    left_out: str  # A sentence on the memory that it spares.
    rate_was_chosen: bool
    horizon: int
    share_at_horizon: float  # Of components expected to have failed.
    runs: int
    seed: int
    drop: float
    task: str
    healed_as: str  # What a Healer is to be told of the task.
    score: str
    reference: float
    constant: float  # The score of the best answer that ignores the input.
    stream_rows: int
    test_rows: int
    networks: int
    trained_here: bool
    failed_before: int  # On the chip that was given.
    safe_memory: int | None  # The limits that a recommendation keeps.
    writes: float | None

    @property
    def hours(self) -> float | None:
        """The length of the mission that the horizon stands for, if there is one."""
        return self.wear.when.hours if isinstance(self.wear.when, FIT) else None

    @property
    def unit(self) -> str:
        """What people should read time in."""
        return "hours" if self.hours else "inputs"

    def in_units(self, time: float) -> float:
        """A time in inputs served, in `unit`."""
        return time * self.hours / self.horizon if self.hours else time

    def estimate_in_units(self, time: Estimate) -> Estimate:
        """The same, with its interval."""
        return Estimate(*map(self.in_units, astuple(time)))

    def duration(self, time: float) -> str:
        """`in_units`, as text."""
        value = self.in_units(time)
        return f"{value:,.0f}" if value >= 100 or not self.hours else f"{value:.3g}"

    def interval(self, inputs: float) -> str:
        """How often something is done."""
        return f"every {self.duration(inputs)} {self.unit}"

    def durations(self, time: Estimate) -> str:
        """A time with its interval, as text."""
        value, low, high = map(self.duration, astuple(time))
        if time.high < math.inf:
            return f"{value} ({low} to {high})"
        return value if low == value else f"{value} ({low} or more)"


@dataclass(frozen=True, eq=False)
class Lives:
    """One strategy's runs. Each ended at `times`, with `shares` of its components failed, unless `censored`.

    `scores` and `failed` are `[runs, checkpoints]`; a score is NaN once its run is no longer followed.
    `compute` is in forward passes of the single network for each input served, and `writes` are those to
    each stored number in a life, on average. Life ends under the `floor`.
    The choice of test rows gives each run's score there an `own_error`, and their mean a `shared_error`.
    """

    strategy: Strategy
    members: int
    spares: int  # For each working cell or copy.
    hardened_by: str
    scrub_every: float | None
    listens: bool  # Whether an alarm makes it reload.
    storage_bytes: int
    safe_bytes: int  # The part of that which is taken never to fail.
    compute: float
    writes: float
    shares: NDArray[np.float64]
    times: NDArray[np.float64]
    censored: NDArray[np.bool_]
    scores: NDArray[np.float64]
    failed: NDArray[np.float64]
    checkpoints: NDArray[np.int64]
    floor: float
    shared_error: float
    own_error: float

    @property
    def name(self) -> str:
        """The strategy's name."""
        return self.strategy.name

    @property
    def rewrite_every(self) -> float | None:
        """The inputs between two reloads or votes, if it has any."""
        repair = self.strategy.repair
        return repair.every if isinstance(repair, Rewriting) and repair.every != math.inf else None

    def keeps(self, settings: Conditions) -> bool:
        """Whether it is within the limits on safe memory and writes."""
        pairs = (self.safe_bytes, settings.safe_memory), (self.writes, settings.writes)
        return all(limit is None or cost <= limit for cost, limit in pairs)

    @cached_property
    def life(self) -> Estimate:
        """The median share of components that had failed at the end of life."""
        return median_life_under_error(*self._by_floor[1:], most=1.0)

    @cached_property
    def time(self) -> Estimate:
        """The median number of inputs served by the end of life."""
        return median_life_under_error(*self._by_floor[::2], most=math.inf)

    @property
    def healthy_score(self) -> float:
        """The score as it enters service."""
        return float(self.scores[0, 0])

    @cached_property
    def outlived_horizon(self) -> bool:
        """Whether so many runs survived that `life` and `time` are only lower bounds."""
        return median_is_censored(self.times, self.censored)

    @property
    def survivors(self) -> int:
        """The number of runs that were still working at the horizon."""
        return int(self.censored.sum())

    @cached_property
    def survival(self) -> Estimate:
        """The chance of still working at the horizon."""
        return bounded_mean(self.censored)

    def survives_less(self, other: Lives) -> bool:
        """Whether fewer runs survive: beyond chance, unless the other's median is only a bound."""
        if other.outlived_horizon:
            return self.survivors < other.survivors
        return difference(other.survival, self.survival).low > 0

    def ratio_to(self, other: Lives) -> Estimate:
        """This strategy's life over another's."""
        if other not in self._ratios:
            self._ratios[other] = ratio_of_medians(*self._by_floor[1:], *other._by_floor[1:])
        return self._ratios[other]

    @cached_property
    def _ratios(self) -> dict[Lives, Estimate]:
        return {self: Estimate(1, 1, 1)}

    @cached_property
    def _by_floor(self) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.bool_]]:
        """`times`, `shares` and `censored`, as `[ERRORS, runs]`: had other test rows moved the scores so."""
        # A noisy score first falls early in every run, so the true life may be longer by a run's whole error.
        floors = self.floor - ERRORS * np.where(ERRORS > 0, self.own_error, self.shared_error)
        last = self.checkpoints[-1]
        ends = np.array([[crossing(self.checkpoints, run, floor) for run in self.scores] for floor in floors])
        # A run that was left before it fell that far lasted at least until then.
        left = self.checkpoints[(~np.isnan(self.scores)).sum(1) - 1]
        times = np.minimum(ends, left)
        shares = np.transpose(
            [np.interp(own, self.checkpoints, run) for own, run in zip(times.T, self.failed, strict=True)]
        )
        is_as_found = (ends == ends[len(ends) // 2]) & ((ends < np.inf) | (left == last))
        return (
            np.where(is_as_found, self.times, times),
            np.where(is_as_found, self.shares, shares),
            ends == np.inf,
        )
