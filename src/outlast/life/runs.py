"""What makes one run differ from another: its failures, and its place in the stream."""

import numpy as np
from numpy.typing import NDArray

from outlast import batches
from outlast.batches import Batch
from outlast.faults.schedule import Schedule
from outlast.life.chip import on_top_of
from outlast.life.design import Design
from outlast.life.service import Service
from outlast.life.spares import past_the_spares

_STREAM = 2**31  # Keeps the stream's seeds apart from the members'.


class Runs:
    """Some runs of a design. A run and a member have one seed in all strategies, which pairs them."""

    def __init__(self, design: Design, service: Service, numbers: range) -> None:
        self.design, self.service = design, service
        # For each run and member: the failures of its own cells, and of each set of spare ones.
        self._pools = [[self._pool(run, place) for place in range(len(design.members))] for run in numbers]
        self.schedules = [[self._felt(place, pool) for place, pool in enumerate(run)] for run in self._pools]
        self._stream_rows = batches.count(service.stream)
        generators = (np.random.default_rng((service.seed, run, _STREAM)) for run in numbers)
        self._firsts = np.array([rng.integers(self._stream_rows) for rng in generators])

    def __len__(self) -> int:
        return len(self.schedules)

    @property
    def labels(self) -> Batch | None:
        """The stream's labels, for a teacher, unless they are for the user's metric alone."""
        is_taught = self.design.strategy.teacher and self.service.scorer.task.reads_labels
        return self.service.labels if is_taught else None

    def rows(self, start: int, stop: int) -> NDArray[np.int64]:
        """The rows served from time `start` to `stop`, as [times, runs]. Each run goes round the stream."""
        return np.asarray((np.arange(start, stop)[:, None] + self._firsts) % self._stream_rows)

    def failure_times(self) -> list[NDArray[np.float64]]:
        """For each run, when its components fail, spare cells too, in order."""
        times = ([each.times() for pool in run for each in pool] for run in self._pools)
        return [np.sort(np.concatenate(run), kind="stable") for run in times]

    def _pool(self, run: int, place: int) -> list[Schedule]:
        design, service = self.design, self.service
        wear, member = design.wears[place], design.members[place]
        seeds = range(place, len(design.members) * (1 + design.spare_cells), len(design.members))
        samples = (wear.sample(member, service.horizon, (service.seed, run, each)) for each in seeds)
        return [on_top_of(service.chip, sample) for sample in samples]

    def _felt(self, place: int, pool: list[Schedule]) -> Schedule:
        if len(pool) == 1:
            return pool[0]
        return past_the_spares(pool, self.design.wears[place].components(self.design.members[place]))
