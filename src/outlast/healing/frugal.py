"""Healing that fits a chip: little safe memory, weights of few levels, and few writes."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import nn

from outlast.batches import Batch
from outlast.errors import InputError, require_count
from outlast.faults.sites import sites_of, stored
from outlast.healing.anchored import TOLERANCE, Anchored
from outlast.healing.anchors import FEWEST, Anchors
from outlast.healing.checkpoints import bytes_in
from outlast.healing.coarse import Coarse
from outlast.healing.counters import Counters
from outlast.healing.polyak import Polyak
from outlast.healing.repair import learning_weights


class NoRoomError(InputError):
    """The memory is too little to heal with."""


@dataclass(unsafe_hash=True)
class Frugal(Anchored):
    """`Anchored` healing with coarse anchors, and a counter of four bits in the place of Adam's moments.

    Args:
        anchors: The most inputs to keep.
        memory: The most bytes to keep. By default, as many as one member's parameters take.
        levels: How many values a link can hold, evenly spaced over ± its tensor's largest magnitude.
            Commissioning rounds the links to them, and healing writes no others. A crossbar has its own.

    >>> import outlast, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    >>> x, repair = torch.rand(900, 64), outlast.Frugal(levels=31)
    >>> healer = outlast.Healer(model, x, task="regression", repair=repair)
    >>> healer.storage_bytes <= 4 * 4420, len(model[0].weight.unique())
    (True, 31)
    """

    _: KW_ONLY
    memory: int | None = None
    levels: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory is not None:
            require_count("memory", self.memory)
        if self.levels is not None:
            require_count("levels", self.levels, low=2)

    def _optimiser_kind(self) -> type[Polyak]:
        return Counters

    def _chosen_anchors(self, inputs: Batch, rng: torch.Generator) -> Anchors:
        cluster, optimiser = self.cluster, self.state["optimiser"]
        if self.levels:
            Counters(learning_weights(cluster), optimiser).round_links(self.levels)
        fine = super()._chosen_anchors(inputs, rng)
        task = self._fitted_to(fine)
        harmless = TOLERANCE / 4 * task.spread(fine.answers)

        def is_harmless(rounded: Any, exact: Any) -> bool:
            return bool(task.divergence(rounded, exact).mean() <= harmless)

        bits = sum(site.bits for site in stored(sites_of(cluster)) if isinstance(site.tensor, nn.Parameter))
        memory = self.memory or bits // (8 * cluster.runs * cluster.size)
        counters = bytes_in(optimiser) // cluster.runs
        anchors = Coarse.fitting(memory - counters, fine, self.outputs, is_harmless)
        if len(anchors) < FEWEST:
            raise NoRoomError(
                f"Frugal healing has {memory:,} bytes, of which its counters take {counters:,}, and the rest "
                f"hold {len(anchors)} anchors. It needs {FEWEST}, and some hundreds do well: give it more "
                "`memory`, or fewer members."
            )
        return anchors

    def _kept(self) -> tuple[Anchors, int]:
        """None is set aside: a coarse input cannot speak for the health on real ones."""
        return Coarse(**self.state["anchors"]), 0
