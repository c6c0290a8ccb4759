"""Numbers as people write them, with a decimal point or a decimal comma."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

# Cells that stand for no value. `None` and `NA` can be names, so these count only among numbers.
GAPS = re.compile(r"|n\.?/?a\.?|nan|null|none|missing|[-?.–—]+|#.*|[-+]?inf(inity)?", re.IGNORECASE)
_AS_PYTHON = {".": str.maketrans("", "", " '’,"), ",": str.maketrans(",", ".", " '’.")}
# A spreadsheet writes its number formats into a CSV file: 30%, -$5, ($5), 5 €.
_UNIT = re.compile(r"[%$€£¥₹]")
_WITH_UNIT = re.compile(rf"^([-+(]?){_UNIT.pattern} *| *{_UNIT.pattern}(?=\)?$)")
_SHAPE = str.maketrans("23456789", "11111111")
_LONGEST = 60  # Characters in a number.


@dataclass(frozen=True)
class Marks:
    """A file's `decimal` mark and, if no number shows it, the `doubtful` ones that may part thousands."""

    decimal: str
    doubtful: str = ""


@cache
def _grammar(decimal: str) -> re.Pattern[str]:
    between = "[ '’" + {".": ",", ",": "."}[decimal] + "]"
    whole = rf"(?:[1-9]\d{{0,2}}(?:{between}\d{{3}})+|\d+)"
    return re.compile(rf"[-+]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?")


def as_number(cell: str, decimal: str) -> float | None:
    """The number in a cell, or None. Thousands may be set apart, and it may be a percentage or money.

    >>> as_number("1.234,5", ","), as_number("−1,234.5", "."), as_number("12,5", ".")
    (1234.5, -1234.5, None)
    >>> as_number("12,5 %", ","), as_number("($1,234.50)", ".")
    (0.125, -1234.5)
    """
    cell = cell.strip()
    if not cell.isascii():
        # Superscripts stay as they are: 10³ is not 103.
        cell = "".join(c if c.isdigit() else unicodedata.normalize("NFKC", c) for c in cell).replace("−", "-")
    if unit := unit_of(cell):
        cell = _WITH_UNIT.sub(r"\1", cell, count=1)
        cell = f"-{cell[1:-1]}" if cell.startswith("(") and cell.endswith(")") else cell
    if not _grammar(decimal).fullmatch(cell):
        return None
    number = float(cell.translate(_AS_PYTHON[decimal]))
    return float(f"{number / 100:.15g}") if unit == "%" else number


def unit_of(cell: str) -> str:
    """The sign for per cent or a currency in a cell, if there is one."""
    return found[0] if (found := _UNIT.search(cell)) else ""


def is_number(cell: str) -> bool:
    """Whether a cell is a number under either decimal mark."""
    return as_number(cell, ".") is not None or as_number(cell, ",") is not None


def marked(cells: Iterable[str]) -> Counter[str]:
    """The numbers that have a comma or a point, counted by their shape, which is all that marks depend on."""
    shapes = Counter("\0".join(cells).translate(_SHAPE).split("\0"))
    likely = (shape for shape in shapes if len(shape) < _LONGEST and ("," in shape or "." in shape))
    return Counter({shape: shapes[shape] for shape in likely if is_number(shape)})


def marks_shown(numbers: Counter[str], separator: str) -> Marks:
    """The marks that most of the `marked` numbers show. `1,234` alone shows nothing."""
    points, commas = (
        sum(count for shape, count in numbers.items() if as_number(shape, other) is None) for other in ",."
    )
    if not (points or commas):  # Where semicolons part the cells, points often part the thousands.
        return Marks(".", ",." if separator == ";" else ",")
    return Marks("," if commas > points else ".")
