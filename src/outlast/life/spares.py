"""The baselines that spend storage on spares: cells that stand in for failed ones, and whole cold copies."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outlast.faults.schedule import Schedule
from outlast.jobs.jobs import Arrays
from outlast.stats.survival import crossing

_LEVELS = 200


def table_bytes(components: int, spares: int) -> int:
    """What it takes to say, for each component, which cell now holds it."""
    return math.ceil(components * math.log2(components * (1 + spares)) / 8)


def past_the_spares(pool: Sequence[Schedule], components: int) -> Schedule:
    """The failures that a network feels, given those of its own cells and of each set of spare ones.

    A failed cell is replaced at once while any spare is sound. After that every sound cell is in use, and
    each failure strikes a component at random: the first schedule's, in their order, will do for those.
    """
    own, times = pool[0], np.sort(np.concatenate([each.failures["time"] for each in pool]))
    late = times[(len(pool) - 1) * components :][: len(own)]
    felt = own[np.argsort(own.failures["time"], kind="stable")[: len(late)]]
    felt.failures["time"] = late
    return felt


def in_turn(lives: Arrays, runs: int, times: NDArray[np.int64], share_at_horizon: float) -> Arrays:
    """The runs of a design with cold spares, from `lives` of single copies, so many `runs` of each copy.

    A copy starts to wear when the one before falls under a score, so the whole falls under that score after
    the sum of their times. The share that has failed is that of hardware which ran all along.
    """
    copies = {name: each.reshape(-1, runs, *each.shape[1:]) for name, each in lives.items()}
    found = {name: each[0] for name, each in copies.items()}
    ends = copies["times"].sum(0)
    censored = copies["censored"].any(0) | (ends > times[-1])
    shares = [np.interp(end, times, failed) for end, failed in zip(ends, found["failed"], strict=True)]
    return found | {
        "times": np.minimum(ends, times[-1]),
        "censored": censored,
        "shares": np.where(censored, share_at_horizon, shares),
        "scores": np.array([_held(own, times) for own in copies["scores"].swapaxes(0, 1)]),
        "writes": copies["writes"].mean(0),
    }


def _held(scores: NDArray[np.float64], times: NDArray[np.int64]) -> NDArray[np.float64]:
    """The highest score that copies which take turns could have kept up until each time."""
    first, lowest = scores[:, 0].min(), np.nanmin(scores, 1).max()
    levels = np.linspace(first, lowest + 2e-9, _LEVELS)
    until = np.array([sum(crossing(times, own, level) for own in scores) for level in levels])
    is_reached = until < np.inf
    held = np.interp(times, np.r_[0, until[is_reached]], np.r_[first, levels[is_reached]])
    if np.isnan(scores[:, -1]).all():  # None was followed to the end.
        held[1:][times[:-1] > until[-1]] = np.nan
    return held
