"""The healer's optimiser, which needs no learning rate."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from outlast.faults.words import computable, peak, within
from outlast.training.optimisers import Lean

_FORGETTING = 0.3
_SLOW_FORGETTING = 0.01
_BOLDNESS = 2.0  # Above 1, as noise inflates the slope of single gradients and momentum averages it out.
_LONGEST_STEP = 0.05  # Of a tensor's healthy root mean square.
_SMALLEST_SCALE = 0.01
_GROUP = 2**20  # Tensors are joined up to this many numbers: few calls, and little scratch memory.
WILD = 32  # Times the largest healthy magnitude.


class Stepper(Lean):
    """Adam's direction with Polyak's length: the error divided by its slope.

    Healing knows that an error of 0 was possible, so small damage gets small steps, on any architecture.
    It also zeroes *wild* weights, such as a flipped exponent leaves, which no gradient could mend.
    With `stacked` axes (runs, members), each run moves exactly as it would alone.
    """

    def __init__(self, weights: Sequence[Tensor], stacked: tuple[int, ...]) -> None:
        super().__init__(weights, {})
        self._weights, self._networks, self._groups = weights, stacked or (1, 1), _grouped(weights)
        ranges = _ranges(weights, stacked)
        # A group's state is kept under its first tensor, and what all share under the very first.
        for group in self._groups:
            healthy = [computable(weight.detach()).reshape(*self._networks, -1) for weight in weights[group]]
            scales, limits = zip(*ranges[group], strict=True)
            self.state[weights[group.start]] = {
                "scales": torch.stack(scales, -1),
                "limits": list(limits),
                "mean": torch.zeros_like(joined := torch.cat(healthy, -1)),
                "power": torch.zeros_like(joined),
            }
        shared = self.state[weights[0]]
        for name in ("error", "slope", "steps"):
            shared[name] = torch.zeros_like(shared["scales"][:, :1, :1])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            name: vars(self)[name] for name in ("_weights", "_networks", "_groups")
        }

    def mend(self) -> bool:
        """Zero the wild weights, if there are any."""
        limits = [limit for group in self._groups for limit in self._state_of(group)["limits"]]
        wild = [pair for pair in zip(self._weights, limits, strict=True) if not within(*pair)]
        if wild:
            self.step(write=partial(_zero_beyond, wild))
        return bool(wild)

    def learn(self, gradients: Sequence[Tensor], errors: Sequence[float], active: Sequence[bool]) -> None:
        """Take a step in the runs that are `active`. `errors` are what each run's step should reduce."""
        by_run = self.state[self._weights[0]]["steps"].new_tensor([errors, active]).view(2, -1, 1, 1)
        self.step(write=partial(self._move, gradients, *by_run))

    def step(self, closure: None = None, *, write: Callable[[], None]) -> None:  # type: ignore[override]
        """All writes happen here, where the step hooks of stuck faults and error codes can see them."""
        with torch.no_grad():
            write()

    def _move(self, gradients: Sequence[Tensor], error: Tensor, active: Tensor) -> None:
        shared = self.state[self._weights[0]]
        fast = active * _FORGETTING
        slow = active / shared["steps"].add_(active).clamp(1, 1 / _SLOW_FORGETTING)
        found = [
            self._direction(self._state_of(group), gradients[group], fast, slow) for group in self._groups
        ]
        directions, (slope, *more) = zip(*found, strict=True)
        shared["slope"].lerp_(sum(more, slope), fast)
        shared["error"].lerp_(error.nan_to_num(0, 0), fast)
        polyak = _BOLDNESS * shared["error"] / shared["slope"].clamp(min=1e-30)
        length = active * polyak.clamp(max=_LONGEST_STEP)
        for group, (direction, parts) in zip(self._groups, directions, strict=True):
            direction.mul_(length)
            weights = list(self._weights[group])
            torch._foreach_sub_(weights, list(map(Tensor.view_as, parts, weights, strict=True)))

    def _direction(
        self, state: dict[str, Any], gradients: Sequence[Tensor], fast: Tensor, slow: Tensor
    ) -> tuple[tuple[Tensor, Sequence[Tensor]], Tensor]:
        """Adam's direction for a group, whole and by tensor, and each run's slope along the gradient alone.

        The slope along the momentum would vanish in a swing, and so lengthen the very steps that cause it.
        """
        pieces = [
            (each.to_dense() if each.is_sparse else each).reshape(*self._networks, -1) for each in gradients
        ]
        gradient = computable(torch.cat(pieces, -1)).nan_to_num_(0, 0, 0).clamp_(-1e15, 1e15)
        state["mean"].lerp_(gradient, fast.to(gradient))
        squares = gradient.square_()
        evening = state["power"].lerp_(squares, slow.to(gradient)).clamp_(min=1e-24).rsqrt()
        parts = evening.split_with_sizes([piece.shape[-1] for piece in pieces], -1)
        torch._foreach_mul_(parts, state["scales"][..., None].unbind(2))
        slope = squares.mul_(evening).sum((1, 2), keepdim=True).to(fast)
        return (evening.mul_(state["mean"]), parts), slope

    def _state_of(self, group: slice) -> dict[str, Any]:
        state: dict[str, Any] = self.state[self._weights[group.start]]
        return state


def _ranges(weights: Sequence[Tensor], stacked: tuple[int, ...]) -> list[tuple[Tensor, float]]:
    """Each tensor's scale in each network, and the limit beyond which its weights are wild.

    A bias near zero must be free to grow, but only as far as suits the links before it: those may be tiny
    because they carry the unit of the inputs or the outputs.
    """
    ranges, least_scale, least_limit = [], _SMALLEST_SCALE, 1.0
    for weight in weights:
        values = computable(weight.detach()).reshape(*(stacked or (1, 1)), -1)
        scale, limit = values.square().mean(-1).sqrt(), WILD * peak(values)
        if weight.ndim - len(stacked) >= 2 and limit:
            least_scale, least_limit = min(float(scale.max()), _SMALLEST_SCALE), min(limit, 1)
        ranges.append((scale.clamp(min=least_scale), max(limit, least_limit)))
    return ranges


def _zero_beyond(wild: Sequence[tuple[Tensor, float]]) -> None:
    for weight, limit in wild:
        weight.copy_(torch.where(weight.abs() <= limit, weight, 0))


def _grouped(tensors: Sequence[Tensor]) -> list[slice]:
    starts, size = [0], 0
    for place, tensor in enumerate(tensors):
        if size and size + tensor.numel() > _GROUP:
            starts, size = [*starts, place], 0
        size += tensor.numel()
    return list(map(slice, starts, [*starts[1:], len(tensors)], strict=True))
