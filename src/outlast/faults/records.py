"""The two ways to describe a failure: as scheduled, and as arithmetic on a stored number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast.faults.columns import Columns

SITES = ("weight", "node", "activation", "cache")


def _blank_record(**fields: tuple[str, Any]) -> NDArray[np.void]:
    # From zeros, so that the padding is zero too, and equal schedules have equal bytes.
    record = np.zeros(1, np.dtype([(name, kind) for name, (kind, _) in fields.items()], align=True))
    for name, (_, value) in fields.items():
        record[name] = value
    return record


# A row of a schedule. `site` indexes SITES and `tensor` indexes the schedule's names. `index` is row-major
# if `axes` is 0, and otherwise packs so many coordinates. A row with no `injection` is one by itself.
_BLANK_FAILURE = _blank_record(
    time=("f8", 0),
    site=("i1", 0),
    tensor=("i4", 0),
    index=("i8", 0),
    fault=("S16", ""),
    bit=("i1", -1),
    axes=("i1", 0),
    injection=("i4", -1),
    value=("f8", np.nan),
    timescale=("f8", np.nan),
)
_HARMLESS_HIT = _blank_record(
    time=("f8", 0),
    index=("i8", 0),
    gain=("f8", 1),
    offset=("f8", 0),
    peaks=("f8", 0),
    is_code=("i1", 0),
    flip=("i8", 0),
    hold=("i8", 0),
    held=("i8", 0),
    decay=("f4", 0),
    timescale=("f8", 1),
)
FAILURE = _BLANK_FAILURE.dtype
type Failures = NDArray[np.void]


def blank_failures(count: int) -> Failures:
    """Failures at time 0, with no bit and no value."""
    return _BLANK_FAILURE.repeat(count)


def leaders(injections: NDArray[np.integer]) -> NDArray[np.intp]:
    """For each row of an `injection` column, the first row of its injection."""
    leader, numbered = np.arange(len(injections)), np.flatnonzero(injections >= 0)
    _, firsts, owners = np.unique(injections[numbered], return_index=True, return_inverse=True)
    leader[numbered] = numbered[firsts][owners]
    return leader


class FailureColumns(Columns, blank=_BLANK_FAILURE):
    """Failures, in a fraction of the memory."""


type AnyFailures = Failures | FailureColumns


class Hits(Columns, blank=_HARMLESS_HIT):
    """Every fault is this one operation on the number x at `index`, done at `time`:

        x = gain * x + offset + peaks * (the tensor's largest healthy magnitude)
        x = x ^ flip, with the bits in `hold` kept at their values in `held` from then on
        x reads as x * (1 + age / timescale) ** -decay

    A gain of 0 is permanent: the number is held whole. In a quantised tensor, x counts from the zero point,
    unless the offset `is_code`.
    """


def merged(tables: Sequence[Hits], shifts: Sequence[int]) -> Hits:
    """Several tensors' hits in time order, for one long tensor in which those start at `shifts`."""
    hits = Hits.join(tables)
    hits["index"] = hits["index"] + np.repeat(shifts, [len(table) for table in tables])
    return hits.take(np.argsort(hits["time"], kind="stable")) if hits.uses("time") else hits


@dataclass(frozen=True)
class Target:
    """The hits on one tensor, in time order."""

    site: str
    name: str
    hits: Hits
    find_rows: Callable[[], NDArray[np.intp]] | None = None

    @cached_property
    def rows(self) -> NDArray[np.intp]:
        """Where each hit stands in its schedule. For a large sample, that takes a sort to find out."""
        return np.arange(len(self.hits)) if self.find_rows is None else self.find_rows()
