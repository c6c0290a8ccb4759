"""Weights on a crossbar, some of whose cells are stuck: their places, signs and gains."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outlast.crossbars.tiles import Tiles
from outlast.faults.records import Hits
from outlast.faults.sites import Site
from outlast.hardening.compensation.holder import Holder, read_back
from outlast.hardening.compensation.products import Product
from outlast.hardening.compensation.routing import routes
from outlast.hardening.compensation.solver import Memory, write_nearest

_CLIPS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 1.0)  # As shares of an output's largest weight.
_UNAVOIDED = 0.3  # About the share of their harm that weights pinned far from 0 still do after routing.


class InCells(Holder):
    """A crossbar. Until it is solved, the model computes with its clean weight."""

    def __init__(self, site: Site, hits: Hits, tiles: Tiles, reroutes: bool) -> None:
        super().__init__(site, hits, tiles.clean().contiguous())
        self.tiles, self._reroutes = tiles, reroutes

    def is_covered_by(self, products: Sequence[Product]) -> bool:
        return super().is_covered_by(products) and all(map(self._outputs, products))

    def memory(self, product: Product) -> Memory:
        outputs = self._outputs(product)
        assert outputs is not None
        return self._cells(outputs)

    def write_nearest(self) -> None:
        matrix = self.tiles.as_matrix(self.stored).float()
        write_nearest(self._cells(slice(0, matrix.shape[1])), matrix[None])
        self.show()

    def show(self) -> None:
        self.stored.copy_(self.tiles())

    def finish(self, clean: Tensor) -> None:
        self.tiles.round()
        self.tiles.remember(clean)

    def _outputs(self, product: Product) -> slice | None:
        """The whole groups of outputs that a product computes, if that is what it does."""
        tiles, index = self.tiles, product.index(self.stored).transpose(0, 1).flatten(1)
        places = tiles.as_matrix(torch.arange(self.stored.numel()).view(tiles.shape))
        width, in_group = index.shape[1], places.shape[1] // tiles.groups
        spans = (slice(start, start + width) for start in range(0, places.shape[1], in_group))
        fitting = (each for each in spans if width % in_group == 0 and torch.equal(places[:, each], index))
        return next(fitting, None)

    def _cells(self, outputs: slice) -> _Cells:
        read = read_back(self.site, self.hits, -1).float()  # A sound cell keeps this pattern, which is NaN.
        read = read.clamp(0, 1)
        return _Cells(self.tiles, read.nan_to_num(0), read.nan_to_num(1), outputs, self._reroutes)


class _Cells(Memory):
    """Some `outputs` of a crossbar whose cells each lie between `least` and `most`."""

    def __init__(self, tiles: Tiles, least: Tensor, most: Tensor, outputs: slice, reroutes: bool) -> None:
        self._tiles, self._least, self._outputs, self._reroutes = tiles, least, outputs, reroutes
        self._low, self._high = tiles.held(least, most), tiles.held(most, least)

    def arrange(self, wanted: Tensor, harm: Tensor) -> None:
        tiles, outputs = self._tiles, self._outputs
        self._harm, self._gain = harm, self._first_gain(wanted, harm)
        if self._reroutes:
            shares = _as_matrix(wanted / (self._gain * tiles.reach))
            self._route(shares, _as_matrix((harm * self._gain**2).expand_as(wanted)))
        self._places, self._signs = (each[:, outputs] for each in tiles.placement())
        one, other = (end.take(self._places) * self._signs for end in (self._low, self._high))
        self._ends = [_in_groups(end, len(wanted)) for end in (one.minimum(other), one.maximum(other))]

    def bounds(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        # A Newton step for each gain: clipped weights pull it up, and pinned ones and rounding pull it down.
        shares = wanted / self._gain
        ends = shares.clamp(*self._ends)
        ends *= ends != shares
        rounding = self._harm.sum(1, keepdim=True) / (12 * (self._tiles.levels - 1) ** 2)
        best = self._harm.mT @ (ends * wanted) / (self._harm.mT @ ends.square_() + rounding)
        self._gain = best.clamp(min=0.8 * self._gain)
        self.step = self._gain / (self._tiles.levels - 1)
        return self._ends[0] * self._gain, self._ends[1] * self._gain

    def write(self, weights: Tensor) -> None:
        values = _as_matrix(weights / self._gain) * self._signs
        by_place = torch.empty_like(self._low).put_(self._places, values)
        self._tiles.write(by_place[:, self._outputs], self._least, self._outputs)
        self._tiles.gain.data[self._outputs] = self._gain.flatten()

    def _first_gain(self, wanted: Tensor, harm: Tensor) -> Tensor:
        """For each output, the gain with the least expected harm, wherever its weights come to lie."""
        tiles, sizes = self._tiles, wanted.abs()
        pinned = (self._low.relu() + self._high.clamp(max=0)).square().mean()
        noise = (1 / (12 * (tiles.levels - 1) ** 2) + _UNAVOIDED * pinned) * harm.sum(1, keepdim=True)
        peaks = sizes.amax(1, keepdim=True).clamp(min=1e-12) / tiles.reach
        gains = [clip * peaks for clip in _CLIPS]
        costs = [harm.mT @ (sizes - gain * tiles.reach).relu_().square_() + noise * gain**2 for gain in gains]
        return torch.stack(gains).gather(0, torch.stack(costs).argmin(0, keepdim=True))[0]

    def _route(self, shares: Tensor, harm: Tensor) -> None:
        tiles, first = self._tiles, self._outputs.start
        for down, across, inputs, outputs in tiles.spans():
            if first <= outputs.start < self._outputs.stop:
                own = inputs, slice(outputs.start - first, outputs.stop - first)
                ends = torch.stack([self._high[inputs, outputs], -self._low[inputs, outputs]])
                rows, columns, flipped = routes(shares[own], harm[own], (2 / tiles.reach * ends).round_())
                tiles.rows[inputs, across], tiles.columns[down, outputs] = rows, columns
                tiles.flipped[down, outputs] = flipped


def _as_matrix(weights: Tensor) -> Tensor:
    return weights.transpose(0, 1).flatten(1)


def _in_groups(matrix: Tensor, groups: int) -> Tensor:
    return torch.unflatten(matrix, 1, (groups, -1)).transpose(0, 1).contiguous()
