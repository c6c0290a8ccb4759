"""The conditions that all strategies share."""

from dataclasses import dataclass

from outlast.batches import Batch
from outlast.evaluation.scorer import Scorer
from outlast.faults.schedule import Schedule


@dataclass(frozen=True)
class Service:
    """A `stream` to serve for `horizon` inputs, and a `scorer` on other rows, which nothing learns from.

    `labels` belong to the stream, and only a teacher learns from them. Losing `drop` ends a life.
    Every member has the failures of the `chip`, if there is one, from the start.
    """

    stream: Batch
    labels: Batch | None
    scorer: Scorer
    horizon: int
    seed: int
    drop: float
    chip: Schedule | None = None
