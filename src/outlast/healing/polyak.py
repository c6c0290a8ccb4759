"""The healer's optimiser, which needs no learning rate."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from outlast.faults.words import computable
from outlast.training.scales import Scales, scales_of

_SLOW_FORGETTING = 0.01
_LONGEST_STEP = 0.05  # Of a weight's usual size.
WILD = 32  # Times the largest healthy magnitude.


type State = dict[str, Any]


class Polyak(torch.optim.Optimizer):
    """Adam's direction with Polyak's length: the error divided by its slope.

    Healing knows that an error of 0 was possible, so small damage gets small steps, on any architecture.
    No link is written beyond its tensor's largest healthy magnitude, which is all that a cell can hold.
    It also zeroes *wild* weights, such as a flipped exponent leaves, which no gradient could mend. Where each
    tensor stacks several runs along its first axis, each run moves as it would alone.
    """

    forgetting = 0.3
    boldness = (
        5.0  # The slope is inflated by noise, which momentum averages out, and by weights that are stuck.
    )

    def __init__(self, weights: Sequence[Tensor], state: State) -> None:
        super().__init__(weights, state)

    @classmethod
    def fresh_state(cls, model: nn.Module, weights: Sequence[Tensor], runs: int) -> State:
        """The state for a healthy model's weights."""
        scales: dict[Tensor, Scales] = {}
        for layer in model.modules():
            scales |= scales_of(layer, getattr(layer, "networks", 1))
        by_run = {name: torch.zeros(runs, device=weights[0].device) for name in ("error", "slope", "steps")}
        return by_run | {"tensors": [cls._fresh(weight.detach(), scales[weight]) for weight in weights]}

    def mend(self) -> bool:
        """Zero the wild weights, if there are any."""
        limits = [(weight.detach(), own["limit"]) for weight, own in self._tensors()]
        ranges = torch.stack([end for weight, _ in limits for end in torch.aminmax(weight)]).view(-1, 2)
        peaks = ranges.abs().amax(1).tolist()  # One wait for the device, however many tensors there are.
        wild = [pair for pair, peak in zip(limits, peaks, strict=True) if not peak <= pair[1]]
        if wild:
            self.step(write=partial(_zero_beyond, wild))
        return bool(wild)

    def learn(self, gradients: Sequence[Tensor], errors: Sequence[float], active: Sequence[bool]) -> int:
        """Take a step in the runs that are `active`, to reduce their `errors`. Count the numbers written."""
        counts: list[Tensor] = []
        aims = self.defaults["steps"].new_tensor([errors, active])
        self.step(write=lambda: counts.extend(self._move(gradients, *aims)))
        return int(torch.stack(counts).sum())

    def step(self, closure: None = None, *, write: Callable[[], None]) -> None:  # type: ignore[override]
        """All writes happen here, where the step hooks of stuck faults and error codes can see them."""
        with torch.no_grad():
            write()

    def _tensors(self) -> list[tuple[Tensor, State]]:
        return list(zip(self.param_groups[0]["params"], self.defaults["tensors"], strict=True))

    def _move(self, gradients: Sequence[Tensor], error: Tensor, active: Tensor) -> list[Tensor]:
        shared, tensors = self.defaults, self._tensors()
        fast = active * self.forgetting
        slow = active / shared["steps"].add_(active).clamp(1, 1 / _SLOW_FORGETTING)
        found = [
            self._direction(own, _in_usual_sizes(own, gradient, len(fast)), fast, slow)
            for (_, own), gradient in zip(tensors, gradients, strict=True)
        ]
        shared["slope"].lerp_(torch.stack([slope for _, slope in found]).sum(0).to(fast), fast)
        shared["error"].lerp_(error.nan_to_num(0, 0), fast)
        polyak = self.boldness * shared["error"] / shared["slope"].clamp(min=1e-30)
        length = (active * polyak.clamp(max=_LONGEST_STEP))[:, None]
        return [
            self._write(weight, own, direction.mul_(length), active)
            for (weight, own), (direction, _) in zip(tensors, found, strict=True)
        ]

    @classmethod
    def _fresh(cls, weight: Tensor, scales: Scales) -> State:
        zeros = torch.zeros_like(computable(weight).flatten())
        return sizes_of(weight, scales) | {"mean": zeros, "power": zeros.clone()}

    def _direction(self, own: State, gradient: Tensor, fast: Tensor, slow: Tensor) -> tuple[Tensor, Tensor]:
        """Adam's direction, and each run's slope along the gradient alone.

        The slope along the momentum would vanish in a swing, and so lengthen the very steps that cause it.
        """
        mean = own["mean"].view_as(gradient).lerp_(gradient, fast[:, None].to(gradient))
        squares = gradient.square_()
        power = own["power"].view_as(squares).lerp_(squares, slow[:, None].to(squares))
        evening = power.clamp_(min=1e-24).rsqrt()
        slope = squares.mul_(evening).sum(1)
        return evening.mul_(mean), slope

    def _write(self, weight: Tensor, own: State, step: Tensor, active: Tensor) -> Tensor:
        """Take away a step that is given in usual sizes, and count the numbers that it moves."""
        scales = Scales(own["rows"], own["columns"])
        weight.sub_(scales.as_grid(step).mul_(scales.rows).mul_(scales.columns).view_as(weight))
        if "reach" in own:
            reach = own["reach"].view(len(active), -1).where(active[:, None] > 0, torch.inf)
            reach = reach.view(-1, *[1] * weight.ndim)
            torch.unflatten(weight, 0, (len(reach), -1)).clamp_(-reach, reach)
        return step.count_nonzero()


def sizes_of(weight: Tensor, scales: Scales) -> State:
    """A healthy tensor's scales, the limit beyond which it is wild, and each network's `reach` for links."""
    room = 0 if weight.ndim > 1 else 10 * float(scales.rows.max() * scales.columns.max())  # Biases may grow.
    sizes = {**scales._asdict(), "limit": WILD * (max(float(weight.abs().max()), room) or 1)}
    return sizes | {"reach": scales.as_grid(weight).abs().amax((1, 2))} if weight.ndim > 1 else sizes


def _in_usual_sizes(own: State, gradient: Tensor, runs: int) -> Tensor:
    """A gradient as `[runs, weights]`, in units in which nothing overflows or falls under a floor."""
    grid = Scales(own["rows"], own["columns"]).as_grid(computable(gradient.to_dense()))
    scaled: Tensor = (grid * own["rows"]).mul_(own["columns"]).reshape(runs, -1)
    return scaled.nan_to_num_(0, 0, 0).clamp_(-1e15, 1e15)


def _zero_beyond(wild: Sequence[tuple[Tensor, float]]) -> None:
    for weight, limit in wild:
        weight.copy_(torch.where(weight.abs() <= limit, weight, 0))
