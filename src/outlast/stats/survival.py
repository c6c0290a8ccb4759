"""Lives from independent runs. A run that outlived the horizon is censored: it counts as its lower bound."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, ndtri

from outlast.stats.estimate import Estimate

_RESAMPLES = 4000
ERRORS = ndtri(np.linspace(0.025, 0.975, 39))  # Equally likely errors of a normal score, in standard errors.


def crossing(times: NDArray[Any], scores: NDArray[np.float64], floor: float) -> float:
    """When the score first went under `floor`, interpolated between its times; infinity if it never did."""
    under = np.flatnonzero(scores < floor - 1e-9)
    if not len(under) or not under[0]:
        return 0.0 if len(under) else np.inf
    around = [under[0], under[0] - 1]
    return float(np.interp(floor, scores[around], times[around]))


def end_of_life(
    times: NDArray[Any], scores: NDArray[np.float64], failures: NDArray[np.float64], floor: float
) -> float:
    """The `crossing`, but not before the first of the `failures` that came since the last good score."""
    if not 0 < (end := crossing(times, scores, floor)) < np.inf:
        return end
    after = int(np.argmax(scores < floor - 1e-9))
    between = failures[slice(*np.searchsorted(failures, times[[after - 1, after]], side="right"))]
    return max(end, float(between[0])) if len(between) else end


def median_life(lives: NDArray[np.float64], censored: NDArray[np.bool_], most: float) -> Estimate:
    """The median, with an interval from order statistics that holds for any distribution.

    Where the runs set no upper bound, because they are censored or fewer than six, the bound is `most`.
    """
    count = len(lives)
    outside = int((bdtr(np.arange(count), count, 0.5) <= 0.025).sum())
    at_least = np.sort(np.append(lives, 0))
    at_most = np.sort(np.append(np.where(censored, most, lives), most))
    return Estimate(float(np.median(lives)), float(at_least[outside]), float(at_most[count - outside]))


def median_life_under_error(lives: NDArray[np.float64], censored: NDArray[np.bool_], most: float) -> Estimate:
    """`median_life` of `[ERRORS, runs]`. What the error in the scores does to it adds in quadrature."""
    runs = median_life(lives[len(lives) // 2], censored[len(lives) // 2], most)
    shortest, longest = np.median(lives[0]), np.median(np.where(censored[-1], most, lives[-1]))
    below = np.hypot(runs.value - runs.low, runs.value - shortest)
    above = np.hypot(runs.high - runs.value, longest - runs.value)
    return Estimate(runs.value, float(max(runs.value - below, 0)), float(min(runs.value + above, most)))


def median_is_censored(lives: NDArray[np.float64], censored: NDArray[np.bool_]) -> bool:
    """Whether the true median may be higher than that of `lives`."""
    return bool(np.median(np.where(censored, np.inf, lives)) > np.median(lives))


def ratio_of_medians(
    lives: NDArray[np.float64],
    censored: NDArray[np.bool_],
    others: NDArray[np.float64],
    others_censored: NDArray[np.bool_],
) -> Estimate:
    """The ratio of two median lives, from `[ERRORS, runs]`.

    Its bootstrap interval resamples the runs in pairs, and draws an error for each side's scores.
    """
    rng, (errors, runs) = np.random.default_rng(0), lives.shape
    picks, (ours, theirs) = (
        rng.integers(runs, size=(_RESAMPLES, runs)),
        rng.integers(errors, size=(2, _RESAMPLES, 1)),
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(np.median(lives[errors // 2]) / np.median(others[errors // 2]))
        lows = np.median(lives[ours, picks], 1) / np.median(
            np.where(others_censored, np.inf, others)[theirs, picks], 1
        )
        highs = np.median(np.where(censored, np.inf, lives)[ours, picks], 1) / np.median(
            others[theirs, picks], 1
        )
    if runs < 6:
        return Estimate(value, 0.0, np.inf)
    low = np.quantile(np.where(np.isnan(lows), 0, lows), 0.025, method="lower")
    high = np.quantile(np.where(np.isnan(highs), np.inf, highs), 0.975, method="higher")
    return Estimate(value, float(low), float(high))
