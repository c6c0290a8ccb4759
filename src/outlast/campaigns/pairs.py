"""The (fault, row) pairs that strike one tensor, and the faults that they carry."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from outlast.batches import slices
from outlast.evaluation.model_copy import ModelCopy
from outlast.faults.outputs import OutputFaults
from outlast.faults.records import Target
from outlast.faults.words import as_words, corrupt


@dataclass(frozen=True)
class Pairs:
    """Pairs of a fault and a row. `ids` are their places in the answer."""

    ids: Tensor
    faults: Tensor
    rows: Tensor

    def __len__(self) -> int:
        return self.ids.shape[0]

    def __getitem__(self, part: slice) -> Pairs:
        return Pairs(self.ids[part], self.faults[part], self.rows[part])

    def where(self, chosen: Tensor) -> Pairs:
        """Those for which `chosen` is true."""
        if chosen.count_nonzero() == len(self):
            return self
        places = chosen.nonzero()[:, 0]
        return Pairs(*(column.index_select(0, places) for column in (self.ids, self.faults, self.rows)))

    def parts(self, numbers: int) -> Iterator[Pairs]:
        """Slices that stay in the cache, for work that holds so many `numbers` for each pair."""
        return (self[part] for part in slices(len(self), max(1, 2**19 // (numbers + 8))))

    def by_fault(self) -> Iterator[tuple[int, Pairs]]:
        """The pairs of each fault. They must be in order of fault."""
        faults, counts = self.faults.unique_consecutive(return_counts=True)
        columns = (column.split(counts.tolist()) for column in (self.ids, self.faults, self.rows))
        return zip(faults.tolist(), map(Pairs, *columns, strict=True), strict=True)


class WeightPatches:
    """What each of a target's faults, alone, makes of a weight: element `index` becomes `values`."""

    def __init__(self, model_copy: ModelCopy, target: Target) -> None:
        self.name, self._model_copy, self._site = target.name, model_copy, model_copy.sites[target.name]
        self.index = torch.tensor(target.hits["index"], device=self.stored.device)
        self._healthy = as_words(self.stored).take(self.index)
        self.values = corrupt(self._healthy.view(self.stored.dtype), target.hits)
        self.has_effect = as_words(self.values) != self._healthy

    @property
    def stored(self) -> Tensor:
        """The weight's numbers, to be read."""
        return self._site.tensor.data

    @contextmanager
    def in_force(self, fault: int) -> Iterator[None]:
        """One fault is in the weight for the length of a `with` block."""
        cell = self._writable[np.unravel_index(int(self.index[fault]), self._writable.shape)]
        try:
            self._write(cell, as_words(self.values)[fault])
            yield
        finally:
            self._write(cell, self._healthy[fault])

    def _write(self, cell: Tensor, word: Tensor) -> None:
        as_words(cell).copy_(word)
        if self._site.write_back:
            self._site.write_back()

    @cached_property
    def _writable(self) -> Tensor:
        self._model_copy.own(self.name)
        return self.stored


@dataclass(frozen=True)
class FaultBatch:
    """The faults in one target, with their `patches` if that is a weight.

    `rows` is [faults, each]: the rows that each fault meets. Only the `live` pairs are still to be run.
    """

    target: Target
    patches: WeightPatches | None
    places: Tensor  # Of the faults, in the answer.
    rows: Tensor
    live: Tensor

    def narrowed(self, chosen: Tensor) -> FaultBatch:
        """The same, with only the `chosen` pairs still live."""
        return replace(self, live=self.live & chosen)

    @cached_property
    def pairs(self) -> Pairs:
        """The live pairs, in order of fault."""
        faults, columns = self.live.expand(self.rows.shape).nonzero().T.contiguous()
        ids = self.places.index_select(0, faults) * self.rows.shape[1] + columns
        return Pairs(ids, faults, self.rows[faults, columns])


@contextmanager
def hooked(faults: OutputFaults) -> Iterator[None]:
    """All the faults act on their module's output for the length of a `with` block."""
    faults.advance(np.inf)
    with (
        faults.source.register_forward_hook(faults.after_source),
        faults.outlet.register_forward_hook(faults.after_outlet),
    ):
        yield
