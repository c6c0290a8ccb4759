"""A stored tensor with its faults, and the memory that it offers each product."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from outlast.crossbars.tiles import Tiles
from outlast.faults.records import Hits
from outlast.faults.sites import Site
from outlast.hardening.compensation.cells import Cells
from outlast.hardening.compensation.products import Product
from outlast.hardening.compensation.solver import Memory, write_nearest
from outlast.hardening.compensation.words import Stuck, Words, read_back


class Holder(ABC):
    """A site with its lasting `hits`. The model computes with `stored`."""

    def __init__(self, site: Site, hits: Hits, stored: Tensor) -> None:
        self.site, self.hits, self.stored = site, hits, stored
        self.is_weight = site.kind in ("weight", "cell")

    def is_covered_by(self, products: Sequence[Product]) -> bool:
        """Whether these products use each number once, so that each can be solved by itself."""
        used = torch.cat([product.index(self.stored).flatten() for product in products])
        return bool((used.bincount(minlength=self.stored.numel()) == 1).all())

    @abstractmethod
    def memory(self, product: Product) -> Memory:
        """What holds a product's weights."""

    @abstractmethod
    def write_nearest(self) -> None:
        """Do what can be done without knowing the inputs."""

    def show(self) -> None:  # noqa: B027
        """Have `stored` be what the chip computes with, after a write."""

    def finish(self, clean: Tensor | None) -> None:  # noqa: B027
        """After the last write."""


class InWords(Holder):
    """Numbers in digital memory. They keep to their healthy range, which saturated ones are pinned to."""

    def __init__(self, site: Site, hits: Hits) -> None:
        super().__init__(site, hits, site.tensor)
        assert site.format is not None
        self._number = site.format
        numbers = self._numbers(torch.arange(site.size))
        low, high = float(numbers.min()), float(numbers.max())
        peak = max(-low, high)
        self._limits = (-peak, peak) if site.tensor.is_floating_point() and self.is_weight else (low, high)

    def memory(self, product: Product) -> Memory:
        zero, one = (product.weights(torch.full_like(self.stored, number)) for number in (0, 1))
        return self._words(product.index(self.stored), zero, one - zero)

    def write_nearest(self) -> None:
        per_word = self._number.per_word
        index = (
            torch.tensor(self.hits["index"]).unique()[:, None] * per_word + torch.arange(per_word)
        ).flatten()
        wanted = self._numbers(index).view(1, 1, -1)
        write_nearest(self._words(index, wanted.new_zeros(()), wanted.new_ones(())), wanted)

    def _numbers(self, index: Tensor) -> Tensor:
        return self._number.decode(self._number.read(self.stored.detach(), index))

    def _words(self, index: Tensor, zero: Tensor, unit: Tensor) -> Words:
        return Words(self.site, Stuck.found(self.site, self.hits, index), index, zero, unit, self._limits)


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
        write_nearest(
            self._cells(slice(0, len(self.tiles.gain))), self.tiles.as_matrix(self.stored)[None].float()
        )
        self.show()

    def show(self) -> None:
        self.stored.copy_(self.tiles())

    def finish(self, clean: Tensor | None) -> None:
        assert clean is not None
        self.tiles.remember(clean)

    def _outputs(self, product: Product) -> slice | None:
        """The whole groups of outputs that a product computes, if that is what it does."""
        tiles, index = self.tiles, product.index(self.stored).transpose(0, 1).flatten(1)
        places = tiles.as_matrix(torch.arange(self.stored.numel()).view(tiles.shape))
        width, in_group = index.shape[1], places.shape[1] // tiles.groups
        spans = (slice(start, start + width) for start in range(0, places.shape[1], in_group))
        fitting = (each for each in spans if width % in_group == 0 and torch.equal(places[:, each], index))
        return next(fitting, None)

    def _cells(self, outputs: slice) -> Cells:
        read = read_back(self.site, self.hits, -1).float()  # A sound cell keeps this pattern, which is NaN.
        read = read.clamp(0, 1)
        return Cells(self.tiles, read.nan_to_num(0), read.nan_to_num(1), outputs, self._reroutes)
