"""Numbers as people write them, with a decimal point or a decimal comma."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from outlast.files.text import narrow

SAMPLED_ROWS = 200
_PLAIN = r"^[-+]?\d+(\.\d*)?([eE][-+]?\d+)?$"
_TEXT = re.compile(r"[a-df-zA-DF-Z:/]")
_UNIT = re.compile(r"[%$€£¥₹]")
_WITH_UNIT = re.compile(rf"^([-+(]?){_UNIT.pattern} *| *{_UNIT.pattern}(?=\)?$)")
_GRAMMARS = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([ '’{other}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_AS_PYTHON = {".": str.maketrans("", "", " '’,"), ",": str.maketrans(",", ".", " '’.")}
_SHAPE = str.maketrans("23456789", "11111111")


@dataclass(frozen=True)
class Notation:
    """A file's `decimal` mark and, if no number shows it, the `doubtful` marks that may part thousands."""

    decimal: str
    doubtful: str = ""

    def is_unclear(self, cell: str) -> bool:
        """Whether a number has a thousands mark, that could also be a decimal mark."""
        other = "," if self.decimal == "." else "."
        is_marked = any(mark in cell for mark in other + self.doubtful)
        return is_marked and as_number(cell, other) not in (None, as_number(cell, self.decimal))


def notation_of(grid: pa.Table, separator: str) -> Notation:
    """The decimal mark that most numbers in the first rows show, or else in all. `1,234` shows none."""
    for rows in grid[:SAMPLED_ROWS], grid:
        cells = pa.chunked_array([chunk for column in rows.columns for chunk in column.chunks], grid[0].type)
        marked = cells.filter(pc.match_substring_regex(cells, r"\d[.,]|[.,]\d")).unique().to_pylist()
        shapes = Counter(cell.translate(_SHAPE) for cell in marked)
        points, commas = (
            sum(count for shape, count in shapes.items() if is_number(shape) and as_number(shape, no) is None)
            for no in ",."
        )
        if points or commas:
            return Notation("," if commas > points else ".")
    return Notation(".", ",." if separator == ";" else ",")  # Beside semicolons, points often part thousands.


def plain_numbers(cells: pa.Array, notation: Notation) -> NDArray[np.float64]:
    """The numbers that have no unit and no thousands mark, at Arrow's speed. Other cells give NaN."""
    if notation.decimal == "," or "." in notation.doubtful:
        cells = pc.replace_substring(cells, ".", "_")
    if notation.decimal == ",":
        cells = pc.replace_substring(cells, ",", ".")
    try:
        cells[:SAMPLED_ROWS].cast(pa.float64())  # A cast that fails is slow, so text fails on a few cells.
        numbers = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        cells = pc.ascii_trim_whitespace(cells)
        numbers = pc.if_else(pc.match_substring_regex(cells, _PLAIN), cells, None).cast(pa.float64())
    return np.asarray(numbers)


def as_number(cell: str, decimal: str) -> float | None:
    """The number in a cell, or None. Thousands may be set apart, and it may be a percentage or money.

    >>> as_number("1.234,5", ","), as_number("−1,234.5", "."), as_number("12,5", ".")
    (1234.5, -1234.5, None)
    >>> as_number("12,5 %", ","), as_number("($1,234.50)", ".")
    (0.125, -1234.5)
    """
    if _TEXT.search(cell):  # Spares names and times the work below.
        return None
    cell = narrow(" ".join(cell.split())).replace("−", "-")
    if unit := unit_of(cell):
        cell = _WITH_UNIT.sub(r"\1", cell, count=1)
        cell = f"-{cell[1:-1]}" if cell.startswith("(") and cell.endswith(")") else cell
    if not _GRAMMARS[decimal].fullmatch(cell):
        return None
    number = float(cell.translate(_AS_PYTHON[decimal]))
    return float(f"{number / 100:.15g}") if unit == "%" else number


def is_number(cell: str) -> bool:
    """Whether a cell is a number under either decimal mark."""
    return as_number(cell, ".") is not None or as_number(cell, ",") is not None


def unit_of(cell: str) -> str:
    """The sign for per cent or a currency in a cell, if there is one."""
    return found[0] if (found := _UNIT.search(narrow(cell))) else ""
