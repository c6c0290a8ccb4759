"""Rows that sum up other rows: those labelled so, and a last row that equals its columns' sums."""

import re
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from outlast.files.tables.cells import Cells, Mask
from outlast.files.text import plain_key

_TOTAL = r"((sub-?)?total[se]?|sum|summe|gesamt)"
_LABEL = re.compile(rf"(?i)\W*((\S+ ){{0,3}}{_TOTAL}|average|avg|mean)\W*")
_MAY_BE_LABEL = re.compile(rf"{_LABEL.pattern}|{_TOTAL} .*")  # `Total north`, but also `total failure`.
_ROUNDING = 1e-3


def totals(columns: Sequence[Cells], categories: Collection[str]) -> Mask:
    """Which rows are totals. `categories` are the keys of names that are known to be data."""
    is_total = np.zeros(len(columns[0].written), bool)
    numeric = [cells for cells in columns if not np.isnan(cells.numbers).all()]
    if not numeric or len(is_total) < 3:
        return is_total
    last = len(is_total) - 1 - min(int(np.isnan(cells.numbers[::-1]).argmin()) for cells in numeric)
    for cells in columns:
        is_labelled = cells.where(
            lambda cell: _MAY_BE_LABEL.fullmatch(cell) and plain_key(cell) not in categories
        )
        if is_labelled.any():
            is_total[_labelled_totals(cells, is_labelled, numeric, last)] = True
    if not is_total.any():
        is_total[last] = _equals_sums(numeric, last)
    return is_total


def _labelled_totals(cells: Cells, is_labelled: Mask, numeric: list[Cells], last: int) -> list[int]:
    """A label marks totals if it stands beside sums or ends the table. Otherwise it must repeat, as data."""
    places, found = np.flatnonzero(is_labelled), []
    are_sums = np.array([_are_subtotals(own.numbers, is_labelled) for own in numeric])
    labels = cells.written.iloc[places].astype(str).map(plain_key)
    for label, own in labels.groupby(labels).indices.items():
        is_sure = _LABEL.fullmatch(str(label))
        if are_sums[:, own].mean(1).max() > 0.5 or (is_sure and places[own[0]] >= last):
            found += places[own].tolist()
        elif is_sure and (len(own) == 1 or str(label).startswith("sub")):
            cells.refuse("marks a total that does not add up. Delete the row or rename it", places[own[0]])
    return found


def _are_subtotals(numbers: NDArray[np.float64], is_labelled: Mask) -> Mask:
    """Whether each labelled number is the sum of the group of rows above it, of that below, or of all."""
    terms, groups = np.where(is_labelled | np.isnan(numbers), 0, numbers), is_labelled.cumsum()
    sums = np.where(np.bincount(groups, terms != 0) > 1, np.bincount(groups, terms), np.nan)
    candidates = np.broadcast_arrays(sums[:-1], sums[1:], terms.sum() or np.nan)
    return np.asarray(np.isclose(numbers[is_labelled], candidates, _ROUNDING, 0).any(0))


def _equals_sums(numeric: list[Cells], row: int) -> bool:
    are_sums = {}
    for cells in numeric:
        if abs(number := cells.numbers[row]) > 0:
            are_sums[cells] = _is_sum(number, cells.numbers[:row])
    if are_sums and all(are_sums.values()):
        return True
    for cells, is_sum in are_sums.items():
        if is_sum and abs(cells.numbers[row]) > 4 * np.nanmax(np.abs(cells.numbers[:row])):
            cells.refuse("is the sum of its column. Delete the row or, if it is data, move it up", row)
    return False


def _is_sum(number: float, above: NDArray[np.float64]) -> bool:
    total = np.nansum(above)
    if abs(number - total) > _ROUNDING * abs(number) or number in above or np.count_nonzero(above) < 3:
        return False
    return not np.isclose(2 * above[-1], total, 0.01, 0)  # Every term of a series that doubles is such a sum.
