"""Intervals for the mean of numbers between 0 and 1, however rare the large ones are."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv

from outlast.stats.estimate import Estimate

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Sums:
    """Sums over draws z of weight w, for each of several groups, and the most that a draw could weigh."""

    w: Floats
    wz: Floats
    ww: Floats
    wwz: Floats
    wwzz: Floats
    heaviest: Floats

    def rates(self) -> Floats:
        """[3, groups]: each weighted mean, and the two ends of its 95% interval.

        Each end imagines one more draw, as heavy as any could be and as far towards that end as it could
        lie, and is a quantile of the beta distribution with the mean and variance that result. That draw
        stands for whatever the sample has missed. For equal weights and draws of 0 or 1, the interval is
        Clopper and Pearson's.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            value = np.clip(self.wz / self.w, 0, 1)
        low = np.where(value > 0, self._end(0, 0.025), 0)
        high = np.where(value < 1, self._end(1, 0.975), 1)
        return np.stack([value, np.fmin(low, value), np.fmax(high, value)])

    def _end(self, extreme: int, level: float) -> Floats:
        total = self.w + self.heaviest
        with np.errstate(divide="ignore", invalid="ignore"):
            mean = (self.wz + self.heaviest * extreme) / total
            seen = self.wwzz - 2 * mean * self.wwz + mean**2 * self.ww
            imagined = (self.heaviest * (extreme - mean)) ** 2
            draws = mean * (1 - mean) * total**2 / (seen + imagined)
            end = betaincinv(mean * draws, (1 - mean) * draws, level)
        return np.where(np.isnan(end), extreme, end)


def bounded_mean(samples: ArrayLike, least: float = 0, most: float = 1) -> Estimate:
    """The mean of independent samples from [least, most], with an interval that allows for rare ones."""
    z = (np.asarray(samples, dtype=float).ravel() - least) / ((most - least) or 1)
    return Estimate(*(least + (most - least) * _equally_weighted(len(z), z.sum(), z @ z)).tolist())


def share_of(value: float, draws: float) -> Estimate:
    """A share with Clopper and Pearson's interval. The number of draws need not be whole."""
    return Estimate(*_equally_weighted(draws, draws * value, draws * value).tolist())


def _equally_weighted(draws: float, total: float, squares: float) -> Floats:
    return Sums(*np.array([draws, total, draws, total, squares, 1.0])).rates()


def complement(rate: Estimate) -> Estimate:
    """One minus a rate."""
    return Estimate(1 - rate.value, 1 - rate.high, 1 - rate.low)


def difference(first: Estimate, second: Estimate) -> Estimate:
    """`first` minus `second`. Their errors on each side add in quadrature, as in Newcombe's interval."""
    value = first.value - second.value
    below = float(np.hypot(first.value - first.low, second.high - second.value))
    above = float(np.hypot(first.high - first.value, second.value - second.low))
    return Estimate(value, value - below, value + above)
