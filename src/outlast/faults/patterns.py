"""Events that strike several cells at once: bursts of adjacent bits, and blocks of numbers."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from outlast.batches import Indices
from outlast.errors import InputError, require_between, require_count, require_positive
from outlast.faults.components import Group
from outlast.faults.injections import ragged
from outlast.faults.kinds import PRESETS, BitFlip, Fault, as_fault
from outlast.faults.records import AnyFailures
from outlast.faults.schedule import Schedule
from outlast.memory_limits import require_memory

_CELL_BYTES = 200  # A row of a schedule, and the work of making it.


class Cells(NamedTuple):
    """Struck bits, or whole numbers where `bit` is -1, and the event that strikes each."""

    event: Indices
    number: Indices
    bit: Indices


class Pattern(Fault):
    """Each event gives a plain `fault` to several cells, which make one injection of a schedule.

    An event's component is one of a group's `places`, with one of its `first_bits`.
    """

    fault: Fault
    is_pattern = True

    @abstractmethod
    def places(self, group: Group) -> int:
        """How many places an event can fall on."""

    @abstractmethod
    def first_bits(self, bits: tuple[int, ...]) -> tuple[int, ...] | None:
        """Of the bits that can fail, those that an event can start at; None if it takes them all."""

    @abstractmethod
    def extent(self, group: Group) -> int:
        """The most cells that one event can strike."""

    @abstractmethod
    def cells(self, group: Group, place: Indices, bit: Indices, rng: np.random.Generator) -> Cells:
        """What the events at these components strike."""

    @property
    @abstractmethod
    def is_random(self) -> bool:
        """Whether two events at one component may strike different cells."""

    @property
    def recurs(self) -> bool:
        return self.fault.recurs

    def positions(self, width: int) -> tuple[int, ...] | None:
        return self.fault.positions(width)

    def draw(self, failures: AnyFailures, rng: np.random.Generator) -> None:
        self.fault.draw(failures, rng)

    @staticmethod
    def effect(failures: AnyFailures) -> Mapping[str, Any]:
        raise TypeError("A schedule names the cells of a pattern, never the pattern.")

    def spread(self, events: Schedule, groups: Sequence[Group], rng: np.random.Generator) -> Schedule:
        """An injection for each of the `events`, whose rows name components of these groups."""
        listed, parts = events.failures, [Cells(*np.empty((3, 0), int))]
        extents = np.array(list(map(self.extent, groups)))[listed["tensor"]]
        require_memory(f"the cells of {len(listed):,} events", _CELL_BYTES * int(extents.sum()))
        for tensor in np.unique(listed["tensor"]):
            rows = np.flatnonzero(listed["tensor"] == tensor)
            own = self.cells(groups[tensor], listed["index"][rows], listed["bit"][rows].astype(int), rng)
            parts.append(own._replace(event=rows[own.event]))
        event, number, bit = np.concatenate(parts, axis=1)
        order = event.argsort(kind="stable")
        failures = listed.take(event[order])
        failures["injection"], failures["index"], failures["bit"] = event[order], number[order], bit[order]
        self.draw(failures, rng)
        return Schedule(failures, events.names)


@dataclass(frozen=True, init=False, repr=False)
class Burst(Pattern):
    """One event strikes adjacent bits of memory. It can start at any bit, so a rate per bit counts events.

    Args:
        sizes: How many bits: a number, or a dict that gives each number its share of the events.
        interleave: How many consecutive words have their bits laid out in turn. A burst of no more than so
            many bits strikes no word twice.
        fault: What becomes of each bit: a bit fault, or its preset's name. Only its `bits` fail.

    >>> import outlast, torch
    >>> wear = outlast.Wear(outlast.Burst(3, interleave=4), when=outlast.Exactly(1))
    >>> wear.sample(torch.nn.Linear(4, 4, bias=False)).to_frame()[["injection", "index", "bit"]]
       injection  index  bit
    0          0     13   19
    1          0     14   19
    2          0     15   19
    """

    sizes: tuple[tuple[int, float], ...]
    interleave: int
    fault: Fault

    def __init__(
        self, sizes: int | Mapping[int, float], interleave: int = 1, fault: Fault | str = "bitflip"
    ) -> None:
        shares = dict(sizes) if isinstance(sizes, Mapping) else {sizes: 1}
        for size, share in shares.items():
            require_count("The size of a burst", size)
            require_between("A share", share, 0)
        require_positive("The sum of the shares", total := math.fsum(shares.values()))
        require_count("interleave", interleave)
        if (fault := _plain(fault)).positions(64) is None:
            raise InputError(f"A burst strikes bits, so its fault must be bitflip or stuckbit; got {fault}.")
        own = tuple((size, share / total) for size, share in sorted(shares.items()) if share)
        vars(self).update(sizes=own, interleave=interleave, fault=fault)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{size}: {share:.4g}" for size, share in self.sizes)
        return f"Burst({{{sizes}}}, interleave={self.interleave}, fault={self.fault})"

    @property
    def is_random(self) -> bool:
        return len(self.sizes) > 1

    def places(self, group: Group) -> int:
        return group.size

    def first_bits(self, bits: tuple[int, ...]) -> tuple[int, ...]:
        return bits

    def extent(self, group: Group) -> int:
        return min(self.sizes[-1][0], group.size * group.width)

    def cells(self, group: Group, place: Indices, bit: Indices, rng: np.random.Generator) -> Cells:
        sizes, shares = zip(*self.sizes, strict=True)
        event, step = ragged(rng.choice(sizes, len(place), p=shares).clip(max=self.extent(group)))
        # In memory, a run of interleaved words has bit 0 of each, then bit 1 of each, and so on. Other data
        # fill the last run. Going round at its end leaves the first bits as likely to be struck as any.
        shared = group.in_a_word if self.interleave > 1 else 1
        memory = -(-group.size // (shared * self.interleave)), shared, group.width, self.interleave
        word, lane = np.divmod(place, shared)
        start = np.ravel_multi_index((word // self.interleave, lane, bit, word % self.interleave), memory)
        run, lane, bit, word = np.unravel_index((start[event] + step) % math.prod(memory), memory)
        number = (run * self.interleave + word) * shared + lane
        can_fail = (number < group.size) & np.isin(bit, group.bits_under(self.fault) or ())
        return Cells(event[can_fail], number[can_fail], bit[can_fail])


@dataclass(frozen=True, init=False)
class Block(Pattern):
    """One event strikes a block of numbers. Blocks tile each tensor, and each is a component.

    A tensor's first axis counts its rows, and the others its columns. A vector is one row.

    Args:
        fault: What becomes of each number or bit: a fault, or its preset's name.
        shape: The rows and the columns that a block spans, with None for all: `(1, None)` is a whole row.
        bits: Under a bit fault, how many of each number's bits the block spans, or None for all.
        share: The chance that each of its cells is struck. At least one is.

    >>> import outlast, torch
    >>> layer = torch.nn.Linear(4, 3)
    >>> wear = outlast.Wear(outlast.Block("dead", (1, None)), when=outlast.Exactly(1))
    >>> with outlast.damage(layer, wear.sample(layer)):
    ...     (layer.weight == 0).sum(1).tolist()
    [0, 0, 4]
    """

    fault: Fault
    shape: tuple[int | None, int | None]
    bits: int | None
    share: float

    def __init__(
        self,
        fault: Fault | str,
        shape: tuple[int | None, int | None] = (1, 1),
        *,
        bits: int | None = None,
        share: float = 1.0,
    ) -> None:
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise InputError(f"A block's shape is (rows, columns), with None for all; got {shape!r}.")
        for name, span in zip(("A block's rows", "A block's columns", "bits"), (*shape, bits), strict=True):
            if span is not None:
                require_count(name, span)
        require_positive("share", share)
        require_between("share", share, 0, 1)
        vars(self).update(fault=_plain(fault), shape=tuple(shape), bits=bits, share=share)
        if bits is not None and self.positions(64) is None:
            raise InputError(f"`bits` goes with a bit fault, and {self.fault} strikes whole numbers.")

    @property
    def is_random(self) -> bool:
        return self.share < 1

    def places(self, group: Group) -> int:
        height, breadth, _ = self._spans(group)
        return -(-group.rows // height) * -(-group.columns // breadth)

    def first_bits(self, bits: tuple[int, ...]) -> tuple[int, ...] | None:
        return None if self.bits is None else bits[:: self.bits]

    def extent(self, group: Group) -> int:
        return math.prod(self._spans(group))

    def cells(self, group: Group, place: Indices, bit: Indices, rng: np.random.Generator) -> Cells:
        height, breadth, _ = spans = self._spans(group)
        bits = np.array(group.bits_under(self.fault) or [-1])
        top, left = np.divmod(place, -(-group.columns // breadth))
        corners = top * height, left * breadth, bits.searchsorted(bit)
        row, column, layer = (
            corner[:, None] + steps.ravel() for corner, steps in zip(corners, np.indices(spans), strict=True)
        )
        is_struck = (row < group.rows) & (column < group.columns) & (layer < len(bits))
        if self.is_random:
            luck = np.where(is_struck, rng.random(row.shape), np.inf)
            is_struck = (luck < self.share) | (luck == luck.min(1, keepdims=True))
        number = row[is_struck] * group.columns + column[is_struck]
        return Cells(is_struck.nonzero()[0], number, bits[layer[is_struck]])

    def _spans(self, group: Group) -> list[int]:
        """The rows, columns and bits of a block that no edge cuts short."""
        whole = group.rows, group.columns, len(group.bits_under(self.fault) or [-1])
        return [min(span or most, most) for span, most in zip((*self.shape, self.bits), whole, strict=True)]


def _plain(fault: Fault | str) -> Fault:
    if (fault := as_fault(fault)).is_pattern:
        raise InputError(
            f"A burst or a block is made of a plain fault, such as bitflip or dead; got {fault}."
        )
    return fault


PRESETS.update(
    burst=Burst({1: 0.9, 2: 0.09, 3: 0.01}),
    word=Block(BitFlip(), share=0.5),
    row=Block(BitFlip(), (1, None), share=0.5),
    column=Block(BitFlip(), (None, 1), bits=1, share=0.5),
)
