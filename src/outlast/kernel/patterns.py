"""The inputs that the kernel presents, their targets, and their order."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outlast.errors import InputError, require_count
from outlast.kernel.plan import LANES


class Shuffled:
    """Epoch after epoch, each run meets `count` rows in an order of its own, which its seed decides.

    Those are the first `count` rows, or the ones from the run's entry in `firsts` on.
    """

    def __init__(self, count: int, seeds: Sequence[int], firsts: ArrayLike = 0) -> None:
        require_count("count", count)
        self.count, self.seeds = count, np.array(seeds, np.uint64)
        self.firsts = np.full(len(self.seeds), firsts, np.int64)

    def rows(self, runs: slice, start: int, stop: int) -> NDArray[np.int32]:
        """The rows that some runs meet from time `start` to `stop`: [steps, runs]."""
        from outlast.kernel.loop import compiled, shuffle

        seeds, firsts = self.seeds[runs], self.firsts[runs]
        epoch, skip = divmod(start, self.count)
        rows = np.empty((math.ceil(stop / self.count) - epoch, self.count, len(seeds)), np.int32)
        compiled(shuffle)(seeds, firsts, epoch, rows, np.empty_like(seeds))
        return rows.reshape(-1, rows.shape[2])[skip : skip + stop - start]


class Patterns:
    """Inputs `x` [rows, inputs] and, if there is a teacher, targets `y` [rows, outputs].

    At time t a run meets row `order[t]`, or `order[run, t]`, or what a `Shuffled` gives it; by default,
    row t. The teacher is there if `taught[t]`; by default, whenever there are targets. Both repeat for ever.
    """

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike | None = None,
        order: ArrayLike | Shuffled | None = None,
        taught: ArrayLike | None = None,
    ) -> None:
        x = np.asarray(x)
        y = np.empty((*x.shape[:1], 0)) if y is None else np.asarray(y)
        if x.ndim != 2 or y.ndim != 2 or not 0 < len(x) == len(y):
            raise InputError(f"Expected [rows, inputs] and [rows, outputs]; got {x.shape} and {y.shape}.")
        self.inputs, self.outputs = x.shape[1], y.shape[1]
        size = len(x) * (1 + self.inputs + self.outputs)
        # The kernel reads rows in whole vectors, and so a little past the end of the last.
        self.table = np.ones(size + LANES, np.float32)[:size].reshape(len(x), -1)
        self.table[:, 1 : 1 + self.inputs], self.table[:, 1 + self.inputs :] = x, y
        if not np.isfinite(self.table).all():
            raise InputError("There is a NaN or an infinity in the patterns.")

        self.taught = np.array(self.outputs > 0 if taught is None else taught, bool).ravel()
        if not len(self.taught) or (self.taught.any() and not self.outputs):
            raise InputError("`taught` needs targets, and at least one entry.")
        self.order: Shuffled | NDArray[Any]
        if isinstance(order, Shuffled):
            self.order, self.runs, self.epoch = order, len(order.seeds), order.count
            lowest, highest = order.firsts.min(), order.firsts.max() + order.count - 1
        else:
            self.order = np.atleast_2d(np.arange(len(x)) if order is None else np.array(order))
            if self.order.ndim != 2 or self.order.dtype.kind not in "iu" or not self.order.size:
                raise InputError("`order` must hold row numbers, as [steps] or [runs, steps].")
            self.runs, self.epoch = len(self.order), 1
            lowest, highest = self.order.min(), self.order.max()
        if lowest < 0 or highest >= len(x):
            raise InputError(f"The order runs from row {lowest} to {highest}, but there are {len(x)} rows.")

    def rows(self, runs: slice, start: int, stop: int) -> NDArray[np.int32]:
        """As `Shuffled.rows`, but with a single column if all runs share one order."""
        runs = runs if self.runs > 1 else slice(1)
        if isinstance(self.order, Shuffled):
            return self.order.rows(runs, start, stop)
        return np.ascontiguousarray(_cycled(self.order[runs], start, stop).T, np.int32)

    def teacher(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Whether the teacher is there, at each time from `start` to `stop`."""
        if len(self.taught) == 1:
            return np.full(stop - start, self.taught[0])
        return _cycled(self.taught, start, stop)


def _cycled(values: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
    return values[..., np.arange(start, stop) % values.shape[-1]]
