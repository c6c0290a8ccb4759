"""Learning rules: what is minimised, and how each step is taken."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, field

import torch
from torch import Tensor

from outlast.errors import require_between, require_choice, require_positive
from outlast.training.losses import LOSSES, Loss
from outlast.training.optimisers import Lean, LeanAdam, LeanSGD


@dataclass(frozen=True)
class Rule(ABC):
    """What all learning rules have in common.

    `loss` is "cross_entropy", "binary_cross_entropy" (both on logits), "squared" (half the sum over outputs)
    or a function of outputs and targets; None means cross-entropy for labels and squared error otherwise.
    With `anneal` the learning rate falls in a straight line to 0. `max_norm` caps the gradient's length, and
    `max_step` that length times the rate of the moment.
    After each step, `clip` cuts every tensor of links back to that many times its root mean square.
    """

    learning_rate: float
    _: KW_ONLY
    loss: str | Loss | None = None
    anneal: bool = False
    weight_decay: float = 0.0
    max_norm: float | None = None
    max_step: float | None = field(default=None, repr=False)  # Saved healers know a rule by its repr.
    clip: float | None = None

    def __post_init__(self) -> None:
        require_positive("learning_rate", self.learning_rate)
        require_between("weight_decay", self.weight_decay, 0)
        if not (self.loss is None or callable(self.loss)):
            require_choice("loss", self.loss, LOSSES)
        for name in ("max_norm", "max_step"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        if self.clip is not None:
            require_between("clip", self.clip, 1)

    @abstractmethod
    def optimiser(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        """A fresh optimiser that takes this rule's steps."""


@dataclass(frozen=True)
class Adam(Rule):
    """Adam, with decoupled weight decay."""

    learning_rate: float = 1e-3

    def optimiser(self, parameters: list[Tensor]) -> Lean:
        return LeanAdam(parameters, {"lr": self.learning_rate, "weight_decay": self.weight_decay})


@dataclass(frozen=True)
class Backprop(Rule):
    """Gradient descent with momentum, by default on half the squared error, as in both papers."""

    learning_rate: float = 0.2
    momentum: float = 0.0
    _: KW_ONLY
    loss: str | Loss | None = "squared"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("momentum", self.momentum, 0, 1)

    def optimiser(self, parameters: list[Tensor]) -> Lean:
        settings = {"lr": self.learning_rate, "momentum": self.momentum, "weight_decay": self.weight_decay}
        return LeanSGD(parameters, settings)
