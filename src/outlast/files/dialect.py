"""How a table is written as text, judging by its first rows.

The separator is judged by the numbers that it yields. General sniffers count fields instead, and so split
`1,5;2,5` at its commas.
"""

import csv
import io
import itertools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from outlast.errors import InputError
from outlast.files.numbers import GAPS, Marks, is_number, marked, marks_shown, unit_of
from outlast.files.words import plain_key, tidy

type Rows = list[list[str]]

SAMPLED_ROWS = 200
_SAMPLED_BYTES = 200_000
_COMMENT_MARKS = ("#", "##", "%", "//", "!")


@dataclass(frozen=True)
class Dialect:
    """The data starts after `start` rows. A column that has no name has "" among the `names`.

    `header_cells` and `row_cells` count the cells of the header, if any, and of the longest row under it.
    """

    separator: str
    marks: Marks
    start: int
    names: list[str]
    header_cells: int
    row_cells: int
    notes: tuple[str, ...]
    end: int | None = None  # The number of the first row that is left out, if any.


def find_dialect(data: bytes, path: Path, target: str | None, separators: str) -> Dialect:
    """The dialect of a file's UTF-8 `data`. A row that holds the name `target` is known to be the header."""
    sample = data[: data.find(b"\n", _SAMPLED_BYTES) + 1 or None]
    lines = [line.decode() for line in itertools.islice(io.BytesIO(sample), SAMPLED_ROWS)]
    separator, rows = _split(lines, separators)
    if not any(map(any, rows)):
        raise InputError(f"There is no table in {path}.")
    first, is_named = _top(rows, target, path)
    names, body = [tidy(name) for name in rows[first]] if is_named else [], rows[first + is_named :]
    header_cells, row_cells = (_most_cells(part, separator) for part in ([names], body))
    if header_cells == row_cells + 1 and names[0] in _COMMENT_MARKS:
        names, header_cells = names[1:], row_cells
    names += [""] * (max(map(len, body), default=0) - len(names))

    notes = [] if is_named else ["The table has no header, so its columns are called 1, 2 and so on."]
    if any(map(any, rows[:first])):
        notes.append(f"The table begins in row {first + 1}; the text above it was left out.")
    may_have_commas = separator != "," or b'"' in sample
    marks = marks_shown(marked(itertools.chain(*body) if may_have_commas else ()), separator)
    return Dialect(separator, marks, first + is_named, names, header_cells, row_cells, tuple(notes))


def _most_cells(rows: Rows, separator: str) -> int:
    """Spaces at the end of a line start no cell."""
    if separator == " ":
        return max((len(row) - (row[-1] == "") for row in rows if row), default=0)
    return max(map(len, rows), default=0)


def _split(lines: list[str], separators: str) -> tuple[str, Rows]:
    """The separator that fits best, and the rows that it gives. A tie goes to the first."""
    text = "".join(lines)
    tries = {separator: _rows(lines, separator) for separator in separators if separator in text}
    splitting = [separator for separator, rows in tries.items() if _share_split(rows) > 0.5]
    if len(splitting) > 1:
        best = max(splitting, key=lambda separator: _merit(tries[separator]))
    elif splitting:
        best = splitting[0]
    else:  # One column, then, which the best separator leaves whole.
        tries = {separator: _rows(lines, separator) for separator in separators}
        best = min(separators, key=lambda separator: (not tries[separator], _share_split(tries[separator])))
    return best, tries[best]


def _rows(lines: list[str], separator: str) -> Rows:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        return [list(map(str.strip, row)) for row in reader]
    except csv.Error:  # One endless field: not this separator.
        return []


def _share_split(rows: Rows) -> float:
    are_split = [len(row) > 1 for row in rows if any(row)]
    return sum(are_split) / max(len(are_split), 1)


def _merit(rows: Rows) -> tuple[int, float]:
    """The numbers in the last rows or, if there are none, how evenly the rows are split."""
    rows = [row for row in rows if any(row)]
    numbers = sum(is_number(cell) for row in rows[-20:] for cell in row)
    return numbers, 1 if numbers else _usual_width(rows)[1]


def _filled(row: list[str]) -> int:
    return len(row) - row.count("")


def _usual_width(rows: Rows) -> tuple[int, float]:
    """The commonest number of filled cells in a row, and the share of rows that have it."""
    widths = Counter(filter(None, map(_filled, rows)))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return width, widths[width] / max(1, widths.total())


def _top(rows: Rows, target: str | None, path: Path) -> tuple[int, bool]:
    """The table's first row, below any title, and whether that row is a header."""
    width, _ = _usual_width(rows)
    first = next(place for place, row in enumerate(rows) if _filled(row) >= width)
    is_comment = rows[first][0] in _COMMENT_MARKS and _filled(rows[first]) > width
    if is_comment or _is_header(rows, first, target, path):
        return first, True
    # Just above the first full row may lie rows with gaps, or a header that leaves a column unnamed.
    while first and _filled(rows[first - 1]) >= width / 2 and len(rows[first - 1]) >= max(2, width - 1):
        first -= 1
        if _is_header(rows, first, target, path):
            return first, True
    return first, False


def _is_header(rows: Rows, place: int, target: str | None, path: Path) -> bool:
    row, below = rows[place], [row for row in rows[place + 1 :] if any(row)]
    if all(map(_is_word, row)) or _counts_columns(row) or _names_target(row, target):
        return True
    over_numbers, over_words, words = [], [], []
    for name, *cells in itertools.zip_longest(row, *below[:50], fillvalue=""):
        if sum(map(is_number, cells)) > _filled(cells) / 2:
            over_numbers.append(name)
            # 95% over plain numbers is a name.
            if _is_word(name) or (unit_of(name) and not any(map(unit_of, cells))):
                words.append(name)
        elif name and any(cells):
            over_words.append(name)
    if not over_numbers or len(words) > len(over_numbers) / 2:
        return True
    labels_repeat = len({other[-1] for other in below}) < len(below) / 2
    is_new_label = row[-1] in over_words and not any(row[-1] in other for other in below)
    if words or (labels_repeat and is_new_label):
        raise InputError(
            f"Cannot tell whether row {place + 1} of {path}, with {(words or row)[-1]!r} among numbers, is a "
            "header or data. If it is a header, name the target with --target; if not, add one."
        )
    return False


def _is_word(cell: str) -> bool:
    return not is_number(cell) and not GAPS.fullmatch(cell)


def _counts_columns(row: list[str]) -> bool:
    """Whether this is the header 0, 1, 2 and so on, which pandas gives an array."""
    return _filled(row) > 2 and list(filter(None, row)) == [str(number) for number in range(_filled(row))]


def _names_target(row: list[str], target: str | None) -> bool:
    if target is None or target == "none" or is_number(target):
        return False
    return plain_key(target) in map(plain_key, row)
