"""Least squares for one layer, over the weights that its failed memory can still hold.

Weights are `[groups, inputs, outputs]` throughout, since each group of a convolution has inputs of its own.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

_ITERATIONS, _STIFFNESS, _OVERSHOOT = 6, 0.15, 1.6
_DAMPING, _SHRINKAGE = 0.01, 0.25
_BLOCK = 128


class Memory(ABC):
    """What holds a layer's weights. Each weight has an interval, and a grid of `step` within it."""

    step: Tensor | None = None

    @abstractmethod
    def arrange(self, wanted: Tensor, harm: Tensor) -> None:
        """Settle which part holds which weight, given what a squared error costs at each input."""

    @abstractmethod
    def bounds(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """For each weight, the ends of its interval. A crossbar's gains first adapt to what is `wanted`."""

    @abstractmethod
    def write(self, weights: Tensor) -> None:
        """Store weights that lie within the last `bounds`."""


class Moments:
    """Sums over a layer's inputs in the mended model, and over what its outputs lack through them."""

    def __init__(self, clean: Tensor) -> None:
        groups, inputs, _ = clean.shape
        self.clean, self.count = clean, 0
        self.second, self.lacking = clean.new_zeros(groups, inputs, inputs), torch.zeros_like(clean)

    def add(self, healthy: Tensor, mended: Tensor) -> None:
        """Take in `[groups, samples, inputs]` as each model has them."""
        self.count += mended.shape[1]
        (samples, inputs), outputs, lost = mended.shape[1:], self.clean.shape[2], healthy - mended
        if inputs * (samples + outputs) < 2 * samples * outputs:  # The cheaper order.
            self.lacking.baddbmm_(mended.mT @ lost, self.clean)
        else:
            self.lacking.baddbmm_(mended.mT, lost @ self.clean)
        for start in range(0, mended.shape[2], 2 * _BLOCK):  # The lower triangle is enough.
            end = start + 2 * _BLOCK
            self.second[:, start:end, :end].baddbmm_(mended[..., start:end].mT, mended[..., :end])

    @property
    def is_usable(self) -> bool:
        """Whether the layer has had finite inputs other than 0."""
        return bool(0 < self.second.diagonal(dim1=1, dim2=2).sum() + 0 * self.lacking.sum() < torch.inf)


def write_nearest(memory: Memory, wanted: Tensor) -> None:
    """Give each weight the nearest value that it can hold, knowing nothing of the inputs."""
    memory.arrange(wanted, torch.ones_like(wanted[..., :1]))
    low, high = memory.bounds(wanted)
    memory.write(wanted.clamp(low, high) if memory.step is None else _on_grid(wanted, low, high, memory.step))


def write_best(memory: Memory, moments: Moments) -> None:
    """Write the weights that bring the layer's outputs nearest to the healthy model's.

    ADMM (the alternating direction method of multipliers) finds them within their intervals, for all outputs
    at once. Rounding then passes each weight's error on to those still to come.
    """
    hessian = _damped(moments)
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    stiffness = _STIFFNESS * diagonal[..., None]
    diagonal += stiffness[..., 0]
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    diagonal -= stiffness[..., 0]

    wanted = moments.clean.baddbmm(inverse, moments.lacking)
    # An error costs only what the weights on correlated inputs cannot make up for.
    memory.arrange(wanted, 1 / inverse.diagonal(dim1=1, dim2=2)[..., None] - stiffness)
    held, tension = wanted.clamp(*memory.bounds(wanted)), torch.zeros_like(wanted)
    for _ in range(_ITERATIONS):
        free = wanted.baddbmm(inverse, (held - tension - moments.clean).mul_(stiffness))
        pulled = held.lerp_(free, _OVERSHOOT).add_(tension)
        low, high = memory.bounds(pulled)
        held = pulled.clamp(low, high)
        tension = pulled.sub_(held)
    del inverse
    memory.write(held if memory.step is None else _rounded(held, low, high, memory.step, hessian))


def _damped(moments: Moments) -> Tensor:
    """The fewer the samples, the less their correlations are trusted."""
    second = moments.second
    diagonal = second.diagonal(dim1=1, dim2=2)
    floor = _DAMPING * diagonal.mean(1, keepdim=True).clamp(min=1e-6 * diagonal.mean())
    diagonal.mul_(1 + 1e-3 + _SHRINKAGE * second.shape[1] / moments.count).add_(floor)
    return second


def _on_grid(values: Tensor, low: Tensor, high: Tensor, step: Tensor) -> Tensor:
    return torch.addcmul(low, ((values - low) / step).nan_to_num_().round_(), step).clamp_(low, high)


def _rounded(weights: Tensor, low: Tensor, high: Tensor, step: Tensor, hessian: Tensor) -> Tensor:
    """Babai's nearest plane, which GPTQ also is: from the last input back to the first."""
    factor = torch.linalg.cholesky(hessian)
    feedback = factor.div_(factor.diagonal(dim1=1, dim2=2)[:, None].clone())
    aims, errors, step = weights.clone(), torch.empty_like(weights), step.expand_as(weights)
    for end in range(weights.shape[1], 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        aims[:, start:end] += feedback[:, end:, start:end].mT @ errors[:, end:]
        for k in reversed(range(start, end)):
            aim = aims[:, k] + (feedback[:, None, k + 1 : end, k] @ errors[:, k + 1 : end])[:, 0]
            errors[:, k] = weights[:, k] - _on_grid(aim, low[:, k], high[:, k], step[:, k])
    return weights - errors
