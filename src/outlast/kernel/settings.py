"""What the kernel is told to do, as plain numbers."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from outlast.errors import require_between, require_choice, require_positive

JUDGES = ("mean", "median", "weighted", "printed")
MEAN, MEDIAN, WEIGHTED, PRINTED = range(len(JUDGES))
# The weighted judge keeps a moving average, at this rate, of each member's squared distance from the median.
RELIABILITY_RATE = 0.01
RELIABILITY_FLOOR = 0.1  # The share of the mean of those averages that it adds to each.

FEEDBACKS = ("none", "judge", "sharpened")
NO_FEEDBACK, JUDGE, SHARPENED = range(len(FEEDBACKS))
LOSSES = ("squared", "cross_entropy", "binary_cross_entropy")
SQUARED, CROSS_ENTROPY, BINARY_CROSS_ENTROPY = range(len(LOSSES))


@dataclass(frozen=True)
class Learning:
    """One step of gradient descent with momentum for every pattern that has a target.

    Where there is no teacher, `feedback` supplies the target: "judge" is the judge's output, "sharpened"
    that output squared and scaled to sum to 1, and "none" takes no step. The learning rate falls in a
    straight line from time 0 to nothing at `anneal_until`. `max_norm` caps the gradient's length, and
    `max_step` that length times the rate of the moment.
    """

    learning_rate: float
    momentum: float = 0.0
    _: KW_ONLY
    feedback: str = "none"
    anneal_until: int | None = None
    weight_decay: float = 0.0
    max_norm: float | None = None
    max_step: float | None = None

    def __post_init__(self) -> None:
        require_positive("learning_rate", self.learning_rate)
        require_between("momentum", self.momentum, 0, 1)
        require_between("weight_decay", self.weight_decay, 0)
        require_choice("feedback", self.feedback, FEEDBACKS)
        for name in ("anneal_until", "max_norm", "max_step"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))


class LoopSettings(NamedTuple):
    """The scalar arguments of the compiled loop. The defaults learn nothing."""

    members: int
    cells: int
    units: int
    loss: int
    judge: int
    weights_fail: bool
    nodes_fail: bool
    learns: bool = False
    feedback: int = NO_FEEDBACK
    learning_rate: float = 0.0
    annealing: float = 0.0  # The share of the learning rate that each step takes away.
    momentum: float = 0.0
    weight_decay: float = 0.0
    max_norm: float = float("inf")
    max_step: float = float("inf")
