"""DenseNetwork networks of one shape as one vector, with back-propagation written out.

On networks this small, autograd's bookkeeping takes about as long as the arithmetic.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from outlast.kernel.plan import Activation, DenseNetwork

# Each named loss has the gradient `reading(outputs) - targets`.
_READINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cross_entropy": partial(torch.softmax, dim=1),
    "binary_cross_entropy": torch.sigmoid,
    "squared": torch.clone,
}


class _Layer(NamedTuple):
    """One layer of every network, as `[networks, units, inputs]`. The biases have one input."""

    links: Tensor
    biases: Tensor
    link_slopes: Tensor
    bias_slopes: Tensor
    activation: Activation


class Stack:
    """A copy of some models' `weights`, so that failures and the optimiser take one operation each."""

    def __init__(self, networks: Sequence[DenseNetwork], activations: Sequence[Activation]) -> None:
        alike = list(zip(*(network.tensors.values() for network in networks), strict=True))
        self._parameters = [parameter for parameters in alike for parameter in parameters]
        self.weights = torch.cat([parameter.detach().flatten() for parameter in self._parameters])
        self.weights.grad = self.gradient = torch.zeros_like(self.weights)

        def by_tensor(vector: Tensor) -> list[Tensor]:
            parts = vector.split([len(networks) * first.numel() for first, *_ in alike])
            return [part.view(len(networks), len(own[0]), -1) for part, own in zip(parts, alike, strict=True)]

        values, slopes = by_tensor(self.weights), by_tensor(self.gradient)
        self._layers = list(
            map(_Layer, values[::2], values[1::2], slopes[::2], slopes[1::2], activations, strict=True)
        )

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Make the models' parameters views of the stack. If the block finishes, they keep its values."""
        homes = [parameter.data for parameter in self._parameters]
        sizes = [home.numel() for home in homes]
        values, slopes = self.weights.split(sizes), self.gradient.split(sizes)
        try:
            for parameter, value, slope in zip(self._parameters, values, slopes, strict=True):
                parameter.data, parameter.grad = value.view_as(parameter), slope.view_as(parameter)
            yield
        finally:
            for parameter, home in zip(self._parameters, homes, strict=True):
                parameter.data = home
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter.detach().copy_(value.view_as(parameter))

    def differentiate(self, inputs: Tensor, targets: Tensor, loss: str) -> None:
        """Fill `gradient`. Inputs and targets are `[networks, columns, rows]`, or labels in one column."""
        signals = [inputs]
        for layer in self._layers:
            signals.append(_activate(torch.baddbmm(layer.biases, layer.links, signals[-1]), layer.activation))
        errors = _READINGS[loss](signals[-1])
        if targets.shape == errors.shape:
            errors -= targets
        else:
            errors.scatter_(1, targets, -1, reduce="add")
        errors /= inputs.shape[2]
        for layer in reversed(self._layers):
            errors = _before_activation(errors, signals.pop(), layer.activation)
            torch.bmm(errors, signals[-1].mT, out=layer.link_slopes)
            torch.sum(errors, 2, keepdim=True, out=layer.bias_slopes)
            if len(signals) > 1:
                errors = torch.bmm(layer.links.mT, errors)


def _activate(sums: Tensor, activation: Activation) -> Tensor:
    squashes, slope, low = activation
    if squashes:
        return sums.mul_(slope).sigmoid_().mul_(1 - low).add_(low)
    if slope == 0:
        return sums.relu_()
    return sums if slope == 1 else F.leaky_relu_(sums, slope)


def _before_activation(errors: Tensor, outputs: Tensor, activation: Activation) -> Tensor:
    squashes, slope, low = activation
    if squashes:
        return errors.mul_(outputs - low).mul_(1 - outputs).mul_(slope / (1 - low))
    if slope == 0:
        return _RELU_BACKWARD(errors, outputs, 0)
    return errors if slope == 1 else _LEAKY_BACKWARD(errors, outputs, slope, True)


_RELU_BACKWARD: Callable[..., Tensor] = torch.ops.aten.threshold_backward.default
_LEAKY_BACKWARD: Callable[..., Tensor] = torch.ops.aten.leaky_relu_backward.default
