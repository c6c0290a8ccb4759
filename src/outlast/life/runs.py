"""What makes one run differ from another: its failures, and its place in the stream."""

import numpy as np
from numpy.typing import NDArray

from outlast import batches
from outlast.batches import Batch
from outlast.life.design import Design
from outlast.life.service import Service

_STREAM = 2**31  # Keeps the stream's seeds apart from the members'.


class Runs:
    """Some runs of a design. A run and a member have one seed in all strategies, which pairs them."""

    def __init__(self, design: Design, service: Service, numbers: range) -> None:
        self.design, self.service = design, service
        members = list(enumerate(zip(design.wears, design.members, strict=True)))
        self.schedules = [
            [
                wear.sample(member, service.horizon, (service.seed, run, place))
                for place, (wear, member) in members
            ]
            for run in numbers
        ]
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
        """For each run, when its components fail, in order."""
        return [
            np.sort(np.concatenate([each.times() for each in run]), kind="stable") for run in self.schedules
        ]
