"""What a rule asks for around its optimiser's steps: limits, annealing, and a result that is of use."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outlast.errors import InputError
from outlast.training.course import Course, Replica, trainable
from outlast.training.rules import Rule


class Descent:
    """An optimiser on its way through a course, for one replica or for several that share its tensors."""

    def __init__(self, course: Course, replicas: Sequence[Replica], optimiser: torch.optim.Optimizer) -> None:
        self._rule = course.rule
        self._steps = course.steps(replicas[0].rows)
        self._under_failures = course.has_failures(replicas)
        self._networks = [trainable(replica.model) for replica in replicas]
        self._overflows = np.zeros(len(replicas), int)
        self._group = optimiser.param_groups[0]

    def prepare(self, step: int) -> None:
        """Before a step: set its rate, and limit each network's gradient."""
        if self._rule.anneal:
            self._group["lr"] = self._rule.learning_rate * (1 - step / self._steps)
        cap = min(self._rule.max_norm or math.inf, (self._rule.max_step or math.inf) / self._group["lr"])
        if (self._under_failures or cap < math.inf) and not _length(_gradients(self._group["params"])) < cap:
            self._overflows += [_limit(_gradients(network), cap) for network in self._networks]

    def clip(self, *_: Any) -> None:
        """After a step: cut each tensor of links back to `clip` times its root mean square."""
        if clip := self._rule.clip:
            for links in (each.detach() for network in self._networks for each in network if each.ndim >= 2):
                bound = torch.linalg.vector_norm(links) * (clip / math.sqrt(links.numel()))
                links.clamp_(-bound, bound)

    def finish(self) -> None:
        """After the last step: refuse a result that is of no use."""
        stalled = self._overflows.max() == self._steps
        if stalled and self._under_failures:
            raise learnt_nothing()
        if stalled or not (self._under_failures or math.isfinite(_length(self._group["params"]))):
            raise diverged(self._rule)


def _limit(gradients: list[Tensor], cap: float) -> bool:
    """Cap a gradient's length. Say whether it was infinite or NaN, in which case it becomes zero."""
    length = _length(gradients)
    if not math.isfinite(length):
        torch._foreach_zero_(gradients)
    elif length > cap:
        torch._foreach_mul_(gradients, cap / length)
    return not math.isfinite(length)


def diverged(rule: Rule) -> InputError:
    """The error for training that overflowed with no failure to blame."""
    return InputError(
        f"Training diverged at a learning rate of {rule.learning_rate:g}. Lower it, or scale the data."
    )


def learnt_nothing() -> InputError:
    """The error for training in which the failures left no step to take."""
    return InputError(
        "The failures made every gradient infinite or NaN, so nothing was learnt. "
        "Train under fewer of them, or guard the model's ranges first."
    )


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _length(tensors: list[Tensor]) -> float:
    """The length of the vector that holds them all."""
    return math.hypot(*map(float, torch._foreach_norm([each.detach().to_dense() for each in tensors])))
