"""One column of a table, as numbers or as categories. A cell of no use is refused by row and column."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from outlast.errors import InputError
from outlast.files.tables.numbers import Notation, as_number, is_number, plain_numbers, unit_of
from outlast.files.text import TextColumn

type Mask = NDArray[np.bool_]

MISSING = re.compile(r"|NA|<NA>|\?|#(DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?)|(?i:#?n/a|n\.a\.?|nan|null)")
NO_NUMBER = re.compile(rf"{MISSING.pattern}|(?i:na|none|missing|[-.–—]+|#+|[-+]?inf(inity)?)")
_NUMERIC = ("floating", "integer", "mixed-integer-float", "decimal")
_MOST_TIERS, _FEWEST_NAMED = 20, 4
_LARGEST = float(np.finfo(np.float32).max)
_ADVICE = "Fill it in, or leave out such rows with --drop-incomplete, or the column with --ignore"


@dataclass(frozen=True, eq=False)
class Cells:
    """A column as it is `written`, indexed by row number. Without a `notation`, text is never a number."""

    name: str
    written: pd.Series[Any]
    source: str
    notation: Notation | None = None

    def take(self, rows: Mask) -> Cells:
        return replace(self, written=self.written[rows])

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """Each cell's number, or NaN."""
        if self.notation is None or self._is_plain.all():
            return self._plain
        decimal = self.notation.decimal
        return self._each(lambda cell: as_number(cell, decimal), self._plain.copy())

    def where(self, test: Callable[[str], object]) -> Mask:
        """The cells whose text passes a test. Plain numbers are not tried."""
        return self._each(lambda cell: bool(test(cell)), np.zeros(len(self.written), bool))

    @cached_property
    def is_empty(self) -> Mask:
        return self.where(lambda cell: not cell)

    @cached_property
    def is_missing(self) -> Mask:
        """Which cells are empty or say so. Among numbers, more words do, such as `none`."""
        return self.where((NO_NUMBER if self.is_numeric else MISSING).fullmatch)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether over a quarter of the cells are numbers, and the column is no list of price tiers."""
        if self.notation is None or self._is_plain.all():
            return bool(self._is_plain.any())
        is_figure = self._is_plain | self.where(is_number)
        if len(self._others[1]) <= _MOST_TIERS and self.where(unit_of)[is_figure].all():
            is_named = ~is_figure & ~self.where(MISSING.fullmatch)
            return bool(is_figure.any() and is_named.sum() < _FEWEST_NAMED)
        return bool(is_figure.any() and 4 * is_figure.sum() > (~self.where(NO_NUMBER.fullmatch)).sum())

    def as_numbers(self) -> NDArray[np.float64]:
        """The column as numbers that fit in 32 bits."""
        if not self._is_plain.all():
            self.require_values(self.is_missing)
            self._require_one_notation()
        self.require(np.abs(self.numbers) <= _LARGEST, "is not a finite 32-bit number")
        return self.numbers

    def as_words(self) -> TextColumn:
        """The column as names."""
        self.require_values(self.is_empty)
        if not (
            self.is_numeric or isinstance(self.written.iloc[0], str | int | float | np.bool_ | np.number)
        ):
            self.refuse("is neither a number nor text. Leave the column out with --ignore")
        codes, spellings = _distinct(self.written) if self._is_plain.any() else self._others
        if all(cell.lower() in ("true", "false") for cell in spellings):
            spellings = [cell.title() for cell in spellings]
        return TextColumn.of(codes, spellings)

    def require_values(self, is_missing: Mask) -> None:
        self.require(~self.is_empty, f"is empty. {_ADVICE}")
        self.require(~is_missing, f"stands for a missing value. {_ADVICE}")

    def require(self, is_fine: Mask, fault: str) -> None:
        """Refuse the first cell that is not fine."""
        if not is_fine.all():
            self.refuse(fault, int(is_fine.argmin()), others=int((~is_fine).sum()) - 1)

    def refuse(self, fault: str, place: int = 0, others: int = 0) -> NoReturn:
        """Say what is wrong with the cell at this place."""
        shown = "the cell" if self.is_empty[place] else repr(str(self.written.iloc[place]).strip()[:60])
        row, more = self.written.index[place], f" (and {others:,} more)" if others else ""
        raise InputError(f"{self.source}, row {row}{more}, column {self.name!r}: {shown} {fault}.")

    def _require_one_notation(self) -> None:
        assert self.notation is not None
        numbers, mark = self.numbers, "point" if self.notation.decimal == "." else "comma"
        self.require(~np.isnan(numbers), f"is not a number with a decimal {mark}")
        units = self._each(unit_of, np.full(len(numbers), ""))
        if (units != "").any() and numbers.any():  # Zero is the same in any unit.
            usual = pd.Series(units[numbers != 0]).mode()[0]
            self.require((units == usual) | (numbers == 0), "is in another unit than others in that column")
        either_way = self.where(self.notation.is_unclear)
        others = np.abs(numbers[~either_way])
        if self.notation.doubtful or ((others % 1).any() and others.max() < 100):
            advice = "Save the numbers without thousands marks, or with four decimals"
            self.require(~either_way, f"has a mark that may be for thousands or decimals. {advice}")

    @cached_property
    def _plain(self) -> NDArray[np.float64]:
        """The numbers that a library reads, with NaN for the other cells."""
        if self.notation is not None:
            return plain_numbers(pa.array(self.written.array), self.notation)
        if pd.api.types.infer_dtype(self.written) in _NUMERIC:
            return self.written.to_numpy(np.float64, na_value=np.nan)
        return np.full(len(self.written), np.nan)

    @cached_property
    def _is_plain(self) -> Mask:
        return np.isfinite(self._plain)

    @cached_property
    def _others(self) -> tuple[NDArray[np.intp], list[str]]:
        return _distinct(self.written[~self._is_plain] if self._is_plain.any() else self.written)

    def _each[T: np.generic](self, function: Callable[[str], object], out: NDArray[T]) -> NDArray[T]:
        """Fill `out` for the cells that are not plain numbers, with one call for each different text."""
        if not self._is_plain.all():
            codes, texts = self._others
            out[~self._is_plain] = np.array([function(cell) for cell in texts], out.dtype)[codes]
        return out


def _distinct(cells: pd.Series[Any]) -> tuple[NDArray[np.intp], list[str]]:
    """Each row's place among the different cells, and those as text."""
    try:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    except TypeError, pa.ArrowNotImplementedError:  # Lists and the like cannot be hashed.
        return np.zeros(len(cells), np.intp), [str(cells.iloc[0])]
    return codes, [
        "" if gap else str(cell).strip() for cell, gap in zip(distinct.tolist(), distinct.isna(), strict=True)
    ]
