"""Learning rules: what is minimised, and how each step is taken."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from outlast.errors import require_between, require_choice, require_positive
from outlast.training.losses import LOSSES, Loss


@dataclass(frozen=True)
class Rule(ABC):
    """What is minimised, and how each step is taken.

    Args:
        learning_rate: The length of a step for a unit of gradient.
        loss: "cross_entropy" or "binary_cross_entropy", both on logits; "squared", half the sum over outputs;
            or a function of outputs and targets. None means cross-entropy for labels, and else squared error.
        anneal: Whether the learning rate falls in a straight line to 0.
        weight_decay: Decoupled for Adam, and added to the gradient for Backprop.
        max_norm: A cap on the gradient's length.
        max_step: A cap on that length times the learning rate of the moment.
        clip: After each step, cut every tensor of links back to this many times its root mean square.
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
    def optimiser(self, parameters: list[Tensor]) -> Optimizer:
        """A fresh optimiser that takes this rule's steps."""


@dataclass(frozen=True)
class Adam(Rule):
    """Adam, with decoupled weight decay.

    Args:
        learning_rate: About the most that a step moves a weight.

    The other arguments are those of `Rule`.
    """

    learning_rate: float = 1e-3

    def optimiser(self, parameters: list[Tensor]) -> Optimizer:
        fused = all(each.is_contiguous() for each in parameters)  # It walks memory whatever the strides.
        adam = torch.optim.AdamW(parameters, self.learning_rate, weight_decay=self.weight_decay, fused=fused)
        return _in_float32(_on_dense_gradients(adam))


@dataclass(frozen=True)
class Backprop(Rule):
    """Gradient descent with momentum, by default on half the squared error, as in both papers.

    Args:
        momentum: The share of each step that carries over to the next.

    The other arguments are those of `Rule`.
    """

    learning_rate: float = 0.2
    momentum: float = 0.0
    _: KW_ONLY
    loss: str | Loss | None = "squared"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("momentum", self.momentum, 0, 1)

    def optimiser(self, parameters: list[Tensor]) -> Optimizer:
        sgd = torch.optim.SGD(parameters, self.learning_rate, self.momentum, weight_decay=self.weight_decay)
        return _on_dense_gradients(sgd)


def _on_dense_gradients(optimiser: Optimizer) -> Optimizer:
    optimiser.register_step_pre_hook(_densify)
    return optimiser


def _densify(optimiser: Optimizer, *_: object) -> None:
    for parameter in optimiser.param_groups[0]["params"]:
        if (gradient := parameter.grad) is not None and (gradient.is_sparse or not gradient.is_contiguous()):
            parameter.grad = gradient.to_dense().contiguous()


def _in_float32(optimiser: Optimizer) -> Optimizer:
    """Adam's squares underflow in 16 bits. What a weight is too coarse to take of a step is carried over."""
    narrow = [each for each in optimiser.param_groups[0]["params"] if each.itemsize < 4]
    homes = [each.data for each in narrow]
    carries = [torch.zeros_like(each, dtype=torch.float32) for each in homes]

    def widen(*_: object) -> None:
        for parameter, home, carry in zip(narrow, homes, carries, strict=True):
            gradient, parameter.grad = parameter.grad, None
            parameter.data = carry.add_(home)
            parameter.grad = None if gradient is None else gradient.float()

    def put_back(*_: object) -> None:
        for parameter, home, carry in zip(narrow, homes, carries, strict=True):
            parameter.grad, parameter.data = None, home.copy_(carry)
            carry.sub_(home).nan_to_num_(0, 0, 0)

    if narrow:
        optimiser.register_step_pre_hook(widen)
        optimiser.register_step_post_hook(put_back)
    return optimiser
