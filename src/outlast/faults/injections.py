"""A schedule seen injection by injection: rows that share a number strike together."""

from typing import TYPE_CHECKING

import numpy as np

from outlast.batches import Indices
from outlast.faults.records import leaders
from outlast.faults.schedule import Schedule

if TYPE_CHECKING:
    import pandas as pd


class Injections:
    """The injections of a `schedule`, in the order of their first rows. `owners` has that of each row."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        leader = leaders(schedule.failures["injection"])
        is_first = leader == np.arange(len(leader))
        self.owners: Indices = (is_first.cumsum() - 1)[leader]
        self.firsts = schedule if is_first.all() else schedule[is_first]
        self._sizes, self._rows = np.bincount(self.owners), np.argsort(self.owners, kind="stable")
        self._starts = self._sizes.cumsum() - self._sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def take(self, chosen: Indices) -> Schedule:
        """The rows of some distinct injections, one injection after another."""
        owner, rank = ragged(self._sizes[chosen])
        return self.schedule[self._rows[self._starts[chosen][owner] + rank]]

    def to_frame(self) -> pd.DataFrame:
        """The first row of each and, if any has more, how many `failures` each has."""
        frame = self.firsts.to_frame()
        return frame if self.firsts is self.schedule else frame.assign(failures=self._sizes)


def ragged(sizes: Indices) -> tuple[Indices, Indices]:
    """For runs of these sizes laid end to end: the run that each item is in, and its place in that run."""
    owner = np.arange(len(sizes)).repeat(sizes)
    return owner, np.arange(len(owner)) - (sizes.cumsum() - sizes)[owner]
