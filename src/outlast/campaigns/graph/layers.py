"""The nodes that are linear in a weight. A fault's effect on them is known without running them."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from outlast.campaigns.graph.channels import Channel
from outlast.campaigns.graph.golden_run import GoldenRun
from outlast.campaigns.graph.trace import LEADING, Node, Value, aten

# The places of each operator's input, weight and bias (-1: none), and whether its weight is [out, in].
_DENSE = {
    aten.linear.default: (0, 1, 2, True),
    aten.addmm.default: (1, 2, 0, False),
    aten.mm.default: (0, 1, -1, False),
    aten.matmul.default: (0, 1, -1, False),
}
_CONVOLUTIONS = {
    overload for op in (aten.conv1d, aten.conv2d, aten.conv3d) for overload in (op.default, op.padding)
}


class Layer(ABC):
    """A node whose output has `channels`, each a sum over its `source` with weights of its own."""

    _groups = 1
    _output_axis = 0  # Of the weight.

    def __init__(self, node: Node, source: Value, weight: Value, bias: Value | None, channels: int) -> None:
        self.node, self.source, self.weight, self.bias, self.channels = node, source, weight, bias, channels
        self.output = node.outputs[0]
        self._kernel = weight.tensor
        self.places = self.output.shape.numel() // channels  # The numbers in one channel of one row.

    def is_channel_wise(self, value: Value) -> bool:
        """Whether each element of a constant that the node reads feeds just one channel."""
        is_bias = value is self.bias and value.tensor.shape == (self.channels,)
        return (value is self.weight) != is_bias

    def struck(
        self, value: Value, index: Tensor, new: Tensor, golden: GoldenRun, rows: Tensor
    ) -> tuple[Tensor, Channel]:
        """The pairs whose output moves when element `index` of the weight or bias is `new`, and how."""
        old, new = value.tensor.take(index)[:, None, None], new[:, None, None]
        if value is self.bias:
            channel, factor, noise = index, torch.ones_like(new), None
        else:
            channel, factor = self._factors(index, golden, rows)
            noise = self._rounding(channel, golden, rows)
        added = ((new - old) * factor).abs_()
        excess = (added if noise is None else added.sub_(noise)).amax((1, 2))
        moved = torch.nonzero(~(excess <= 0))[:, 0]  # A NaN has moved too.
        rows, channel = rows.index_select(0, moved), channel.index_select(0, moved)
        factor, old, new = (part.index_select(0, moved) for part in (factor, old, new))
        output = Channel.of(golden.grid(self.output, self.channels, self._inner), rows, channel)
        output.values.sub_(old * factor).add_(new * factor)  # In this order, a lone term is replaced exactly.
        return moved, output

    def _rounding(self, channel: Tensor, golden: GoldenRun, rows: Tensor) -> Tensor | None:
        """How much of a change to these outputs is lost in rounding, unless finding out would not pay."""
        if self._groups > 1 or len(rows) < golden.count:
            return None
        distinct, places = _distinct(channel)
        weights = self._kernel.index_select(self._output_axis, distinct).abs()

        def magnitude(value: Value) -> Tensor:
            if value is self.bias:
                return weights.new_zeros(len(distinct))
            return weights if value is self.weight else golden.whole(value).abs()

        sums = self.output.layout.first(self.node.run(magnitude, golden.count)[0])
        allowed = rounding_allowance(self._kernel, self.channels)
        return sums.reshape(golden.count, -1, len(distinct), self._inner)[rows, :, places] * allowed

    @property
    def _inner(self) -> int:
        return 1

    @abstractmethod
    def _factors(self, index: Tensor, golden: GoldenRun, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The channel that each element of the weight feeds, and the inputs that it multiplies there."""

    @abstractmethod
    def spread(self, channel: Channel, golden: GoldenRun, rows: Tensor) -> Tensor | None:
        """The output when one channel of the source is faulty: the golden one, plus what that adds."""


class Dense(Layer):
    def __init__(self, node: Node, source: Value, weight: Value, bias: Value | None, by_output: bool) -> None:
        super().__init__(node, source, weight, bias, node.outputs[0].shape[-1])
        self._output_axis = 0 if by_output else 1
        self.features = source.shape[-1]

    @cached_property
    def fan_in(self) -> float:
        """The greatest length of the weights that lead to one channel."""
        return float(torch.linalg.vector_norm(self._kernel, 2, 1 - self._output_axis).max())

    @cached_property
    def fan_out(self) -> float:
        """The greatest Σ|weight| that leads from one feature."""
        return float(torch.linalg.vector_norm(self._kernel, 1, self._output_axis).max())

    def position(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The channel and the feature that each element of the weight joins."""
        major, minor = index // self._kernel.shape[1], index % self._kernel.shape[1]
        return (minor, major) if self._output_axis else (major, minor)

    def _factors(self, index: Tensor, golden: GoldenRun, rows: Tensor) -> tuple[Tensor, Tensor]:
        channel, feature = self.position(index)
        return channel, golden.grid(self.source, self.features, 1)[rows, :, feature]

    def spread(self, channel: Channel, golden: GoldenRun, rows: Tensor) -> Tensor | None:
        if channel.count * channel.values.shape[2] != self.features:
            return None
        by_input = self._kernel.movedim(self._output_axis, 1)
        weights = _picked(by_input.unflatten(0, (channel.count, -1)), channel.index)
        change = channel.values - channel.healthy(self.source, golden, rows)
        first = self.output.layout.first(golden.read(self.output, rows))
        sums = _plus_product(first.reshape(len(rows), -1, self.channels), change, weights, axes=(2,))
        return None if sums is None else self.output.layout.back(sums.reshape(first.shape))


class _Convolution(Layer):
    def __init__(self, node: Node) -> None:
        source, weight, bias, *_, self._groups = node.args
        super().__init__(node, source, weight, bias, node.outputs[0].shape[0])

    @property
    def _inner(self) -> int:
        return self.output.shape[1:].numel()

    @cached_property
    def _reach(self) -> Tensor:
        """The place in the input for each tap and each place in the output. Padding is one past the end."""
        sizes, kernel = self.source.shape[1:], self._kernel.shape[2:]
        stride, padding, dilation = self.node.args[3:6]
        stride, dilation = (np.resize(setting, len(sizes)) for setting in (stride, dilation))
        if isinstance(padding, str):
            padding = dilation * (np.array(kernel) - 1) // 2 * (padding == "same")
        taps = np.array(list(np.ndindex(*kernel)))
        places = np.indices(self.output.shape[1:]).reshape(len(sizes), -1).T
        read = taps[:, None] * dilation + places * stride - np.resize(padding, len(sizes))
        flat = np.ravel_multi_index(tuple(np.moveaxis(read, -1, 0)), sizes, mode="clip")
        inside = ((read >= 0) & (read < sizes)).all(-1)
        return torch.from_numpy(np.where(inside, flat, sizes.numel())).to(self._kernel.device)

    def _factors(self, index: Tensor, golden: GoldenRun, rows: Tensor) -> tuple[Tensor, Tensor]:
        taps, per_group = len(self._reach), self._kernel.shape[1]
        channel = index // (taps * per_group)
        feature = channel // (self.channels // self._groups) * per_group + index // taps % per_group
        sources = golden.grid(self.source, self.source.shape[0], self.source.shape[1:].numel())
        planes = Channel.of(sources, rows, feature).values[:, 0]
        return channel, F.pad(planes, (0, 1)).gather(1, self._reach[index % taps])[:, None]

    def spread(self, channel: Channel, golden: GoldenRun, rows: Tensor) -> Tensor | None:
        if self._groups > 1 or (channel.count, channel.values.shape[1]) != (self.source.shape[0], 1):
            return None
        change = (channel.values - channel.healthy(self.source, golden, rows))[:, 0]
        patches = F.pad(change, (0, 1)).index_select(1, self._reach.flatten()).unflatten(1, self._reach.shape)
        weights = _picked(self._kernel.flatten(2).permute(1, 2, 0), channel.index)
        last = golden.read(self.output, rows).movedim(1, -1)
        sums = _plus_product(last.reshape(len(rows), -1, self.channels), patches.mT, weights, axes=(1, 2))
        return None if sums is None else sums.reshape(last.shape).movedim(-1, 1)


def rounding_allowance(weight: Tensor, channels: int) -> float:
    """The share of Σ|term| by which one channel's sums may move and still count as rounded the same.

    Rounding moves a sum of n terms by up to n·u·Σ|term|, where u is the unit roundoff. Only √n/2 of that n
    is allowed, and less in a layer with few channels, where it would stand out from the others' errors.
    """
    return math.sqrt(min(weight.numel() // channels, channels)) * torch.finfo(weight.dtype).eps / 4


def _picked(weights: Tensor, index: Tensor) -> Tensor:
    """`weights[index]`. They are strided, so each is gathered only once."""
    distinct, places = _distinct(index)
    return weights[distinct].contiguous().index_select(0, places)


def _distinct(index: Tensor) -> tuple[Tensor, Tensor]:
    """As `unique(return_inverse=True)`, which sorts and is ten times as slow."""
    present = index.bincount() > 0
    return present.nonzero()[:, 0], (present.cumsum(0) - 1).index_select(0, index)


def _plus_product(sums: Tensor, left: Tensor, right: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    """`sums += left @ right`, or None if that cancels so much that their rounding errors would show."""
    before = torch.linalg.vector_norm(sums, dim=axes)
    sums = sums.addcmul_(left, right) if left.shape[2] == 1 else sums.baddbmm_(left, right)
    return None if (torch.linalg.vector_norm(sums, dim=axes) < before / 64).any() else sums


def layer_of(node: Node) -> Layer | None:
    """The node as a Layer, if it is one.

    Half-precision ones are not: adding to their rounded outputs would round twice, and so hide small faults.
    """
    if node.op in _CONVOLUTIONS:
        source, weight, bias = node.args[:3]
        if _suits(node, source, weight, bias) and source.rows == LEADING:
            return _Convolution(node) if len(source.shape) == weight.tensor.ndim - 1 else None
    elif node.op in _DENSE and not node.kwargs:
        *places, by_output = _DENSE[node.op]
        args: list[Any] = [*node.args, None]
        source, weight, bias = (args[place] for place in places)
        if _suits(node, source, weight, bias) and weight.tensor.ndim == 2:
            return Dense(node, source, weight, bias, by_output)
    return None


def _suits(node: Node, source: Value, weight: Value, bias: Value | None) -> bool:
    output = node.outputs[0]
    return (
        output.dtype in (torch.float32, torch.float64)
        and source.rows == output.rows
        and source.dtype == output.dtype
        and weight.is_plain
        and (bias is None or bias.is_plain)
    )
