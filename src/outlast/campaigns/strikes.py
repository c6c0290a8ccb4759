"""What injections do to the tensors that they strike, sorted into lots that can be run alike."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from outlast.batches import Indices
from outlast.evaluation.model_copy import ModelCopy
from outlast.faults.flat import FlatView
from outlast.faults.outputs import OutputFaults
from outlast.faults.records import Hits, Target
from outlast.faults.rounds import rounds_of
from outlast.faults.words import as_words

type Strikes = WeightPatches | OutputStrikes


class Patch(NamedTuple):
    """One element of a weight, before and after a fault."""

    stored: Tensor
    place: int
    old: Tensor
    new: Tensor


class WeightPatches:
    """What each of some faults, alone, makes of a weight: the elements at `index` become `values`.

    They are in order of fault, and if the patches are `narrow`, each fault has one.
    """

    def __init__(self, model_copy: ModelCopy, target: Target, faults: Indices) -> None:
        self.target, self._model_copy, self.site = target, model_copy, model_copy.sites[target.name]
        device, size = self.stored.device, self.stored.numel()
        hits = target.hits.copy()
        patches, hits["index"] = np.unique(faults * size + hits["index"], return_inverse=True)
        owners, index = np.divmod(patches, size)
        self._bounds = _bounds(owners)
        self._owners, self.index = torch.from_numpy(owners).to(device), torch.from_numpy(index).to(device)
        self._healthy = as_words(self.stored).take(self.index)
        self.values = _struck(self._healthy.view(self.stored.dtype), hits)
        self.narrow = len(index) == len(self._bounds) - 1
        self.has_effect = self.any_of(as_words(self.values) != self._healthy)

    @property
    def stored(self) -> Tensor:
        """The weight's numbers, to be read."""
        return self.site.tensor.data

    @property
    def key(self) -> str:
        """What is struck, as a pass's calls know it."""
        return self.target.name

    def lone(self, fault: int) -> Patch | None:
        """What a fault does, if it changes one element."""
        if not self.narrow:
            return None
        old = self._healthy[fault].view(self.stored.dtype)
        return Patch(self.stored, int(self.index[fault]), old, self.values[fault])

    def index_of(self, fault: int) -> Tensor:
        """The elements that one fault strikes."""
        return self.index[slice(*self._bounds[fault : fault + 2])]

    def any_of(self, marked: Tensor) -> Tensor:
        """For each fault, whether any of its patches is marked."""
        if self.narrow:
            return marked
        return torch.bincount(self._owners[marked], minlength=len(self._bounds) - 1) > 0

    @contextmanager
    def in_force(self, fault: int) -> Iterator[None]:
        """One fault is in the weight for the length of a `with` block."""
        own = slice(*self._bounds[fault : fault + 2])
        self._model_copy.own(self.target.name)
        try:
            self._write(self.index[own], self.values[own])
            yield
        finally:
            self._write(self.index[own], self._healthy[own])

    def _write(self, index: Tensor, values: Tensor) -> None:
        view = FlatView(self.stored)
        view.write(view.offsets(index), values)
        if self.site.write_back:
            self.site.write_back()


class OutputStrikes:
    """The hits of some faults on a module's output, in order of fault. If `narrow`, each fault has one."""

    def __init__(self, model_copy: ModelCopy, target: Target, faults: Indices) -> None:
        order = faults.argsort(kind="stable")
        self.target, self._model_copy = replace(target, hits=target.hits[order]), model_copy
        self._bounds = _bounds(faults[order])
        self.narrow = len(faults) == len(self._bounds) - 1

    @property
    def key(self) -> nn.Module:
        """What is struck, as a pass's calls know it."""
        return self.alone(0).source

    def hits(self, fault: int) -> Hits:
        """Those of one fault."""
        return self.target.hits[slice(*self._bounds[fault : fault + 2])]

    def alone(self, fault: int) -> OutputFaults:
        """One fault, with all its hits due."""
        faults = OutputFaults(self._model_copy.model, replace(self.target, hits=self.hits(fault)))
        faults.advance(np.inf)
        return faults

    def in_force(self, fault: int) -> AbstractContextManager[OutputFaults]:
        """One fault acts on the output for the length of a `with` block."""
        return self.alone(fault).attached(warns=False)  # One that no pass meets is flagged.


@contextmanager
def in_force(strikes: Sequence[Strikes], fault: int) -> Iterator[list[OutputFaults | None]]:
    """One fault acts on all that it strikes. It gives the hook on each output."""
    with ExitStack() as stack:
        yield [stack.enter_context(each.in_force(fault)) for each in strikes]


def sort_into_lots(
    model_copy: ModelCopy, targets: Sequence[Target], owners: Indices
) -> Iterator[tuple[Indices, list[Strikes]]]:
    """Injections that strike the same targets, all narrowly or all not, and what they do to each.

    `owners` has the injection of each row of the schedule that the targets come from.
    """
    lot_of, lots = np.zeros(len(owners), int), 1
    for target in targets:  # Each one splits the lots so far.
        struck, first, owner, count = np.unique(owners[target.rows], True, True, True)
        if target.site == "weight":  # Hits on one word make one patch.
            index = target.hits["index"]
            count = 1 + np.bincount(owner, index != index[first][owner])
        splits, split = np.unique(2 * lot_of[struck] + (count > 1), return_inverse=True)
        lot_of[struck], lots = lots + split, lots + len(splits)
    members: dict[int, Indices] = {}
    strikes: dict[int, list[Strikes]] = defaultdict(list)
    for target in targets:
        kind, owner = WeightPatches if target.site == "weight" else OutputStrikes, owners[target.rows]
        for lot in np.unique(lot_of[owner]).tolist():
            rows = np.flatnonzero(lot_of[owner] == lot)
            members[lot], faults = np.unique(owner[rows], return_inverse=True)
            strikes[lot].append(kind(model_copy, Target(target.site, target.name, target.hits[rows]), faults))
    return ((members[lot], strikes[lot]) for lot in members)


def _struck(values: Tensor, hits: Hits) -> Tensor:
    """A copy of some numbers after their hits, by the very steps that `damage` takes."""
    view = FlatView(values.clone())
    for each in rounds_of(hits, view):
        each.strike(len(each.hits))
    return view.stored


def _bounds(faults: Indices) -> Indices:
    """Where each fault starts in a sorted list of them, and where the last ends."""
    return np.append(0, np.bincount(faults).cumsum())
