"""The two kinds of record that describe a failure: as scheduled, and as arithmetic on a stored number."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Failures: TypeAlias = NDArray[np.void]
Hits: TypeAlias = NDArray[np.void]

SITES = ("weight", "node", "activation")

# A row of a schedule. `site` indexes SITES and `tensor` indexes the schedule's names.
FAILURE = np.dtype(
    [
        ("time", "f8"),
        ("site", "i1"),
        ("tensor", "i4"),
        ("index", "i8"),
        ("fault", "S16"),
        ("bit", "i1"),
        ("value", "f8"),
        ("timescale", "f8"),
    ],
    align=True,
)

# Every fault is this one operation on a number x:
#     x = gain * x + offset + peaks * (the tensor's largest healthy magnitude)
#     x = x ^ flip, with the bits in `hold` kept at their values in `held` from then on
#     x reads as x * (1 + age / timescale) ** -decay
# A gain of 0 is permanent: the number is held whole.
HIT = np.dtype(
    [
        ("time", "f8"),
        ("index", "i8"),
        ("gain", "f8"),
        ("offset", "f8"),
        ("flip", "i8"),
        ("hold", "i8"),
        ("held", "i8"),
        ("peaks", "f4"),
        ("decay", "f4"),
        ("timescale", "f8"),
    ]
)

_BLANK = np.zeros(1, FAILURE)  # Its padding is zero too, so equal schedules have equal bytes.
_BLANK[["bit", "value", "timescale"]] = -1, np.nan, np.nan
HARMLESS = np.array([(0, 0, 1, 0, 0, 0, 0, 0, 0, 1)], HIT)
_RECORDS_AT_ONCE = 2**13


def blank_failures(count: int) -> Failures:
    """Failures at time 0, with no bit and no value."""
    return _BLANK.repeat(count)


def harmless_hits(count: int) -> Hits:
    """Hits that leave a number as it is."""
    return HARMLESS.repeat(count)


def fill(records: NDArray[np.void], record: NDArray[np.void]) -> None:
    """Set all records to one. As plain bytes they are copied whole, and not field by field."""
    records.view(f"V{records.itemsize}")[:] = record.view(f"V{records.itemsize}")


def pieces(count: int) -> Iterator[slice]:
    """Runs of records that stay in the cache while one field after another is worked on."""
    return (slice(start, start + _RECORDS_AT_ONCE) for start in range(0, count, _RECORDS_AT_ONCE))


def merged(tables: Sequence[Hits], shifts: Sequence[int]) -> Hits:
    """Several tensors' hits in time order, for one long tensor in which those start at `shifts`."""
    hits = np.concatenate(tables)
    hits["index"] += np.repeat(shifts, [len(table) for table in tables])
    return in_time_order(hits)


def in_time_order(records: NDArray[np.void]) -> NDArray[np.void]:
    """Records sorted by time. Ties keep their order."""
    time = records["time"]
    return records if (time[1:] >= time[:-1]).all() else records.take(np.argsort(time, kind="stable"))
