"""A table of failures that can be read, saved and replayed."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from outlast.errors import InputError
from outlast.faults.coordinates import flattened
from outlast.faults.kinds import Fault, as_fault, as_hits, by_kind
from outlast.faults.records import (
    FAILURE,
    SITES,
    AnyFailures,
    FailureColumns,
    Failures,
    Target,
    blank_failures,
    leaders,
)

if TYPE_CHECKING:
    import pandas as pd

type Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class Schedule:
    """Failures, one to a row. Rows keep the order that they were given in, and `+` joins schedules.

    Rows that share an `injection` number are one event, such as a burst, which `replay` tries as a whole.
    Get one from `Wear.sample`, `from_frame`, `from_map` or `load`.

    Args:
        failures: The rows, as an array of `records.FAILURE`.
        names: The names that the rows' `tensor` numbers stand for.
        shapes: The name and shape of each mask that it was read from, which a model's tensors must match.
    """

    def __init__(self, failures: Failures, names: Sequence[str], shapes: Shapes = ()) -> None:
        self.failures = failures
        self._table: AnyFailures = failures  # The same failures, in any order.
        self.names = tuple(names)
        self.shapes = shapes

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, rows: slice | NDArray[Any] | list[int]) -> Schedule:
        return Schedule(self.failures[rows], self.names, self.shapes)

    def __add__(self, other: Schedule) -> Schedule:
        return Schedule.join([self, other])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.to_frame().equals(other.to_frame())

    def __repr__(self) -> str:
        return f"Schedule of {len(self):,} failures\n{self[:10].to_frame().to_string()}"

    @staticmethod
    def join(schedules: Sequence[Schedule]) -> Schedule:
        """The rows of one schedule after another. Injections stay apart: numbers that clash move up.

        Args:
            schedules: Those to join, in order.
        """
        every_name = [name for schedule in schedules for name in schedule.names]
        places = {name: place for place, name in enumerate(dict.fromkeys(every_name))}
        # As plain bytes the records are copied whole, and not field by field.
        failures = np.frombuffer(bytearray().join(each.failures.tobytes() for each in schedules), FAILURE)
        firsts = np.cumsum([0, *(len(each.names) for each in schedules[:-1])])
        among_all = failures["tensor"] + firsts.repeat([len(each) for each in schedules])
        failures["tensor"] = np.array([places[name] for name in every_name], int)[among_all]
        if failures["injection"].max(initial=-1) >= 0:
            _keep_apart([failures["injection"][span] for span in _spans(list(map(len, schedules)))])
        return Schedule(failures, list(places), tuple(shape for each in schedules for shape in each.shapes))

    @property
    def kinds(self) -> set[str]:
        """The names of the faults that occur."""
        return {kind.name for kind, _ in by_kind(self._table)}

    @property
    def has_tuples(self) -> bool:
        """Whether any index names a place on each axis."""
        return bool(self._table["axes"].any())

    def times(self) -> NDArray[np.float64]:
        """When the injections come, in order."""
        times, injections = self._table["time"], self._table["injection"]
        if injections.max(initial=-1) >= 0:
            times = times[np.unique(leaders(injections))]
        return np.sort(times, kind="stable")  # It merges the runs that are in order.

    def flattened(self, shapes: Mapping[str, Sequence[int]]) -> Schedule:
        """The same failures, with row-major indices in place of tuples.

        Args:
            shapes: Those of the model's tensors, by name.
        """
        return Schedule(flattened(self.failures, self.names, shapes), self.names, self.shapes)

    def targets(self) -> list[Target]:
        """The failures as arithmetic, tensor by tensor."""
        by_time = np.argsort(self.failures["time"], kind="stable")
        keys = (self.failures["tensor"] * len(SITES) + self.failures["site"])[by_time]
        # Short keys sort by radix.
        order = by_time[np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")]
        hits, counts = as_hits(self.failures.take(order)), np.bincount(keys)
        found = np.flatnonzero(counts)
        targets = []
        for key, span in zip(found.tolist(), _spans(counts[found]), strict=True):
            tensor, site = divmod(key, len(SITES))
            targets.append(Target(SITES[site], self.names[tensor], hits[span], order[span].copy))
        return targets

    def to_frame(self) -> pd.DataFrame:
        """The columns time, tensor, index, fault, bit, value, timescale and site; and injection, if set."""
        from outlast.faults.frames import as_frame

        return as_frame(self.failures, self.names)

    @staticmethod
    def from_frame(frame: pd.DataFrame) -> Schedule:
        """Read a table with the columns of `to_frame`.

        Args:
            frame: A row for each failure. It needs tensor, index, fault and the columns that its faults use.
                An index may be a tuple. The columns Layer, TensorIndex and Bit list flips in weights, and
                layer, row, column and stuck (off, on or a share) list a crossbar's cells.
        """
        from outlast.faults.frames import read_frame

        return Schedule(*read_frame(frame))

    @staticmethod
    def from_map(failed: Mapping[str, ArrayLike], fault: Fault | str = "dead", seed: int = 0) -> Schedule:
        """A measured fault map, in which all fail at once.

        Args:
            failed: For each state-dict name, a mask of the failed elements, in the tensor's shape or flat.
            fault: How they fail: any fault on whole numbers, or its preset's name.
            seed: Fixes what the fault draws, such as signs.
        """
        fault = as_fault(fault)
        if fault.is_pattern:
            raise InputError("A mask says which cells failed, so its fault cannot be a burst or a block.")
        if fault.positions(64) is not None:
            raise InputError("A mask does not say which bits failed; use Schedule.from_frame.")
        masks = {name: torch.as_tensor(mask).bool().cpu().numpy() for name, mask in failed.items()}
        places = [np.flatnonzero(mask) for mask in masks.values()]
        columns = FailureColumns(sum(map(len, places)))
        fault.draw(columns, np.random.default_rng(seed))
        columns["index"] = np.concatenate([np.empty(0, int), *places])
        spans = _spans([len(index) for index in places])
        sections = [Section("weight", name, span) for name, span in zip(masks, spans, strict=True)]
        return Grouped(columns, sections, None, tuple((name, mask.shape) for name, mask in masks.items()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a CSV file whose first lines give the format's version and a checksum.

        Args:
            path: The file, which is replaced whole or not at all.
        """
        from outlast.faults.schedule_file import write_schedule

        write_schedule(Path(path), self.to_frame(), self.shapes)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Schedule:
        """Read what `save` wrote, or a CSV file with columns that `from_frame` takes.

        Args:
            path: The file. If you edit it, delete its `# checksum` line.
        """
        from outlast.faults.schedule_file import read_schedule

        table, shapes = read_schedule(Path(path))
        schedule = Schedule.from_frame(table)
        schedule.shapes = shapes
        return schedule


class Section(NamedTuple):
    """Where one tensor's failures lie among those of a `Grouped` schedule."""

    site: str
    name: str
    span: slice


class Grouped(Schedule):
    """A schedule kept tensor by tensor, as damage needs it. Its rows are laid out only if they are asked for.

    They are in time order or, given a `seed`, shuffled: so the first few of a sample are a fair sample too.
    """

    def __init__(
        self, columns: FailureColumns, sections: Sequence[Section], seed: int | None, shapes: Shapes = ()
    ) -> None:
        self._table, self._sections, self._seed = columns, sections, seed
        self.names, self.shapes = tuple(section.name for section in sections), shapes

    def __reduce__(self) -> tuple[Any, ...]:
        return Grouped, (self._table, self._sections, self._seed, self.shapes)

    def targets(self) -> list[Target]:
        hits = as_hits(self._table)
        return [
            Target(site, name, hits[span], partial(self._rows_of, span))
            for site, name, span in self._sections
            if span.stop > span.start
        ]

    @cached_property
    def failures(self) -> Failures:  # type: ignore[override]
        """The rows."""
        failures = blank_failures(len(self))
        for name in ("time", "index", "fault", "bit", "value", "timescale"):
            failures[name] = self._table[name]
        for tensor, (site, _, span) in enumerate(self._sections):
            failures["tensor"][span], failures["site"][span] = tensor, SITES.index(site)
        failures = failures.take(self._order)
        failures.flags.writeable = False
        return failures

    @cached_property
    def _order(self) -> NDArray[np.intp]:
        if self._seed is None:
            return np.argsort(self._table["time"], kind="stable")
        return np.random.default_rng(self._seed).permutation(len(self))

    @cached_property
    def _rows(self) -> NDArray[np.intp]:
        rows = np.empty_like(self._order)
        rows[self._order] = np.arange(len(rows))
        return rows

    def _rows_of(self, span: slice) -> NDArray[np.intp]:
        return self._rows[span]


def _keep_apart(injections: Sequence[NDArray[np.int32]]) -> None:
    """Move each column's numbers past those of the earlier ones, in place, if it shares any with them."""
    used: set[int] = set()
    for numbers in injections:
        is_numbered = numbers >= 0
        if not used.isdisjoint(own := numbers[is_numbered].tolist()):
            if max(own) + (shift := max(used) + 1 - min(own)) > np.iinfo(numbers.dtype).max:
                raise InputError("These schedules' injection numbers are too large to keep apart.")
            numbers[is_numbered] += shift
        used.update(numbers[is_numbered].tolist())


def _spans(counts: ArrayLike) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *np.cumsum(counts, dtype=int).tolist()])]
