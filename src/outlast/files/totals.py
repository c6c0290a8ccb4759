"""Finding a row of totals under a table."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from outlast.errors import InputError
from outlast.files.cells import Cells

_LAST_ROWS = 6  # Other figures or a footnote may follow the totals.
_FEWEST_TERMS = 3
_ROUNDED, _EXACT = 0.01, 1e-5
_LABEL = re.compile(
    r"\W*((grand|sub) ?)?(totals?|totale|sum|summe|gesamt|average|avg|mean)\W*", re.IGNORECASE
)


def totals_row(columns: Sequence[Cells], path: Path) -> int | None:
    """The number of the last row, if it sums up those above. What may do so, or is not last, is refused."""
    rows = columns[0].row_numbers
    last = range(max(_FEWEST_TERMS, len(rows) - _LAST_ROWS), len(rows))
    numbers, labelled = [], set()
    for cells in columns if last else ():
        if (own := cells.numbers_if_any_from(last.start)) is not None:
            numbers.append(own)
        labelled |= cells.first_uses_from(last.start, _LABEL)
    with np.errstate(all="ignore"):
        for place in sorted(labelled.union(*(_near_sums(own, last) for own in numbers))):
            is_sure, is_likely = _verdict(numbers, place, is_labelled=place in labelled)
            if is_sure and place == last[-1]:
                return int(rows[place])
            if is_sure or is_likely:
                raise InputError(
                    f"Row {rows[place]} of {path} seems to sum up the rows above it. "
                    "Delete it with any subtotals and notes or, if it is data, move it further up."
                )
    return None


def _near_sums(numbers: NDArray[np.float64], last: range) -> list[int]:
    """Which of the last rows hold about the sum of those above. It is all that most tables need."""
    total, places = float(numbers[: last.start].sum()), []
    if math.isnan(total):
        total = float(np.nansum(numbers[: last.start]))
    for place, number in enumerate(numbers[last.start :].tolist(), last.start):
        if number and abs(number - total) <= _ROUNDED * abs(total):
            places.append(place)
        total += 0 if math.isnan(number) else number
    return places


def _verdict(columns: list[NDArray[np.float64]], place: int, *, is_labelled: bool) -> tuple[bool, bool]:
    """Whether a row surely sums up those above, and whether its label or its size suggests so."""
    figures = sums = means = 0
    is_large = is_large_sum = False
    for column in columns:
        number, above = column[place], column[:place][np.isfinite(column[:place])]
        if not np.isfinite(number) or np.count_nonzero(above) < _FEWEST_TERMS:
            continue
        # Only a number far beyond the others can be told from them once it is rounded.
        stands_out = abs(number) > 4 * np.abs(above).max()
        tolerance = _ROUNDED if stands_out or is_labelled else _EXACT
        is_sum = number not in above and math.isclose(number, above.sum(), rel_tol=tolerance)
        # In a series that doubles, every number is about the sum of those before it.
        is_sum &= not math.isclose(above[-1], above[:-1].sum(), rel_tol=0.1) or is_labelled
        figures, sums = figures + 1, sums + is_sum
        means += not is_sum and abs(number - above.mean()) < 5 * _ROUNDED * above.std()
        tops_subtotals = math.isclose(2 * number, above.sum(), rel_tol=_ROUNDED) and number not in above
        is_large |= bool(stands_out) or tops_subtotals
        is_large_sum |= is_sum and bool(stands_out)
    is_no_chance = is_labelled or is_large_sum or sums > 1
    is_likely = is_large_sum or (is_labelled and (is_large or sums > 0))
    return is_no_chance and 2 * (sums + means) > figures, is_likely
