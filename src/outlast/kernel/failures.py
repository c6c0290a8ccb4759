"""Failures as the kernel takes them: a place in a block's memory, a gain and an offset."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from outlast.faults.kinds import as_hits
from outlast.faults.records import blank_failures
from outlast.faults.schedule import Schedule
from outlast.faults.targets import locate
from outlast.faults.timing import Exactly
from outlast.faults.wear import Wear
from outlast.kernel.plan import DenseNetwork, MemoryLayout, UnsuitableError, is_affine

STRIKE = np.dtype([("time", "f8"), ("place", "i8"), ("on_weight", "i8"), ("gain", "f4"), ("offset", "f4")])
_KINDS_DRAWN = 2**14  # A fault that varies, such as a mixture, is drawn from this many samples of it.


class Fresh(NamedTuple):
    """For each pattern, as many of `cells` as `chosen` has columns fail, by a random gain and its offset."""

    seeds: NDArray[np.uint64]
    chosen: NDArray[np.int64]
    cells: NDArray[np.int64]
    gains: NDArray[np.float32]
    offsets: NDArray[np.float32]


def permanent_strikes(
    model: nn.Module,
    dense: DenseNetwork,
    layout: MemoryLayout,
    schedules: Sequence[Schedule],
    weights: NDArray[np.float32],
) -> list[NDArray[np.void]]:
    """Each block's strikes in time order, from a schedule for each run and its `weights` [runs, cells]."""
    joined = Schedule.join(schedules)
    runs = np.repeat(np.arange(len(schedules)), [len(schedule) for schedule in schedules])
    hits, strikes = as_hits(joined.failures), np.zeros(len(joined), STRIKE)
    offsets = np.array(hits["offset"])
    for target in locate(model, joined):
        cells, rows = _cells(dense, layout, target.site, target.name), target.rows
        if not is_affine(target.hits) or (target.site == "node" and target.hits.uses("peaks")):
            raise UnsuitableError("The kernel cannot do bit faults, drift, or saturated or noisy nodes.")
        strikes["place"][rows] = cells[target.hits["index"]] * layout.width + runs[rows] % layout.width
        strikes["on_weight"][rows] = target.site == "weight"
        if hits["peaks"][rows].any():  # `locate` sized these by `model`, but each run has its own range.
            peaks = np.abs(weights[:, cells]).max(axis=1).astype(np.float64)
            offsets[rows] += hits["peaks"][rows] * peaks[runs[rows]]
    with np.errstate(over="ignore"):
        strikes["time"], strikes["gain"], strikes["offset"] = hits["time"], hits["gain"], offsets
    blocks = runs // layout.width
    starts = np.searchsorted(blocks, np.arange(1, math.ceil(len(schedules) / layout.width)))
    return np.split(strikes[np.lexsort((strikes["time"], blocks))], starts)


def fresh_strikes(
    model: nn.Module, dense: DenseNetwork, layout: MemoryLayout, wear: Wear, seeds: Sequence[int]
) -> tuple[Fresh, set[str]]:
    """What it takes to resample `wear` in each run, and the sites that it strikes."""
    if not isinstance(wear.when, Exactly) or wear.fault.positions(32) is not None:
        raise UnsuitableError("The kernel resamples only an exact count or fraction of whole components.")
    if wear.is_transient or wear.fault.is_pattern:
        raise UnsuitableError("The kernel resamples neither blocks nor activations.")
    groups, kinds = wear.groups(model), blank_failures(_KINDS_DRAWN)
    count = len(wear.draw(groups, 0, 0))
    wear.fault.draw(kinds, np.random.default_rng(seeds[0]))
    hits = as_hits(kinds)
    if not is_affine(hits) or hits.uses("peaks"):
        raise UnsuitableError("The kernel cannot resample drift, or faults that follow a tensor's range.")
    cells = np.concatenate([_cells(dense, layout, group.site, group.name) for group in groups])
    arithmetic = hits["gain"].astype(np.float32), hits["offset"].astype(np.float32)
    fresh = Fresh(np.array(seeds, np.uint64), np.empty((layout.width, count), np.int64), cells, *arithmetic)
    return fresh, {group.site for group in groups}


def _cells(dense: DenseNetwork, layout: MemoryLayout, site: str, name: str) -> NDArray[np.intp]:
    if site == "activation" or name not in dense.tensors:
        raise UnsuitableError(
            f"The kernel has faults in the networks' weights and nodes, but not in {name!r}."
        )
    return (layout.weight_cells if site == "weight" else layout.node_cells)[list(dense.tensors).index(name)]
