"""The cells of a CSV or TSV file, a workbook or a Parquet file."""

import csv
import glob
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from outlast.capacity import require_memory
from outlast.errors import InputError, listing
from outlast.files.cells import Cells
from outlast.files.dialect import SAMPLED_ROWS, Dialect, find_dialect
from outlast.files.numbers import Marks, as_number, marked, marks_shown
from outlast.files.suffixes import PARQUET, SPACED, WORKBOOKS
from outlast.files.words import read_utf8, tidy

_LARGE_BYTES = 2**20
_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal")


@dataclass(frozen=True)
class Sheet:
    """Cells indexed by row number as a spreadsheet shows it, and their columns' names."""

    cells: pd.DataFrame
    names: list[str]
    path: Path
    marks: Marks | None  # None where the file gives its columns types, so that text is never a number.
    is_named: bool = True
    notes: tuple[str, ...] = ()

    @cached_property
    def columns(self) -> list[Cells]:
        """A column with no name is called by its number."""
        named = enumerate(zip(self.names, self.cells.items(), strict=True), 1)
        return [Cells(own, name or str(place), self.path, self.marks) for place, (name, (_, own)) in named]


def read_sheet(path: Path | pd.DataFrame, target: str | None, end: int | None = None) -> Sheet:
    """The table above row `end`. A row that holds the name `target` is known to be its header."""
    if isinstance(path, pd.DataFrame):
        return _typed(path, Path("the DataFrame"), end)
    if path.suffix.lower() in PARQUET:
        return _typed(_parquet(path), path, end)
    if path.suffix.lower() in WORKBOOKS:
        return _workbook(path, target, end)
    require_memory(str(path), 10 * path.stat().st_size)
    separators = "\t;|, " if path.suffix.lower() in SPACED else "\t;|,"
    data = read_utf8(path)
    is_as_stored = data.isascii() and len(data) == path.stat().st_size
    return _delimited(data, path, target, separators, end, is_as_stored)


def _typed(frame: pd.DataFrame, path: Path, end: int | None) -> Sheet:
    """A table whose columns have types of their own."""
    frame = frame if end is None else frame.iloc[: end - 1]
    cells = frame.set_axis(pd.RangeIndex(1, len(frame) + 1)).set_axis(range(frame.shape[1]), axis=1)
    for place, column in cells.items():
        # Numbers with a gap among them may be held as objects.
        if column.dtype == object and pd.api.types.infer_dtype(column) in _NUMBERS:
            cells[place] = pd.to_numeric(column).astype(float)
    names = [tidy(str(name)) for name in frame.columns]
    return Sheet(cells, names, path, marks=None, is_named=not isinstance(frame.columns, pd.RangeIndex))


def _parquet(path: Path) -> pd.DataFrame:
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        try:
            table = connection.read_parquet(glob.escape(str(path.resolve())), hive_partitioning=False)
            rows, columns = table.shape
            require_memory(str(path), 24 * rows * columns)
            cells: pd.DataFrame = table.df()
        except duckdb.Error as error:
            raise InputError(f"Cannot read {path} as Parquet: {str(error).splitlines()[0]}") from error
    return cells.rename(columns={"__index_level_0__": ""})


def _workbook(path: Path, target: str | None, end: int | None) -> Sheet:
    """The largest visible sheet, by way of text, where titles and headers are found."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    require_memory(str(path), 100 * path.stat().st_size)
    try:
        with CalamineWorkbook.from_path(path) as book:
            names = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            found = max(sheets, key=lambda sheet: sheet.height * sheet.width, default=None)
    except CalamineError as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}") from error
    if found is None:
        raise InputError(f"There is no table in {path}.")
    require_memory(str(path), 100 * (found.total_height + 1) * (found.total_width + 1))
    text = io.StringIO()
    rows = found.to_python(skip_empty_area=False)
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(map(_as_shown, row) for row in rows)
    sheet = _delimited(text.getvalue().encode(), path, target, "\t", end)
    if sheet.marks == Marks(","):  # The true numbers beside them were written with a point.
        raise InputError(f"{path} holds numbers as text with a decimal comma. Convert them to numbers.")
    # Nor do true numbers show what a comma means in a cell of text.
    typed = marks_shown(marked(cell for row in rows for cell in row if isinstance(cell, str)), "\t")
    sheet = replace(sheet, marks=Marks(".", "" if typed == Marks(".") else ","))
    note = f"Of the sheets {listing(names)}, only the largest, {found.name}, was read."
    return replace(sheet, notes=(note, *sheet.notes)) if len(names) > 1 else sheet


def _as_shown(cell: Any) -> Any:
    """A workbook holds every number as a float."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell


def _delimited(
    data: bytes, path: Path, target: str | None, separators: str, end: int | None, is_as_stored: bool = False
) -> Sheet:
    dialect = replace(find_dialect(data, path, target, separators), end=end)
    try:
        cells = None
        if len(data) > _LARGE_BYTES and end is None:  # Given a path, pandas may parse on all cores.
            cells = _in_pieces(data, path if is_as_stored else data, dialect)
        if cells is None:
            cells = _parse(data, dialect, low_memory=False)
    except pd.errors.ParserError as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise InputError(f"Cannot read {path} as a table: {cause}.") from error
    sheet = _sheet(cells, dialect, data, path)
    if _may_show_other_marks(sheet.columns, dialect.marks):
        sheet = _sheet(*_by_all_rows(data, dialect), data, path)
    return sheet


def _sheet(cells: pd.DataFrame, dialect: Dialect, data: bytes, path: Path) -> Sheet:
    cells.index = pd.RangeIndex(dialect.start + 1, dialect.start + 1 + len(cells))
    if b'"' in data:
        _require_closed_quotes(cells, dialect.separator, path)
    notes = dialect.notes + ("Numbers are read with a decimal comma.",) * (dialect.marks.decimal == ",")
    sheet = Sheet(cells, dialect.names, path, dialect.marks, dialect.header_cells > 0, notes)
    if sheet.columns[0].empty().any():
        sheet = replace(sheet, cells=cells.dropna(how="all"))
    if dialect.header_cells in (0, dialect.row_cells) or sheet.cells.empty:
        return sheet
    return _lined_up(sheet, dialect, data, path)


def _may_show_other_marks(columns: list[Cells], marks: Marks) -> bool:
    """Whether the whole file may show other marks than its first rows do."""
    if "." in marks.doubtful and any(cells.kind == "f" for cells in columns):
        return True
    texts = (text for cells in columns if cells.kind == "O" for text in cells.spellings)
    other = "," if marks.decimal == "." else "."
    return any(as_number(shape, other) is not None for shape in marked(texts))


def _by_all_rows(data: bytes, dialect: Dialect) -> tuple[pd.DataFrame, Dialect]:
    """The cells and their dialect, with the marks that all the numbers show."""
    written = _parse(data, dialect, dtype=object, low_memory=False)
    numbers = {place: marked(written[place].dropna()) for place in written}
    marks = marks_shown(sum(numbers.values(), Counter[str]()), dialect.separator)
    dialect = replace(dialect, marks=marks)
    cells = _parse(data, dialect, low_memory=False)
    if "." in marks.doubtful:  # As text, such numbers are refused if their column is used.
        for place in filter(numbers.get, written):
            cells[place] = written[place]
    return cells, dialect


def _lined_up(sheet: Sheet, dialect: Dialect, data: bytes, path: Path) -> Sheet:
    """The sheet under a header of another length than its rows, if it is plain which name is whose."""
    cells, count = sheet.cells, dialect.header_cells
    nameless = [place for place in range(count, cells.shape[1]) if cells[place].notna().mean() >= 0.5]
    spare = [place for place in range(dialect.row_cells, count) if sheet.names[place]]
    if not nameless and all(cells[place].notna().any() for place in spare):
        return sheet
    # R writes no name over its row names, which it quotes or counts from 1.
    is_quoted = data.startswith(b'"', _first_cell(data, dialect))
    counts_rows = np.array_equal(cells[0], np.arange(len(cells)) + 1)
    if nameless == [count] and (counts_rows or (is_quoted and cells[0].is_unique)):
        note = "The header has no name for the first column, which only names the rows, so it was left out."
        return replace(sheet, cells=cells.iloc[:, 1:], names=sheet.names[:-1], notes=(*sheet.notes, note))
    raise InputError(
        f"The header in row {dialect.start} of {path} has {count} cells, but the rows under it have "
        f"{dialect.row_cells}, so it is unclear which column a name belongs to. Give each column one name."
    )


def _parse(source: bytes | Path, dialect: Dialect, has_spaces: bool = True, **options: Any) -> pd.DataFrame:
    file: Any = _Undecoded(source) if isinstance(source, bytes) else source.resolve()
    if dialect.end is not None:
        options["nrows"] = dialect.end - 1 - dialect.start
    cells: pd.DataFrame = pd.read_csv(
        file,
        sep=dialect.separator,
        decimal=dialect.marks.decimal,
        names=range(len(dialect.names)),
        skiprows=dialect.start,
        skipinitialspace=has_spaces,
        skip_blank_lines=False,
        keep_default_na=False,
        na_values=[""],
        compression=None,
        **options,
    )
    return cells


class _Undecoded:
    """Bytes as a file. pandas would decode a BytesIO, only to encode it again for its parser."""

    def __init__(self, data: bytes) -> None:
        self._file = io.BytesIO(data)
        self.read = self._file.read

    def __iter__(self) -> Iterator[bytes]:
        return self._file


def _in_pieces(data: bytes, source: bytes | Path, dialect: Dialect) -> pd.DataFrame | None:
    """The cells by a quicker way, if none is empty and each column keeps the type of its first rows."""
    if not _is_rectangular(data, dialect):  # pandas 2 cuts a row that is too long if it starts a piece.
        return None
    first = _parse(data, dialect, nrows=SAMPLED_ROWS, low_memory=False)
    types = {name: own if own.kind in "iuf" else "category" for name, own in first.dtypes.items()}
    try:
        has_spaces = data.find(b" ", _first_cell(data, dialect)) >= 0
        cells = _parse(source, dialect, has_spaces, dtype=types, na_filter=False)
    except ValueError, TypeError, OverflowError:
        return None
    texts = cells.select_dtypes("category")
    return None if any("" in texts[name].cat.categories for name in texts) else cells


def _first_cell(data: bytes, dialect: Dialect) -> int:
    """The byte at which the rows of data begin."""
    file = io.BytesIO(data)
    for _ in range(dialect.start):
        file.readline()
    return file.tell()


def _is_rectangular(data: bytes, dialect: Dialect) -> bool:
    """Whether the separators are as many as the lines of data call for."""
    body = np.frombuffer(data, np.uint8, offset=_first_cell(data, dialect))
    separators, lines = 0, int(not data.endswith(b"\n"))
    for piece in np.split(body, range(0, len(body), 2**18)):  # Each stays in the cache.
        separators += int(np.count_nonzero(piece == ord(dialect.separator)))
        lines += int(np.count_nonzero(piece == ord("\n")))
    return separators == lines * (len(dialect.names) - 1)


def _require_closed_quotes(cells: pd.DataFrame, separator: str, path: Path) -> None:
    """A stray quotation mark swallows the rows up to the next one."""
    for column in (cells[name] for name in cells if cells[name].dtype.kind == "O"):
        for cell in column.dropna().unique():
            if isinstance(cell, str) and "\n" in cell and cell.count(separator) >= max(1, cells.shape[1] - 1):
                raise InputError(
                    f"A quotation mark in row {column.index[column == cell][0]} of {path} is not closed "
                    "there, and what follows it looks like more rows. Close it or remove it."
                )
