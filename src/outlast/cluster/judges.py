"""Combining the members' outputs. A member has no say on a row where any of its numbers is not finite."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from outlast.errors import InputError, require_choice
from outlast.faults.words import computable
from outlast.heads import finite_along
from outlast.kernel.settings import RELIABILITY_FLOOR, RELIABILITY_RATE
from outlast.modules import is_traced

_HUGE = 1e19  # Its square overflows a float32. A flipped exponent gives such numbers.


class Judge(nn.Module, ABC):
    """Turns the members' outputs `[members, ..., width]` into one answer `[..., width]`.

    Args:
        members: How many there are.
    """

    def __init__(self, members: int) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, outputs: Tensor) -> Tensor:
        """The verdict. It changes no state."""

    def observe(self, outputs: Tensor) -> None:
        """Learn from outputs that were served."""


class Mean(Judge):
    """The average."""

    def forward(self, outputs: Tensor) -> Tensor:
        plain = outputs.mean(0)
        return plain if _is_modest(plain) else _average(outputs, outputs.new_ones(()))


class Median(Judge):
    """The median of each output: a vote that a minority cannot move, however wrong it is."""

    def forward(self, outputs: Tensor) -> Tensor:
        return _median(outputs)


class Weighted(Judge):
    """An average that trusts each member less, the further it has lately been from the median."""

    deviation: Tensor

    def __init__(self, members: int) -> None:
        super().__init__(members)
        self.register_buffer("deviation", torch.zeros(members, 1))

    @property
    def weights(self) -> Tensor:
        """Each member's share of the verdict, as `[members, 1]`."""
        deviation = computable(self.deviation)
        relative = deviation / deviation.mean(0).clamp(min=1e-30)
        trust = 1 / (relative + RELIABILITY_FLOOR)
        return torch.div(trust, trust.sum(0))

    def forward(self, outputs: Tensor) -> Tensor:
        return _average(outputs, self.weights.to(outputs).view(-1, *[1] * (outputs.ndim - 1)))

    def observe(self, outputs: Tensor) -> None:
        outputs, before = outputs.detach().float(), self.deviation.to(outputs.device, torch.float32)
        distance = (outputs - _median(outputs)).square().sum(-1).flatten(1).clamp(max=1e30)
        recent = torch.where(finite_along(outputs).flatten(1), distance, before).mean(1, keepdim=True)
        after = before.lerp(recent, 1 - (1 - RELIABILITY_RATE) ** outputs.shape[1])
        self.deviation.copy_(after.clamp(max=torch.finfo(self.deviation.dtype).max))


JUDGES: dict[str, type[Judge]] = {"mean": Mean, "median": Median, "weighted": Weighted}


def as_judge(judge: str | type[Judge]) -> type[Judge]:
    """The class of that name, or the class itself."""
    if isinstance(judge, type) and issubclass(judge, Judge):
        return judge
    if isinstance(judge, Judge):
        raise InputError(f"Each cluster makes its own judge, so pass the class: {type(judge).__name__}.")
    require_choice("judge", judge, JUDGES)
    return JUDGES[judge]


def _is_modest(values: Tensor) -> bool:
    """True only if none is NaN or huge, which spares screening the members."""
    return values.is_cpu and not is_traced() and abs(values.sum().item()) < _HUGE


def _average(outputs: Tensor, weights: Tensor) -> Tensor:
    finite = finite_along(outputs.detach())[..., None]
    modest = finite & (computable(outputs.detach()).abs().amax(-1, keepdim=True) < _HUGE)
    usable = modest | finite & (modest.sum(0) == 0)
    shares = usable * weights
    return (torch.where(usable, outputs, 0) * (shares / shares.sum(0))).sum(0)


def _median(outputs: Tensor) -> Tensor:
    if _is_modest(outputs):
        ordered, half = _sorted(outputs), len(outputs) // 2
        return ordered[half] if len(outputs) % 2 else ordered[half - 1] / 2 + ordered[half] / 2
    usable = finite_along(outputs.detach())[..., None]
    count = usable.sum(0, keepdim=True)
    middles = torch.cat([(count - 1).clamp(min=0) // 2, count // 2]).expand(2, *outputs.shape[1:])
    lower, upper = torch.stack(_sorted(torch.where(usable, outputs, torch.inf))).gather(0, middles)
    return torch.where(count[0] > 0, lower / 2 + upper / 2, torch.nan)


def _sorted(outputs: Tensor) -> list[Tensor]:
    """A sorting network. On a small model's outputs, `sort` would take longer than the members do."""
    ordered = list(outputs.unbind())
    for end in range(1, len(ordered)):
        for place in range(end, 0, -1):
            left, right = ordered[place - 1 : place + 1]
            ordered[place - 1 : place + 1] = torch.minimum(left, right), torch.maximum(left, right)
    return ordered
