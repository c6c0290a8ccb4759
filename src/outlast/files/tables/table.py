"""A table's rows and columns of data, and the choice among them."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from outlast.errors import InputError, listing
from outlast.files.dataset import Column
from outlast.files.tables.cells import Cells, Mask
from outlast.files.tables.numbers import unit_of
from outlast.files.tables.sheets import read_sheet
from outlast.files.tables.totals import totals
from outlast.files.text import TextColumn, plain_key

_MOST_CATEGORIES = 1000
_IDENTIFIER = re.compile(r"(.*[ _])?(id|index|idx)|row|nr|no|#|unnamed: 0")


class Table:
    """The `columns` that are still to be used, and `notes` on the choices made so far."""

    def __init__(self, source: Path | pd.DataFrame, target: str | None = None) -> None:
        self.notes: list[str] = []
        self.columns: dict[str, Cells] = {}
        columns, self.has_header = read_sheet(source, target, self.notes)
        self.source = "the DataFrame" if isinstance(source, pd.DataFrame) else str(source)
        is_data = np.logical_or.reduce([~cells.is_empty for cells in columns])
        if not is_data.any():
            raise InputError(f"There are no rows of data in {self.source}.")
        for place, cells in enumerate(columns, 1):
            self._add(cells if is_data.all() else cells.take(is_data), place)

    def _add(self, cells: Cells, place: int) -> None:
        name = cells.name or str(place)
        if cells.is_empty.all():
            self.notes += [f"Column {name!r} is empty and was left out."] if cells.name else []
        elif not cells.name and cells.is_empty.mean() > 0.5:
            row = cells.written.index[~cells.is_empty][0]
            raise InputError(f"Row {row} of {self.source} has more cells than the others.")
        elif not cells.name and self.has_header and _are_serial_numbers(cells.numbers):
            self.notes.append(f"Unnamed column {place} only numbers the rows, so it was left out.")
        elif name in self.columns:
            raise InputError(f"{self.source} has two columns called {name!r}. Rename one.")
        else:
            self.columns[name] = cells if cells.name else replace(cells, name=name)

    def find(self, name: str) -> str:
        """The column of this name, whatever its letter case and spacing."""
        if name in self.columns:
            return name
        alike = [own for own in self.columns if plain_key(own).casefold() == plain_key(name).casefold()]
        if len(alike) != 1:
            raise InputError(
                f"There is no column {name!r} in {self.source}. It has: {listing(self.columns)}."
            )
        return alike[0]

    def drop_totals(self, categories: Collection[str]) -> None:
        """Leave out the rows that sum up others. `categories` are names that are known to be data."""
        is_total = totals(list(self.columns.values()), set(map(plain_key, categories)))
        self._drop(is_total, "Rows that sum up the rows above were left out")

    def drop_incomplete(self, names: Iterable[str]) -> None:
        """Leave out the rows that lack a value in any of these columns."""
        lacks_value = np.logical_or.reduce([self.columns[name].is_missing for name in names])
        if lacks_value.all():
            raise InputError(f"Every row of {self.source} lacks a value. Leave a column out with --ignore.")
        self._drop(lacks_value, f"{lacks_value.sum():,} rows lack a value and were left out")

    def drop_identifiers(self, target: str | None) -> None:
        """Leave out columns such as `id`, from which a network would learn the order of the rows."""
        for name, cells in list(self.columns.items()):
            if name != target and _IDENTIFIER.fullmatch(plain_key(name)) and _counts_rows(cells.numbers):
                self.notes.append(f"Column {name!r} only numbers the rows, so it was left out.")
                del self.columns[name]

    def _drop(self, rows: Mask, reason: str) -> None:
        if rows.any():
            self.notes.append(
                f"{reason}: {listing(next(iter(self.columns.values())).written.index[rows], 10)}."
            )
            self.columns = {name: cells.take(~rows) for name, cells in self.columns.items()}

    def pop_target(
        self, name: str, task: str | None, known: Collection[str] | None
    ) -> TextColumn | NDArray[Any]:
        """Take out the target, as names or numbers. `known` are the classes of the model, if there is one."""
        cells = self.columns.pop(name)
        cells.require_values(cells.is_missing)
        if cells.is_numeric and not (task == "classification" if task else known):
            return cells.as_numbers()
        words = self._words(cells)
        if cells.is_numeric and not set(words.names) <= set(known or ()) and _are_mere_numbers(cells, words):
            return cells.as_numbers()
        if known is None:
            _require_categories(cells, words)
        return words

    def frame(self, remembered: Sequence[Column] = ()) -> pd.DataFrame:
        """The columns as floats and categoricals: all, or those that a model remembers, in its order."""
        if not remembered:
            return pd.DataFrame(
                {name: self._values(cells) for name, cells in self.columns.items()}, copy=False
            )
        used = {self.find(column.name): column for column in remembered}
        if unused := [name for name in self.columns if name not in used]:
            self.notes.append(f"The model does not use these columns: {listing(unused)}.")
        values = {column.name: self._values_as(column, self.columns[name]) for name, column in used.items()}
        return pd.DataFrame(values, copy=False)

    def _values(self, cells: Cells) -> NDArray[np.float64] | pd.Categorical[str]:
        if not cells.is_numeric:
            words = self._words(cells)
            _require_categories(cells, words)
            self.notes.append(
                f"Column {cells.name!r} has {len(words.names)} categories: {listing(words.names, 10)}."
            )
            return pd.Categorical.from_codes(words.codes, pd.Index(words.names))
        if _loses_digits(numbers := cells.as_numbers()):
            cells.refuse("has more digits than a 32-bit input holds. Subtract an offset, or --ignore it")
        if _counts_rows(numbers):
            self.notes.append(f"Column {cells.name!r} counts the rows. If it is no measurement, --ignore it.")
        return numbers

    def _values_as(self, column: Column, cells: Cells) -> NDArray[np.float64] | pd.Categorical[str]:
        if cells.is_numeric and not column.categories:
            return cells.as_numbers()
        words = self._words(cells)
        known = {plain_key(category): place for place, category in enumerate(column.categories)}
        codes = np.take([known.get(plain_key(word), -1) for word in words.names], words.codes)
        cells.require(
            codes >= 0, f"is new to the model, which knows {listing(column.categories) or 'numbers'}"
        )
        return pd.Categorical.from_codes(codes, pd.Index(column.categories))

    def _words(self, cells: Cells) -> TextColumn:
        words = cells.as_words()
        if merged := listing(words.merged, 10):
            self.notes.append(f"In column {cells.name!r}, other spellings of {merged} count as the same.")
        return words


def _require_categories(cells: Cells, words: TextColumn) -> None:
    """Refuse text that hardly repeats: names, dates, or numbers with units."""
    if len(words.names) > min(_MOST_CATEGORIES, max(5, len(words.codes) / 2)):
        cells.refuse(
            f"is one of {len(words.names):,} different texts there, too many for categories. "
            "Write them as plain numbers, or leave the column out with --ignore"
        )


def _are_mere_numbers(cells: Cells, labels: TextColumn) -> bool:
    """Whether labels lose nothing as numbers. `1.1` beside `1.10` would, but not `1` beside `1.0`."""
    if np.isnan(cells.numbers).any() or cells.where(unit_of).any():
        return False
    return len(pd.unique(cells.numbers)) >= len({re.sub(r"[.,]0+$", "", name) for name in labels.names})


def _counts_rows(numbers: NDArray[np.float64]) -> bool:
    return len(numbers) > 2 and numbers[1] - numbers[0] == 1 and bool((np.diff(numbers) == 1).all())


def _are_serial_numbers(numbers: NDArray[np.float64]) -> bool:
    found = numbers[np.isfinite(numbers)]  # A row of totals has none.
    return 2 * len(found) > len(numbers) and not (found % 1).any() and len(np.unique(found)) == len(found)


def _loses_digits(numbers: NDArray[np.float64]) -> bool:
    """Whether rounding to 32 bits moves a number by more than a hundredth of the deviation."""
    low, high = numbers.min(), numbers.max()
    least_deviation = (high - low) / (2 * len(numbers)) ** 0.5
    if max(high, -low, 2.0**-126) * 2.0**-24 <= 0.01 * least_deviation:
        return False
    rounding = np.abs(numbers.astype(np.float32) - numbers).max()
    return bool(rounding > 0.01 * numbers.std() > 1e-12 * abs(numbers[0]))
