"""One weight matrix on a chip: its cells, and the digital settings that route and scale their sums."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from outlast.faults.formats import NumberFormat
from outlast.faults.sites import Sites, register_sites


@dataclass(frozen=True)
class Conductances(NumberFormat):
    """Shares of a cell's full conductance, which are written as one of so many evenly spaced `levels`."""

    levels: int = 2

    @property
    def is_native(self) -> bool:
        return True


class Tiles(nn.Module):
    """Calling it gives the weight that the cells stand for.

    `cells` has a row for each input, and a column for each output, or two side by side: plus and minus.
    Within its tile, an input is sent to the row that `rows` names. An output is taken from the column that
    `columns` names, negated if `flipped`, summed over the tiles, and multiplied by its `gain`.
    """

    rows: Tensor  # [inputs, tiles across]
    columns: Tensor  # [tiles down, outputs]
    flipped: Tensor

    def __init__(
        self, weight: Tensor, levels: int, differential: bool, tile: int, groups: int, transposed: bool
    ) -> None:
        super().__init__()
        self.levels, self.differential, self.tile = levels, differential, tile
        self.shape, self.groups, self.transposed = weight.shape, groups, transposed
        matrix = self.as_matrix(weight.detach()).float()
        (inputs, outputs), device = matrix.shape, weight.device
        self.cells = nn.Parameter(matrix.new_zeros(inputs, outputs * (1 + differential)))
        self.gain = nn.Parameter((matrix.abs().amax(0) / self.reach).to(weight.dtype))

        down, across = -(inputs // -tile), groups * -(outputs // groups // -tile)
        offset = torch.uint8 if tile <= 256 else torch.int16
        rows = torch.arange(inputs, device=device) % tile
        columns = torch.arange(outputs, device=device) % (outputs // groups) % tile
        self.register_buffer("rows", rows.to(offset)[:, None].repeat(1, across))
        self.register_buffer("columns", columns.to(offset).repeat(down, 1))
        self.register_buffer("flipped", torch.zeros_like(self.columns, dtype=torch.bool))
        self.write((matrix / self.gain.detach()).nan_to_num())
        self.round()
        self.remember(weight)

    @property
    def reach(self) -> float:
        """The largest weight that sound cells can hold, at a gain of 1."""
        return 1 if self.differential else 0.5

    def forward(self) -> Tensor:
        """The weight, in the shape that its layer expects."""
        cells = self.cells.clamp(0, 1)
        places, signs = self.placement()
        matrix = self.held(cells, cells).flatten()[places] * signs * self.gain
        return self.as_weight(matrix).to(self.gain.dtype)

    def held(self, added: Tensor, subtracted: Tensor) -> Tensor:
        """What lies at each place, with the plus cells as in `added` and the minus cells in `subtracted`."""
        return added[:, ::2] - subtracted[:, 1::2] if self.differential else added - 0.5

    def placement(self) -> tuple[Tensor, Tensor]:
        """For each weight of the matrix, its row-major place on the chip, and its sign there."""
        inputs, outputs = len(self.rows), len(self.gain)
        down, top, height = self._tiling(inputs, inputs)
        across, left, width = self._tiling(outputs, outputs // self.groups)
        rows = top[:, None] + self.rows % height[:, None]  # An upset offset wraps around within its tile.
        columns = left + self.columns % width
        places = (rows * outputs).index_select(1, across) + columns.index_select(0, down)
        return places, (1 - 2 * self.flipped.to(self.gain.dtype)).index_select(0, down)

    def spans(self) -> Iterator[tuple[int, int, slice, slice]]:
        """Each tile's number down and across, its inputs and its outputs. No tile serves two groups."""
        tile, each = self.tile, len(self.gain) // self.groups
        lefts = [
            (left, end)
            for end in range(each, len(self.gain) + 1, each)
            for left in range(end - each, end, tile)
        ]
        for down, top in enumerate(range(0, len(self.rows), tile)):
            for across, (left, end) in enumerate(lefts):
                yield down, across, slice(top, top + tile), slice(left, min(left + tile, end))

    @torch.no_grad()
    def write(self, values: Tensor, least: Tensor | None = None, outputs: slice = slice(None)) -> None:
        """Hold these values, by place, in as little conductance as the `least` of each cell allows."""
        if not self.differential:
            self.cells[:, outputs] = values + 0.5
            return
        pairs = self.cells.unflatten(1, (-1, 2))[:, outputs]
        floor = torch.zeros_like(pairs) if least is None else least.unflatten(1, (-1, 2))[:, outputs]
        minus = torch.maximum(floor[..., 1], floor[..., 0] - values)
        pairs[..., 0], pairs[..., 1] = minus + values, minus

    @torch.no_grad()
    def round(self) -> None:
        """Give each cell the nearest level that can be written."""
        self.cells.clamp_(0, 1).mul_(self.levels - 1).round_().div_(self.levels - 1)

    @torch.no_grad()
    def remember(self, weight: Tensor) -> None:
        """Keep the clean weight, off the chip. It is kept as a difference, so that it follows training."""
        self.remainder = weight - self()

    @torch.no_grad()
    def clean(self) -> Tensor:
        """The weight as it was before it was rounded to levels, or changed to suit a chip's faults."""
        weight: Tensor = self()
        return torch.add(weight, self.remainder.to(weight))

    def as_matrix(self, weight: Tensor) -> Tensor:
        """A layer's weight as `[inputs, outputs]`."""
        if self.transposed:
            weight = weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        return weight.flatten(1).T

    def as_weight(self, matrix: Tensor) -> Tensor:
        """The inverse of `as_matrix`."""
        if not self.transposed:
            return matrix.T.reshape(self.shape)
        return matrix.T.reshape(self.groups, self.shape[1], -1, *self.shape[2:]).transpose(1, 2).flatten(0, 1)

    def extra_repr(self) -> str:
        """Its size and its kind of cell."""
        return f"{len(self.cells)} × {self.cells.shape[1]} cells of {self.levels} levels, tile={self.tile}"

    def _tiling(self, lines: int, in_group: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each line, the number of its tile, that tile's first line, and how many lines it has."""
        line = torch.arange(lines, device=self.gain.device)
        within = line % in_group
        number = line // in_group * -(in_group // -self.tile) + within // self.tile
        offset = within % self.tile
        return number, line - offset, (in_group - within + offset).clamp(max=self.tile)


@register_sites(Tiles)
def _cells(tiles: Tiles, sites: Sites) -> Sites:
    levels, cells = tiles.levels, sites["cells"]
    number = Conductances(f"{levels} levels", cells.tensor.dtype, (levels - 1).bit_length(), levels=levels)
    routes = {name: replace(sites[name], kind="buffer") for name in ("rows", "columns")}
    return sites | routes | {"cells": replace(cells, kind="cell", format=number)}
