"""Rows that sum up other rows: those labelled so, and a last row that equals its columns' sums."""

import re
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from outlast.errors import InputError
from outlast.files.tables.cells import Cells, Mask
from outlast.files.words import plain_key

_TOTAL = r"((sub-?)?total[se]?|sum|summe|gesamt)"
_LABEL = re.compile(rf"\W*((\S+ ){{0,3}}{_TOTAL}|{_TOTAL}( \S+){{1,3}}|average|avg|mean)\W*", re.IGNORECASE)
_ROUNDING = 1e-3


def totals(columns: Sequence[Cells], categories: Collection[str]) -> Mask:
    """Which rows are totals. `categories` are the keys of names that are known to be data."""
    is_total = np.zeros(len(columns[0].written), bool)
    figures = [cells.numbers for cells in columns if not np.isnan(cells.numbers).all()]
    if not figures:
        return is_total
    last = max(len(numbers) - 1 - int(np.isnan(numbers[::-1]).argmin()) for numbers in figures)
    for cells in columns:
        is_labelled = cells.where(lambda cell: _LABEL.fullmatch(cell) and plain_key(cell) not in categories)
        if is_labelled.any():
            is_total |= _labelled_totals(cells, is_labelled, figures, last)
    if not is_total.any():
        share = _share_of_sums(figures, last, _ROUNDING)
        # In a series that doubles, every row is about the sum of those above it.
        if share >= 0.5 and _share_of_sums(figures, last - 1, 0.1) < share:
            if share < 1:
                raise InputError(
                    f"Row {columns[0].written.index[last]} of {columns[0].source} seems to sum up the rows "
                    "above it in some columns. Delete it or, if it is data, move it further up."
                )
            is_total[last] = True
    return is_total


def _labelled_totals(cells: Cells, is_labelled: Mask, figures: list[NDArray[np.float64]], last: int) -> Mask:
    """A label marks totals if its rows hold sums or it ends the table. If it repeats, it is a category."""
    places = np.flatnonzero(is_labelled)
    holds_sum = np.zeros(len(places), bool)
    for numbers in figures:
        running = np.nancumsum(np.where(is_labelled, 0, numbers))
        sums = np.stack(
            [
                running[places],
                np.diff(running[places], prepend=0),
                np.diff(running[places], append=running[-1]),
            ]
        )
        holds_sum |= np.isclose(numbers[places], sums, _ROUNDING, 0).any(0) & (numbers[places] != 0)
    is_total = np.zeros(len(is_labelled), bool)
    labels = cells.written.iloc[places].map(plain_key)
    for own in labels.groupby(labels).indices.values():
        if holds_sum[own].all() or places[own[0]] >= last:
            is_total[places[own]] = True
        elif len(own) == 1 or holds_sum[own].mean() >= 0.5:
            place = int(places[own][holds_sum[own].argmin()])
            cells.refuse(
                "marks a total that does not add up. Delete the row or, if it is data, rename it", place
            )
    return is_total


def _share_of_sums(figures: list[NDArray[np.float64]], place: int, tolerance: float) -> float:
    """The share of a row's numbers, other than 0, that are the sum of three or more above them."""
    pairs = [(own[place], own[:place]) for own in figures if place > 2 and abs(own[place]) > 0]
    return sum(
        abs(number - np.nansum(above)) <= tolerance * abs(number)
        and np.count_nonzero(above) > 2
        and number not in above
        for number, above in pairs
    ) / max(len(pairs), 1)
