"""Where a table begins, and what its columns are called, judging by its first rows."""

import itertools
import statistics

from outlast.errors import InputError
from outlast.files.tables.cells import NO_NUMBER
from outlast.files.tables.delimited import Rows
from outlast.files.tables.numbers import is_number, unit_of
from outlast.files.text import plain_key, tidy

_COMMENT_MARKS = ("#", "##", "%", "//", "!")


def find_header(rows: Rows, target: str | None, source: str) -> tuple[int, list[str]]:
    """The place of the table's first row, below any title, and the names in it if it is a header."""
    filled = [len(row) - row.count("") for row in rows]
    width = max(statistics.multimode(filter(None, filled)))
    first = next(place for place, count in enumerate(filled) if count >= width)
    if rows[first][0] in _COMMENT_MARKS and filled[first] > width:
        return first, [tidy(name) for name in rows[first][1:]]
    while not _is_header(rows, first, target, source):
        # Just above the first full row may lie rows with gaps, or a header that leaves a column unnamed.
        if not first or filled[first - 1] < width / 2 or len(rows[first - 1]) < max(2, width - 1):
            if first and all(is_number(",".join(row)) for row in rows[first:] if any(row)) and width == 2:
                raise InputError(
                    f"Cannot tell whether {source} has two columns under a title or one with decimal commas. "
                    "Give each column a name, and write decimals with a point."
                )
            return first, []
        first -= 1
    return first, [tidy(name) for name in rows[first]]


def _is_header(rows: Rows, place: int, target: str | None, source: str) -> bool:
    row, below = rows[place], [row for row in rows[place + 1 :] if any(row)]
    names = list(filter(None, row))
    is_from_an_array = len(names) > 2 and names == [str(number) for number in range(len(names))]
    names_target = target and _is_word(target) and plain_key(target) in map(plain_key, row)
    if is_from_an_array or names_target or all(map(_is_word, row)):
        return True
    over_numbers = {
        # 95% over plain numbers is a name.
        index: _is_word(name) or bool(unit_of(name) and not any(map(unit_of, cells)))
        for index, (name, *cells) in enumerate(itertools.zip_longest(row, *below[:50], fillvalue=""))
        if 2 * sum(map(is_number, cells)) > len(cells) - cells.count("")
    }
    words = [row[index] for index, is_name in over_numbers.items() if is_name]
    if not over_numbers or 2 * len(words) > len(over_numbers):
        return True
    labels = {other[-1] for other in below}
    if words or (_is_word(row[-1]) and row[-1] not in labels and 2 * len(labels) < len(below)):
        raise InputError(
            f"Cannot tell whether row {place + 1} of {source}, with {(words or row)[-1]!r} among numbers, is "
            "a header or data. If it is a header, name the target with --target; if not, add one."
        )
    return False


def has_row_names(header: list[str], body: Rows, text: bytes, where: str) -> bool:
    """Whether the rows start with names that have no header, as R writes them. Other misfits are refused."""
    rows = [row for row in body if any(row)]
    if not (header and rows):
        return False
    longest, named = max(map(len, rows)), max(place for place, name in enumerate(header, 1) if name)
    if named <= longest and 2 * sum(any(row[len(header) :]) for row in rows) < len(rows):
        return False
    names = [row[0] for row in rows]
    are_quoted = f'\n"{names[0]}"'.encode() in text and len(set(names)) == len(names)
    if longest == len(header) + 1 and (are_quoted or names == [str(n + 1) for n in range(len(names))]):
        return True
    raise InputError(
        f"The header in {where} has {len(header)} cells, but the rows under it have {longest}, "
        "so it is unclear which column a name belongs to. Give each column one name."
    )


def _is_word(cell: str) -> bool:
    return not is_number(cell) and not NO_NUMBER.fullmatch(cell)
