"""The conditions that all strategies share."""

from dataclasses import dataclass, field

from torch import Tensor

from outlast.calling import Inputs
from outlast.scores import Reading


@dataclass(frozen=True)
class Service:
    """A `stream` to serve for `horizon` inputs, and a `test` set that is only ever scored.

    `labels` belong to the stream, and only a teacher sees them. `task` is what a healer is told, and
    `reference` is the healthy network's score.
    """

    stream: Inputs
    labels: Tensor | None
    test: Inputs
    targets: Tensor
    horizon: int
    seed: int
    drop: float
    reading: Reading = field(default_factory=Reading)
    task: str = "classification"
    reference: float = 0.0
