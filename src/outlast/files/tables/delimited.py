"""Text split into a grid of cells."""

import csv
import io
import itertools
import statistics
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from outlast.errors import InputError
from outlast.files.tables.numbers import SAMPLED_ROWS, is_number

type Rows = list[list[str]]


def first_rows(text: bytes, separators: str) -> tuple[str, Rows]:
    """The separator that leaves the most numbers, and the first rows that it gives. A tie goes to the first.

    `csv.Sniffer` counts cells instead, and so splits `1,5;2,5` at its commas.
    """
    lines = [line.decode() for line in itertools.islice(io.BytesIO(text), SAMPLED_ROWS)]
    tries = {}
    for separator in separators:
        with suppress(csv.Error):  # One endless cell: not this separator.
            rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            tries[separator] = [[cell.strip() for cell in row] for row in rows]
    return max(tries.items(), key=lambda each: _merit(each[1]), default=(",", []))


def _merit(rows: Rows) -> tuple[bool, int, int]:
    rows = [row for row in rows if any(row)]
    widths = [len(row) for row in rows]
    if not rows:
        return True, 0, 0
    if statistics.median_low(widths) == 1:  # One column, which the best separator leaves whole.
        return False, 0, widths.count(1)
    return (
        True,
        sum(is_number(cell) for row in rows[-5:] for cell in row),
        widths.count(statistics.mode(widths)),
    )


def split(text: bytes, separator: str, skipped: int, width: int, source: str) -> pa.Table:
    """The rows below those `skipped`, empty ones too, as text. An empty cell is null."""
    schema = pa.schema((str(place), pa.large_string()) for place in range(width))
    try:
        grid = _split_even(text, separator, skipped, schema) or _split_any(text, separator, skipped, schema)
    except pd.errors.ParserError as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise InputError(f"Cannot read {source} as a table: {cause}.") from error
    for cells in grid.columns if b'"' in text else ():
        for cell in cells.filter(pc.match_substring(cells, "\n")).to_pylist():
            if cell.count(separator) >= max(1, width - 1):
                raise InputError(
                    f"A quotation mark in row {skipped + 1 + cells.index(cell).as_py()} of {source} is not "
                    "closed there, and what follows it looks like more rows. Close it or remove it."
                )
    return grid


def _split_even(text: bytes, separator: str, skipped: int, schema: pa.Schema) -> pa.Table | None:
    """Far faster than pandas, but not for short rows, spaces before quotes or a header of several lines."""
    has_quotes, above = b'"' in text, itertools.islice(io.BytesIO(text), skipped)
    if has_quotes and (b' "' in text or any(line.count(b'"') % 2 for line in above)):
        return None
    with suppress(pa.ArrowInvalid):
        return pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(skip_rows=skipped, column_names=schema.names, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=has_quotes, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=schema, null_values=[""], strings_can_be_null=True),
        )
    return None


def _split_any(text: bytes, separator: str, skipped: int, schema: pa.Schema) -> pa.Table:
    cells = pd.read_csv(
        io.BytesIO(text),
        sep=separator,
        names=schema.names,
        skiprows=skipped,
        dtype=str,
        na_values=[""],
        keep_default_na=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
    )
    return pa.Table.from_pandas(cells, schema, preserve_index=False, nthreads=1).replace_schema_metadata()
