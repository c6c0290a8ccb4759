"""A schedule on disk: CSV under a few lines that give its format, its checksum and its masks' shapes."""

import csv
import io
import json
from pathlib import Path

import pandas as pd

from outlast.checksums import checksum
from outlast.errors import InputError
from outlast.faults.frames import lists_failures
from outlast.faults.schedule import Shapes
from outlast.jobs.atomic import write_atomically

_SIGNATURE, _CHECKSUM, _SHAPES = "# outlast schedule, format ", "# checksum ", "# masks "
_VERSIONS = "1", "2", "3"


def write_schedule(path: Path, table: pd.DataFrame, shapes: Shapes) -> None:
    """Write the newest format, whole or not at all."""
    masks = f"{_SHAPES}{json.dumps(shapes)}\n" if shapes else ""
    body = masks + table.to_csv(index=False, lineterminator="\n")
    write_atomically(path, f"{_SIGNATURE}{_VERSIONS[-1]}\n{_CHECKSUM}{checksum(body)}\n{body}".encode())


def read_schedule(path: Path) -> tuple[pd.DataFrame, Shapes]:
    """The table, as text, and the shapes. A file with no checksum is old or edited, and is taken as it is."""
    version, text = _take(_SIGNATURE, path.read_text("utf-8-sig", "replace"))
    if version is None and not lists_failures(text.partition("\n")[0].replace('"', "").split(",")):
        raise InputError(
            f"{path} is not a saved schedule. A fault map needs the columns tensor, index and fault or, for "
            "a crossbar, layer, row, column and stuck."
        )
    if version not in (None, *_VERSIONS):
        raise InputError(f"{path} has format {version}; this Outlast reads 1 to {_VERSIONS[-1]}. Upgrade it.")
    stated, text = _take(_CHECKSUM, text)
    if stated is not None and stated != checksum(text):
        raise InputError(
            f"{path} does not match its checksum: it is damaged, or was edited. "
            f"If you edited it, delete its second line, which begins with {_CHECKSUM.strip()!r}."
        )
    masks, text = _take(_SHAPES, text)
    try:
        shapes = tuple((name, tuple(shape)) for name, shape in json.loads(masks or "[]"))
        return pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False), shapes
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _take(label: str, text: str) -> tuple[str | None, str]:
    """What follows a label on the first line, and the other lines; or None, and all of them."""
    line, _, rest = text.lstrip("\n").partition("\n")
    if not line.lstrip('"').startswith(label):
        return None, text
    # A spreadsheet splits the line into cells, quotes some, and adds empty ones.
    return ",".join(next(csv.reader([line]))).removeprefix(label).rstrip(", "), rest
