"""The healer's optimiser, which needs no learning rate."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from outlast.faults.words import computable
from outlast.training.scales import Scales, scales_of

_FORGETTING = 0.3
_SLOW_FORGETTING = 0.01
_BOLDNESS = 2.0  # Above 1, as noise inflates the slope of single gradients and momentum averages it out.
_LONGEST_STEP = 0.05  # Of a weight's usual size.
WILD = 32  # Times the largest healthy magnitude.


class Polyak(torch.optim.Optimizer):
    """Adam's direction with Polyak's length: the error divided by its slope.

    Healing knows that an error of 0 was possible, so small damage gets small steps, on any architecture.
    It also zeroes *wild* weights, such as a flipped exponent leaves, which no gradient could mend. Where each
    tensor stacks several runs along its first axis, each run moves as it would alone.
    """

    def __init__(self, weights: Sequence[Tensor], state: dict[str, Any]) -> None:
        super().__init__(weights, state)

    @staticmethod
    def fresh_state(model: nn.Module, weights: Sequence[Tensor], runs: int) -> dict[str, Any]:
        """The state for a healthy model's weights."""
        scales: dict[Tensor, Scales] = {}
        for layer in model.modules():
            scales |= scales_of(layer, getattr(layer, "networks", 1))
        by_run = {name: torch.zeros(runs, device=weights[0].device) for name in ("error", "slope", "steps")}
        return by_run | {"tensors": [_fresh(weight.detach(), scales[weight]) for weight in weights]}

    def mend(self) -> bool:
        """Zero the wild weights, if there are any."""
        limits = [(weight.detach(), own["limit"]) for weight, own in self._tensors()]
        ranges = torch.stack([end for weight, _ in limits for end in torch.aminmax(weight)]).view(-1, 2)
        peaks = ranges.abs().amax(1).tolist()  # One wait for the device, however many tensors there are.
        wild = [pair for pair, peak in zip(limits, peaks, strict=True) if not peak <= pair[1]]
        if wild:
            self.step(write=partial(_zero_beyond, wild))
        return bool(wild)

    def learn(self, gradients: Sequence[Tensor], errors: Sequence[float], active: Sequence[bool]) -> None:
        """Take a step in the runs that are `active`. `errors` are what each run's step should reduce."""
        self.step(write=partial(self._move, gradients, *self.defaults["steps"].new_tensor([errors, active])))

    def step(self, closure: None = None, *, write: Callable[[], None]) -> None:  # type: ignore[override]
        """All writes happen here, where the step hooks of stuck faults and error codes can see them."""
        with torch.no_grad():
            write()

    def _tensors(self) -> list[tuple[Tensor, dict[str, Any]]]:
        return list(zip(self.param_groups[0]["params"], self.defaults["tensors"], strict=True))

    def _move(self, gradients: Sequence[Tensor], error: Tensor, active: Tensor) -> None:
        shared, tensors = self.defaults, self._tensors()
        fast = active * _FORGETTING
        slow = active / shared["steps"].add_(active).clamp(1, 1 / _SLOW_FORGETTING)
        found = [_direction(own, each, fast, slow) for (_, own), each in zip(tensors, gradients, strict=True)]
        shared["slope"].lerp_(torch.stack([slope for _, slope in found]).sum(0), fast)
        shared["error"].lerp_(error.nan_to_num(0, 0), fast)
        polyak = _BOLDNESS * shared["error"] / shared["slope"].clamp(min=1e-30)
        length = (active * polyak.clamp(max=_LONGEST_STEP))[:, None]
        for (weight, _), (direction, _) in zip(tensors, found, strict=True):
            weight.sub_(direction.mul_(length).view_as(weight))


def _fresh(weight: Tensor, scales: Scales) -> dict[str, Any]:
    room = (
        0 if weight.ndim > 1 else 10 * float(scales.rows.max() * scales.columns.max())
    )  # For a bias to grow.
    zeros = torch.zeros_like(computable(weight).flatten())
    limit = WILD * (max(float(weight.abs().max()), room) or 1)
    return {**scales._asdict(), "limit": limit, "mean": zeros, "power": zeros.clone()}


def _direction(own: dict[str, Any], gradient: Tensor, fast: Tensor, slow: Tensor) -> tuple[Tensor, Tensor]:
    """Adam's direction as `[runs, weights]`, and each run's slope along the gradient alone.

    The slope along the momentum would vanish in a swing, and so lengthen the very steps that cause it.
    """
    scales, runs = Scales(own["rows"], own["columns"]), len(fast)
    # In units of each weight's usual size, so that nothing overflows or falls under the floor.
    scaled = (scales.as_grid(gradient.to_dense()) * scales.rows).mul_(scales.columns).reshape(runs, -1)
    scaled.nan_to_num_(0, 0, 0).clamp_(-1e15, 1e15)
    mean = own["mean"].view(runs, -1).lerp_(scaled, fast[:, None].to(scaled))
    squares = scaled.square_()
    evening = own["power"].view(runs, -1).lerp_(squares, slow[:, None].to(scaled)).clamp_(min=1e-24).rsqrt()
    slope = squares.mul_(evening).sum(1).to(fast)
    direction = scales.as_grid(evening.mul_(mean)).mul_(scales.rows).mul_(scales.columns)
    return direction.view(runs, -1), slope


def _zero_beyond(wild: Sequence[tuple[Tensor, float]]) -> None:
    for weight, limit in wild:
        weight.copy_(torch.where(weight.abs() <= limit, weight, 0))
