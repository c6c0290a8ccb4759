"""Hits that fall on the same place, and so must strike one after another."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from outlast.faults.columns import Rows


class Turns:
    """The order of hits where no two share a place."""

    def rounds(self, start: int, stop: int) -> list[Rows]:
        """These hits in batches, none of which strikes a place twice. The first holds all first hits."""
        return [slice(start, stop)]

    def first(self, stop: int) -> Rows:
        """The first hit on each place that is struck before `stop`."""
        return slice(stop)

    def latest(self, stop: int) -> Rows:
        """The latest hit before `stop` on each of the same places."""
        return slice(stop)

    def cells(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """Where the places of these hits stand in `first` and `latest`."""
        return rows


class Repeats(Turns):
    """The order of hits where some may share a place. `previous[k]` is the hit before k on its place."""

    def __init__(self, index: NDArray[np.int64]) -> None:
        count = len(index)
        shift, numbers = count.bit_length(), np.arange(count)
        keys = np.sort(index << shift | numbers)  # Ten times as fast as a stable `argsort`.
        rows, is_first = keys & (2**shift - 1), np.diff(keys >> shift, prepend=-1) != 0
        self._rows, self._starts = rows, np.maximum.accumulate(numbers * is_first)
        self._turn = self._by_hit(numbers - self._starts)
        self._firsts = np.flatnonzero(self._turn == 0)

    def rounds(self, start: int, stop: int) -> list[Rows]:
        turn = self._turn[start:stop]
        return [start + np.flatnonzero(turn == each) for each in np.flatnonzero(np.bincount(turn))]

    def first(self, stop: int) -> NDArray[np.intp]:
        return self._firsts[: self._firsts.searchsorted(stop)]

    def latest(self, stop: int) -> Rows:
        rows = self.first(stop).copy()
        np.maximum.at(rows, self._cells[:stop], np.arange(stop))
        return rows

    def cells(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        return self._cells[rows]

    @cached_property
    def previous(self) -> NDArray[np.intp]:
        """For a first hit it means nothing."""
        return self._by_hit(np.roll(self._rows, 1))

    @cached_property
    def _cells(self) -> NDArray[np.intp]:
        return self._by_hit((np.cumsum(self._turn == 0) - 1)[self._rows[self._starts]])

    def _by_hit(self, by_place: NDArray[np.intp]) -> NDArray[np.intp]:
        values = np.empty_like(by_place)
        values[self._rows] = by_place
        return values
