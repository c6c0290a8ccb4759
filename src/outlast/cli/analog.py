"""The options that put a model on a crossbar."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from outlast.cli.options import option
from outlast.errors import InputError

if TYPE_CHECKING:
    from outlast.crossbars.crossbar import Crossbar

_PANEL = "Crossbar"
_LEVELS = "Map the model to a crossbar whose cells have so many levels."
_SINGLE = typer.Option("--single-cells", help="One cell to a weight, not a pair.", rich_help_panel=_PANEL)


@dataclass(frozen=True)
class Analog:
    """The chip's design."""

    levels: Annotated[int | None, option(_PANEL, "N", _LEVELS)] = None
    tile: Annotated[int, option(_PANEL, "N", "The most inputs, and outputs, of a tile.")] = 256
    single_cells: Annotated[bool, _SINGLE] = False

    def crossbar(self) -> Crossbar | None:
        """The same as a Crossbar, if one was asked for."""
        from outlast.crossbars.crossbar import Crossbar

        if self.levels is None and self != Analog():
            raise InputError("--tile and --single-cells describe a crossbar, and need --levels.")
        return None if self.levels is None else Crossbar(self.levels, not self.single_cells, self.tile)
