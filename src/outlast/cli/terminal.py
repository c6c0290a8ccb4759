"""Printing. Names from the user's files stay text, and cannot steer the terminal."""

import re
import sys
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from outlast.report.result import Result


def tell(message: str) -> None:
    """Print a note on standard error."""
    typer.echo(_printable(message), err=True)


def show(result: Result) -> None:
    """Print a result's conclusion and its main table."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from outlast.report.page import text_rows

    headings, rows = text_rows(result.overview())
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for place, heading in enumerate(headings):
        table.add_column(_printable(heading), justify="right" if place else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_printable, row))
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(_printable(result.conclusion()), soft_wrap=not console.is_terminal)
    if not console.is_terminal:  # A log or a pipe has no width to fold the table into.
        console.width = 1000
    console.print(table)


def _printable(text: str) -> str:
    """Text with its control characters spelled out, and those that the terminal cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
