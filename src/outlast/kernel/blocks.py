"""The kernel's memory, in blocks of runs that share nothing, and the calls that work on it."""

import copy
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from outlast.kernel.failures import STRIKE, Fresh
from outlast.kernel.patterns import Patterns
from outlast.kernel.plan import GAINS, LANES, PLANES, WEIGHTS, MemoryLayout
from outlast.kernel.settings import NO_FEEDBACK, WEIGHTED, LoopSettings

# Bounds on one compiled call, so that its row numbers stay in the cache and Ctrl-C is soon heard.
_ROWS_PER_CALL, _WORK_PER_CALL = 2**18, 2**31
_NO_STRIKES, _NO_ANSWERS = np.empty(0, STRIKE), np.empty((0, 0), np.float32)


class BlockArrays(NamedTuple):
    """The memory of one block. The lengths of the two `lanes` tell the compiler its width and span."""

    lanes: tuple[tuple[int, ...], ...]
    state: NDArray[np.float32]
    reach: NDArray[np.float32]  # How much of a step shows in each cell.
    # Room to work in.
    activity: NDArray[np.float32]  # The members' values, then their slopes, then their deltas.
    pattern: NDArray[np.float32]
    verdict: NDArray[np.float32]
    votes: NDArray[np.float32]  # Whether each member has a say, then how much.


class Stretch(NamedTuple):
    """What happens to a block from time `start` on."""

    start: int
    table: NDArray[np.float32]
    rows: NDArray[np.int32]
    taught: NDArray[np.bool_]
    hits: NDArray[np.void] = _NO_STRIKES
    answers: NDArray[np.float32] = _NO_ANSWERS


class Blocks:
    """Every run's `state` [blocks, planes, cells, lanes], its judge's `records`, and its failures to come."""

    def __init__(self, layout: MemoryLayout, runs: int) -> None:
        self.layout, self.runs = layout, runs
        blocks = math.ceil(runs / layout.width)
        self.state = _aligned((blocks, len(PLANES), layout.members * layout.cells, layout.width), 0)
        self.state[:, GAINS] = 1
        # How far each member has strayed, for the weighted judge, and its standing, for the printed one.
        self.records = np.zeros((blocks, 2, layout.members, layout.width), np.float32)
        self.records[:, 1] = 1
        self.pending: list[NDArray[np.void]] = [_NO_STRIKES] * blocks
        self.fresh: Fresh | None = None

    def copy(self) -> Blocks:
        """A twin that shares nothing that changes."""
        twin = copy.copy(self)
        twin.state, twin.records = _aligned(self.state.shape, self.state), self.records.copy()
        twin.pending = list(self.pending)
        return twin

    def load(self, cells: NDArray[np.intp], weights: NDArray[Any]) -> None:
        """Set each run's `weights` [runs, cells]."""
        # Spare lanes shadow the last run. Left at zero they would fill with slow subnormal numbers.
        runs = np.arange(len(self.state) * self.layout.width).reshape(len(self.state), -1)
        self.state[:, WEIGHTS, cells] = weights.take(runs, axis=0, mode="clip").transpose(0, 2, 1)

    def by_run(self, plane: NDArray[np.float32]) -> NDArray[np.float32]:
        """[blocks, cells, lanes] as [runs, cells]."""
        return plane.transpose(0, 2, 1).reshape(-1, plane.shape[1])[: self.runs]

    def present(self, settings: LoopSettings, patterns: Patterns, start: int, until: int) -> None:
        """Take every run from one time to another."""
        most = min(_ROWS_PER_CALL // self.layout.width, _WORK_PER_CALL // self.state[0, 0].size)
        steps = max(most // patterns.epoch, 1) * patterns.epoch

        def work(block: int, runs: slice) -> Iterator[None]:
            for now in range(start, until, steps):
                stop = min(now + steps, until)
                rows, taught = patterns.rows(runs, now, stop), patterns.teacher(now, stop)
                stretch = Stretch(now, patterns.table, rows, taught, self._due(block, stop))
                self._call(settings, block, stretch)
                yield

        self._each(work)

    def strike(self, settings: LoopSettings, time: int) -> None:
        """Put the failures up to `time` in force."""
        idle = Stretch(time, _NO_ANSWERS, np.empty((0, 1), np.int32), np.empty(0, bool))
        for block in range(len(self.state)):
            if len(due := self._due(block, time)):
                self._call(settings, block, idle._replace(hits=due))

    def answer(self, settings: LoopSettings, patterns: Patterns, voices: range) -> NDArray[np.float32]:
        """[runs, voices, rows, outputs], where voice 0 is the judge and the others are the members."""
        count, outputs = len(patterns.table), self.layout.layers["units"][-1]
        stretch = Stretch(0, patterns.table, patterns.rows(slice(1), 0, count), patterns.teacher(0, count))
        result = np.empty((self.runs, len(voices), count, outputs), np.float32)

        def work(block: int, runs: slice) -> Iterator[None]:
            answers = np.empty((count, self.layout.members + 1, outputs, self.layout.width), np.float32)
            self._call(settings, block, stretch._replace(answers=answers.reshape(count, -1)))
            result[runs] = answers.transpose(3, 1, 0, 2)[: runs.stop - runs.start, voices.start : voices.stop]
            yield

        self._each(work)
        return result

    def _due(self, block: int, time: int) -> NDArray[np.void]:
        strikes = self.pending[block]
        due = np.searchsorted(strikes["time"], time, side="right")
        self.pending[block] = strikes[due:]
        return strikes[:due]

    def _each(self, work: Callable[[int, slice], Iterator[None]]) -> None:
        """Do each block's work, on PyTorch's number of threads. It can be abandoned wherever it yields."""
        width, abandoned = self.layout.width, Event()

        def finish(block: int) -> None:
            for _ in work(block, slice(block * width, min((block + 1) * width, self.runs))):
                if abandoned.is_set():
                    break

        blocks = range(len(self.state))
        threads = min(torch.get_num_threads(), len(blocks))
        with ThreadPoolExecutor(threads) as pool:
            try:
                list(pool.map(finish, blocks) if threads > 1 else map(finish, blocks))
            finally:
                abandoned.set()

    def _call(self, settings: LoopSettings, block: int, stretch: Stretch) -> None:
        from outlast.kernel.loop import compiled, present

        memory, fresh = self._memory(block, columns=stretch.table.shape[1]), self.fresh
        if fresh is not None:
            seeds = fresh.seeds[block * self.layout.width : (block + 1) * self.layout.width]
            fresh = fresh._replace(seeds=seeds, chosen=fresh.chosen.copy())
        judges = len(stretch.answers) > 0 or settings.judge >= WEIGHTED or settings.feedback != NO_FEEDBACK
        run = compiled(present, memory.lanes, judges, fresh is None)
        run(self.layout.layers, settings, memory, stretch, self.records[block] if judges else None, fresh)

    def _memory(self, block: int, columns: int) -> BlockArrays:
        layout, state = self.layout, self.state[block].reshape(len(PLANES), -1)

        def ones(units: int) -> NDArray[np.float32]:
            return _aligned((units * layout.width,), 1)

        return BlockArrays(
            lanes=((0,) * layout.width, (0,) * layout.span),
            state=state,
            # A fresh failure is gone when the step is taken, so the whole step shows.
            reach=state[GAINS] if self.fresh is None else ones(layout.members * layout.cells),
            activity=ones(3 * layout.members * layout.units),
            pattern=ones(columns + LANES),
            verdict=ones(layout.units),
            votes=ones(2 * layout.members),
        )


def _aligned(shape: tuple[int, ...], values: ArrayLike) -> NDArray[np.float32]:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    room = np.empty(size + LANES, np.float32)
    start = -room.ctypes.data % 64 // 4
    array = room[start : start + size].reshape(shape)
    array[...] = values
    return array
