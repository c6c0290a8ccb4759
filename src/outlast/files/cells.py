"""One column of a table, as numbers or as words. A cell that cannot be used is refused by row and column."""

import re
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from outlast.errors import InputError
from outlast.files.numbers import GAPS, Marks, as_number, is_number, unit_of
from outlast.files.words import Words

MOST_CATEGORIES = 1000
_MOST_TIERS, _FEWEST_NAMED = 20, 4
_LARGEST = float(np.finfo(np.float32).max)
_ADVICE = "Fill it in, or leave out such rows with --drop-incomplete, or the column with --ignore"


class Cells:
    """A column's cells, indexed by row number. Without `marks`, text is never a number."""

    def __init__(self, series: pd.Series[Any], name: str, path: Path, marks: Marks | None) -> None:
        self.name = name
        self.kind = series.dtype.kind
        self._is_numeric = self.kind in "iuf"
        self._series = series
        self._path = path
        self._marks = marks

    def values(self, *, may_mix: bool = False, must_keep_digits: bool = False) -> Words | NDArray[np.float64]:
        """Numbers if over a quarter of the cells are (or all, where they `may_mix`), and otherwise words."""
        numbers = self._parsed_numbers if self._is_numeric else self._written_numbers(may_mix=may_mix)
        if numbers is None:
            return self.words()
        low, high = float(numbers.min()), float(numbers.max())
        if not max(high, -low) <= _LARGEST:
            self.require(self._series.notna().to_numpy(), f"is empty. {_ADVICE}")
            self.require(np.abs(numbers) <= _LARGEST, "is not a finite 32-bit number")
        if must_keep_digits and _loses_digits(numbers, low, high):
            self.refuse("has more digits than a 32-bit input holds. Subtract an offset, or --ignore it")
        return numbers

    def words(self) -> Words:
        """The cells as names."""
        first = self._series.iloc[0]
        if not isinstance(first, str | int | float | np.bool_ | np.number) and pd.isna(first) is not True:
            self.refuse("is neither a number nor text. Leave the column out with --ignore")
        words = Words.of(*self._distinct)
        if "" in words.names:
            self.require(words.codes != words.names.index(""), f"is empty. {_ADVICE}")
        return words

    def texts(self) -> list[str]:
        """The cells as they are written."""
        codes, spellings = self._distinct
        return [spellings[code].strip() for code in codes]

    @property
    def spellings(self) -> list[str]:
        """The different cells, as text."""
        return self._factors[1]

    def empty(self) -> NDArray[np.bool_]:
        """Which cells hold nothing."""
        return np.isnan(self._parsed_numbers) if self._is_numeric else np.asarray(pd.isna(self._series.array))

    def is_blank(self) -> bool:
        """Whether no cell holds anything."""
        first = self._parsed_numbers[0] if self._is_numeric else self._series.array[0]
        return pd.isna(first) is True and bool(self.empty().all())

    def gaps(self) -> NDArray[np.bool_]:
        """Which cells are empty or, in a column that has numbers, say that a value is missing."""
        if self._is_numeric:
            return self.empty()
        codes, spellings = self._factors[0], [cell.strip() for cell in self._factors[1]]
        mark = None if self._are_tiers else self._marks and self._marks.decimal
        has_numbers = mark and any(as_number(each, mark) is not None for each in spellings)
        is_gap = [not each or bool(has_numbers and GAPS.fullmatch(each)) for each in spellings]
        return np.asarray(np.take([*is_gap, True], codes))

    @property
    def row_numbers(self) -> pd.Index[int]:
        """As a spreadsheet shows them."""
        return self._series.index

    def take(self, rows: NDArray[np.bool_]) -> Cells:
        """Some of the cells."""
        return Cells(self._series[rows], self.name, self._path, self._marks)

    def counts_rows(self) -> bool:
        """Whether each cell is one more than the cell above."""
        if not self._is_numeric or len(numbers := self._parsed_numbers) < 3:
            return False
        return bool(numbers[1] - numbers[0] == 1 and (np.diff(numbers) == 1).all())

    def identifies_rows(self) -> bool:
        """Whether the cells are whole numbers that never repeat."""
        return self._is_numeric and bool((self._parsed_numbers % 1 == 0).all()) and self._series.is_unique

    def numbers_if_any_from(self, start: int) -> NDArray[np.float64] | None:
        """Each cell's number or NaN, if there is a number from this place on."""
        if self._is_numeric:
            return self._parsed_numbers
        if self._marks is None or not any(map(is_number, self._texts_from(start))):
            return None
        return np.append(self._distinct_numbers, np.nan)[self._factors[0]]

    def first_uses_from(self, start: int, pattern: re.Pattern[str]) -> set[int]:
        """The places from `start` on whose text matches, and stands nowhere above."""
        if self._is_numeric:
            return set()
        places = (
            place for place, text in enumerate(self._texts_from(start), start) if pattern.fullmatch(text)
        )
        return {place for place in places if self._factors[0][place] not in self._factors[0][:place]}

    def require_categories(self, words: Words) -> None:
        """Refuse text that hardly repeats: names, dates, or numbers with units."""
        if len(words.names) > min(MOST_CATEGORIES, max(5, len(words.codes) / 2)):
            self.refuse(
                f"is one of {len(words.names):,} different texts there, too many for categories. "
                "Write them as plain numbers, or leave the column out with --ignore"
            )

    def require(self, is_fine: NDArray[np.bool_], fault: str) -> None:
        """Refuse the first cell that is not fine."""
        if not is_fine.all():
            self.refuse(fault, int(is_fine.argmin()), others=int((~is_fine).sum()) - 1)

    def refuse(self, fault: str, place: int = 0, others: int = 0) -> NoReturn:
        """Say what is wrong with the cell at this place."""
        cell, row = self._series.iloc[place], self._series.index[place]
        shown = "the cell" if pd.isna(cell) is True else repr(str(cell)[:60])
        more = f" (and {others:,} more)" if others else ""
        raise InputError(f"{self._path}, row {row}{more}, column {self.name!r}: {shown} {fault}.")

    @cached_property
    def _parsed_numbers(self) -> NDArray[np.float64]:
        return self._series.to_numpy(np.float64)

    @cached_property
    def _factors(self) -> tuple[NDArray[np.intp], list[str]]:
        """Each row's place among the different cells, and those as text. An empty cell has the place -1."""
        array = self._series.array
        is_wrapped = isinstance(array, pd.arrays.NumpyExtensionArray)  # Twice as fast without the wrapper.
        codes, cells = pd.factorize(np.asarray(array) if is_wrapped else array)
        return codes, [str(cell) for cell in cells]

    @cached_property
    def _distinct(self) -> tuple[NDArray[np.intp], list[str]]:
        """The same, where no cell may be empty."""
        self.require(self._factors[0] >= 0, f"is empty. {_ADVICE}")
        return self._factors

    @cached_property
    def _distinct_numbers(self) -> NDArray[np.float64]:
        assert self._marks is not None
        return np.array([as_number(cell, self._marks.decimal) for cell in self._factors[1]], float)

    @cached_property
    def _are_tiers(self) -> bool:
        """Whether the cells are a few names, of which some are amounts: Free, $5, $10."""
        codes, spellings = self._factors[0], [cell.strip() for cell in self._factors[1]]
        if len(spellings) > min(_MOST_TIERS, len(codes) / 2):
            return False
        names = {place: cell for place, cell in enumerate(spellings) if not is_number(cell)}
        if any(GAPS.fullmatch(name) and name.lower() != "none" for name in names.values()):
            return False
        is_no_slip = np.isin(codes, list(names)).sum() >= max(_FEWEST_NAMED, len(codes) / _MOST_TIERS)
        return bool(
            is_no_slip and all(unit_of(cell) for place, cell in enumerate(spellings) if place not in names)
        )

    def _texts_from(self, start: int) -> list[str]:
        return [cell if isinstance(cell, str) else "" for cell in self._series.array[start:].tolist()]

    def _written_numbers(self, *, may_mix: bool) -> NDArray[np.float64] | None:
        if self._marks is None:
            return None
        codes, spellings = self._distinct
        distinct = self._distinct_numbers
        if np.isnan(distinct).all() or self._are_tiers or (may_mix and any(map(unit_of, spellings))):
            return None
        numbers = distinct[codes]
        is_read = ~np.isnan(numbers)
        is_gap = np.array([bool(GAPS.fullmatch(cell.strip())) for cell in spellings])[codes]
        if is_read.sum() * 4 <= (~is_gap).sum() or (may_mix and not (is_read | is_gap).all()):
            return None
        self.require(is_read | ~is_gap, f"stands for a missing value. {_ADVICE}")
        mark = "point" if self._marks.decimal == "." else "comma"
        self.require(is_read, f"is not a number with a decimal {mark}, as others in that column are")
        units = np.array(list(map(unit_of, spellings)))
        if len(set(units[distinct != 0])) > 1:
            usual = Counter(units[codes][numbers != 0]).most_common(1)[0][0]
            self.require(
                (units[codes] == usual) | (numbers == 0), "is in another unit than others in that column"
            )
        self._require_plain_marks(distinct, self._marks)
        return numbers

    def _require_plain_marks(self, numbers: NDArray[np.float64], marks: Marks) -> None:
        """Refuse `1,234` if nothing shows what its mark is for, or if its column speaks against thousands."""
        codes, spellings = self._distinct
        other = "," if marks.decimal == "." else "."
        is_unclear = np.array(
            [
                (other in cell or "." in marks.doubtful) and as_number(cell, other) not in (None, number)
                for cell, number in zip(spellings, numbers, strict=True)
            ]
        )
        if marks.doubtful and is_unclear.any():
            place = int(is_unclear[codes].argmax())
            raise InputError(
                f"Row {self.row_numbers[place]} of {self._path} has {spellings[codes[place]]!r}, whose "
                "mark may be for thousands or decimals, and no other number shows which. Save the numbers "
                f"of column {self.name!r} without thousands marks, or with four decimals."
            )
        if (clear := numbers[~is_unclear]).size and (clear % 1).any() and np.abs(clear).max() < 100:
            self.require(
                ~is_unclear[codes],
                "would be in the thousands, among decimals under 100. Write it as the others are written",
            )


def _loses_digits(values: NDArray[np.float64], low: float, high: float) -> bool:
    """Whether rounding to 32 bits moves a number by more than a hundredth of the deviation."""
    least_deviation = (high - low) / (2 * len(values)) ** 0.5
    if max(high, -low, 2.0**-126) * 2.0**-24 <= 0.01 * least_deviation:
        return False
    rounding = np.abs(values.astype(np.float32) - values).max()
    return bool(rounding > 0.01 * values.std() > 1e-12 * abs(values[0]))
