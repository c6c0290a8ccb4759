"""Combining the members' outputs. A member has no say on a row where any of its numbers is not finite."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from outlast.answers import HUGE, finite_rows, surely_finite
from outlast.faults.words import computable
from outlast.kernel.settings import RELIABILITY_FLOOR, RELIABILITY_RATE


class Judge(nn.Module, ABC):
    """Turns outputs `[members, ..., width]` into `[..., width]`: NaN where no member is finite.

    Several `runs` of one cluster may be judged at once, along the last of the middle axes.
    """

    def __init__(self, members: int, runs: int = 1) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, outputs: Tensor) -> Tensor:
        """The verdict. It changes no state."""

    def observe(self, outputs: Tensor) -> None:
        """Learn from outputs that were served."""


class Mean(Judge):
    """The average."""

    def forward(self, outputs: Tensor) -> Tensor:
        plain = outputs.mean(0) if outputs.shape[0] > 1 else outputs[0]
        return plain if surely_finite(plain) else _average(outputs, outputs.new_ones(()))


class Median(Judge):
    """The median of each output: a vote that a minority cannot move, however wrong it is."""

    def forward(self, outputs: Tensor) -> Tensor:
        return _median(outputs)


class Weighted(Judge):
    """An average that trusts each member less, the further it has lately been from the median."""

    deviation: Tensor

    def __init__(self, members: int, runs: int = 1) -> None:
        super().__init__(members, runs)
        self.register_buffer("deviation", torch.zeros(members, runs))

    @property
    def weights(self) -> Tensor:
        """Each member's share of the verdict, as `[members, runs]`."""
        deviation = computable(self.deviation)
        relative = deviation / deviation.mean(0).clamp(min=1e-30)
        trust = 1 / (relative + RELIABILITY_FLOOR)
        return torch.div(trust, trust.sum(0))

    def forward(self, outputs: Tensor) -> Tensor:
        members, runs = self.deviation.shape
        return _average(outputs, self.weights.to(outputs).view(members, *[1] * (outputs.ndim - 3), runs, 1))

    def observe(self, outputs: Tensor) -> None:
        members, runs = self.deviation.shape
        outputs, before = outputs.detach().float(), self.deviation.to(outputs.device, torch.float32)
        distance = (outputs - _median(outputs)).square().sum(-1).reshape(members, -1, runs)
        usable = finite_rows(outputs).reshape(distance.shape)
        recent = torch.where(usable, distance.clamp(max=1e30), before[:, None]).mean(1)
        after = before.lerp(recent, 1 - (1 - RELIABILITY_RATE) ** outputs.shape[1])
        self.deviation.copy_(after.clamp(max=torch.finfo(self.deviation.dtype).max))


JUDGES: dict[str, type[Judge]] = {"mean": Mean, "median": Median, "weighted": Weighted}


def _average(outputs: Tensor, weights: Tensor) -> Tensor:
    finite = finite_rows(outputs.detach())[..., None]
    modest = finite & (computable(outputs.detach()).abs().amax(-1, keepdim=True) < HUGE)
    usable = modest | finite & (modest.sum(0) == 0)
    shares = usable * weights
    return (torch.where(usable, outputs, 0) * (shares / shares.sum(0))).sum(0)


def _median(outputs: Tensor) -> Tensor:
    if surely_finite(outputs):
        ordered, half = _sorted(outputs), len(outputs) // 2
        return ordered[half] if len(outputs) % 2 else ordered[half - 1] / 2 + ordered[half] / 2
    usable = finite_rows(outputs.detach())[..., None]
    count = usable.sum(0, keepdim=True)
    middles = torch.cat([(count - 1).clamp(min=0) // 2, count // 2]).expand(2, *outputs.shape[1:])
    lower, upper = torch.stack(_sorted(torch.where(usable, outputs, torch.inf))).gather(0, middles)
    return torch.where(count[0] > 0, lower / 2 + upper / 2, torch.nan)


def _sorted(outputs: Tensor) -> list[Tensor]:
    """For a handful of members, a sorting network is many times as fast as `sort`."""
    ordered = list(outputs.unbind())
    for end in range(1, len(ordered)):
        for place in range(end, 0, -1):
            left, right = ordered[place - 1 : place + 1]
            ordered[place - 1 : place + 1] = torch.minimum(left, right), torch.maximum(left, right)
    return ordered
