"""Hits that fall on the same element, and so must take effect one after another."""

import numpy as np
from numpy.typing import NDArray

from outlast.faults.records import Hits


def without_collisions(hits: Hits) -> list[Hits]:
    """The first hit on each element, then the second on those that have one, and so on, all in time order."""
    index = hits["index"]
    if np.diff(np.sort(index)).all():
        return [hits]
    remaining, rounds = np.argsort(index, kind="stable"), []
    while len(remaining):
        is_first = np.diff(index[remaining], prepend=-1) != 0
        rounds.append(hits[np.sort(remaining[is_first])])
        remaining = remaining[~is_first]
    return rounds


def rows_in(earlier: Hits, later: Hits) -> NDArray[np.intp]:
    """For each hit of a later round, the row of an earlier round that struck the same element."""
    order = np.argsort(earlier["index"])
    return order[earlier["index"][order].searchsorted(later["index"])]


def count_due(hits: Hits, now: float) -> int:
    """How many hits, which are in time order, have come by `now`."""
    times = hits.packed("time")
    return int(times.searchsorted(now, "right")) if times.ndim else len(hits) * bool(times <= now)
