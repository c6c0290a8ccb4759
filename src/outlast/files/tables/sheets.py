"""The columns of a text file, a workbook, a Parquet file or a DataFrame, as they are written."""

import csv
import io
from pathlib import Path

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from outlast.errors import InputError, listing
from outlast.files.tables.cells import Cells
from outlast.files.tables.delimited import first_rows, split
from outlast.files.tables.header import find_header, has_row_names
from outlast.files.tables.numbers import Notation, notation_of
from outlast.files.text import read_utf8, tidy
from outlast.memory_limits import require_memory

_SPACED = (".txt", ".data")  # In these, spaces may separate the cells.
_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".tab", *_SPACED, *_PARQUET, *_WORKBOOKS)


def read_sheet(source: Path | pd.DataFrame, target: str | None, notes: list[str]) -> tuple[list[Cells], bool]:
    """The columns, and whether a header names them. A row that holds the name `target` is the header."""
    if isinstance(source, pd.DataFrame):
        return _typed(source, "the DataFrame")
    suffix = source.suffix.lower()
    if suffix in _PARQUET:
        return _typed(_parquet(source), str(source))
    if suffix in _WORKBOOKS:
        # True numbers are written out with a point, and do not show what a comma means in a cell of text.
        return _delimited(_workbook(source, notes), "\t", str(source), target, notes, Notation(".", ","))
    require_memory(f"reading {source}", 10 * source.stat().st_size)
    separators = "\t;|, " if suffix in _SPACED else "\t;|,"
    return _delimited(read_utf8(source), separators, str(source), target, notes)


def _typed(frame: pd.DataFrame, source: str) -> tuple[list[Cells], bool]:
    rows = frame.set_axis(pd.RangeIndex(1, len(frame) + 1))
    columns = [Cells(tidy(str(name)), cells, source) for name, cells in rows.items()]
    return columns, not isinstance(frame.columns, pd.RangeIndex)


def _delimited(
    text: bytes,
    separators: str,
    source: str,
    target: str | None,
    notes: list[str],
    notation: Notation | None = None,
) -> tuple[list[Cells], bool]:
    separator, rows = first_rows(text, separators)
    if not any(map(any, rows)):
        raise InputError(f"There is no table in {source}.")
    first, names = find_header(rows, target, source)
    start = first + bool(names)
    grid = split(text, separator, start, max(map(len, [names, *rows[start:]])), source)
    if has_row_names(names, rows[start:], text, f"row {start} of {source}"):
        grid = grid.remove_column(0)
        notes.append("The header has no name for the first column, which names the rows, so it was left out.")
    if any(map(any, rows[:first])):
        notes.append(f"The table begins in row {first + 1}; the text above it was left out.")
    if not names:
        notes.append("The table has no header, so its columns are called 1, 2 and so on.")
    notation = notation or notation_of(grid, separator)
    if notation.decimal == ",":
        notes.append("Numbers are read with a decimal comma.")
    frame = grid.to_pandas().set_axis(pd.RangeIndex(start + 1, start + 1 + len(grid)))
    padded = names + [""] * (grid.num_columns - len(names))
    named = zip(padded, frame.items(), strict=True)
    return [Cells(name, cells, source, notation) for name, (_, cells) in named], bool(names)


def _parquet(path: Path) -> pd.DataFrame:
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            require_memory(f"reading {path}", 24 * file.metadata.num_rows * file.metadata.num_columns)
            frame: pd.DataFrame = file.read().to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error
    return frame


def _workbook(path: Path, notes: list[str]) -> bytes:
    """The largest visible sheet, as text with tabs."""
    require_memory(f"reading {path}", 100 * path.stat().st_size)
    try:
        with CalamineWorkbook.from_path(path) as book:
            names = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width, default=None)
    except CalamineError as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}") from error
    if sheet is None:
        return b""
    if len(names) > 1:
        notes.append(f"Of the sheets {listing(names)}, only the largest, {sheet.name}, was read.")
    require_memory(f"reading {path}", 100 * (sheet.total_height + 1) * (sheet.total_width + 1))
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
        (repr(cell).removesuffix(".0") if isinstance(cell, float) else cell for cell in row)
        for row in sheet.to_python(skip_empty_area=False)
    )
    return text.getvalue().encode()
