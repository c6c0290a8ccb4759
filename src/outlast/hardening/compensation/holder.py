"""A stored tensor with its faults, and the memory that it offers each product."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from outlast.faults.records import Hits
from outlast.faults.sites import Site
from outlast.faults.weights import WeightFaults
from outlast.faults.words import as_words
from outlast.hardening.compensation.products import Product
from outlast.hardening.compensation.solver import Memory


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

    @abstractmethod
    def finish(self, clean: Tensor) -> None:
        """After the last write to a weight, which `stored` was `clean` before."""


def read_back(site: Site, hits: Hits, written: int) -> Tensor:
    """What a site's failed memory reads when every word is `written` so, as a memory test finds out."""
    scratch = torch.empty_like(site.tensor, memory_format=torch.contiguous_format)
    as_words(scratch).fill_(written)
    WeightFaults(replace(site, tensor=scratch, write_back=None), hits).advance(torch.inf)
    return scratch
