"""The (fault, row) pairs that strike the same tensors, and the faults that they carry."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from outlast.batches import slices
from outlast.campaigns.strikes import Strikes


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


@dataclass(frozen=True)
class FaultBatch:
    """Faults that strike the same targets, with their `strikes` on each. A fault is one injection.

    `rows` is [faults, each]: the rows that each fault meets. Only the `live` pairs are still to be run.
    """

    strikes: Sequence[Strikes]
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
