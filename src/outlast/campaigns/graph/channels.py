"""Following a fault while it is still confined to one channel, which is a sliver of the work."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from outlast.campaigns.graph.golden_run import GoldenRun
from outlast.campaigns.graph.trace import LEADING, Node, Value, aten

RESHAPES = {
    aten.flatten.using_ints, aten.reshape.default, aten.squeeze.dim, aten.squeeze.dims, aten.unflatten.int,
    aten.unsqueeze.default,
}  # fmt: skip
_POOLS = {
    getattr(aten, f"{kind}_pool{axes}d").default: axes
    for kind in ("max", "avg", "adaptive_avg")
    for axes in (1, 2, 3)
}


@dataclass(frozen=True)
class Channel:
    """A value that is golden except in one channel of each row, which may be another channel in every row.

    A row's numbers, in order, are read as [outer, `count`, inner]. `values` is [rows, outer, inner].
    """

    values: Tensor
    index: Tensor
    count: int

    @classmethod
    def of(cls, grid: Tensor, rows: Tensor, index: Tensor) -> Channel:
        """Channel `index[k]` of row `rows[k]` of a grid from `GoldenRun.grid`."""
        return cls(grid[rows, :, index], index, grid.shape[2])

    def take(self, rows: Tensor | slice) -> Channel:
        """Some of its rows."""
        return Channel(self.values[rows], self.index[rows], self.count)

    def healthy(self, value: Value, golden: GoldenRun, rows: Tensor, like: Value | None = None) -> Tensor:
        """The same channels of a golden value."""
        return golden.grid(value, self.count, self.values.shape[2], like)[rows, :, self.index]

    def whole(self, value: Value, golden: GoldenRun, rows: Tensor) -> Tensor:
        """The value as an ordinary tensor."""
        first = value.layout.first(golden.read(value, rows))
        grid = first.reshape(len(rows), -1, self.count, self.values.shape[2])
        grid[torch.arange(len(rows), device=rows.device), :, self.index] = self.values
        return value.layout.back(grid.reshape(first.shape))


def carry(node: Node, channels: Mapping[Value, Channel], golden: GoldenRun, rows: Tensor) -> Channel | None:
    """The output of a node whose faulty inputs are these channels, if it keeps its channels apart."""
    output = node.outputs[0]
    source, channel = next(iter(channels.items()))
    if node.is_elementwise:
        if any((value.rows, value.shape) != (output.rows, output.shape) for value in channels):
            return None

        def operand(value: Value) -> Tensor:
            if value in channels:
                return channels[value].values
            tensor = golden.whole(value)
            return channel.healthy(value, golden, rows, like=output) if tensor.ndim else tensor

        return None if "memory_format" in node.kwargs else _with(channel, node.run(operand, len(rows))[0])
    if node.op in RESHAPES:
        return channel
    is_axis_one = source.rows == LEADING and source.shape[:1] == (channel.count,) == output.shape[:1]
    if not (is_axis_one and channel.values.shape[1] == 1 and len(channels) == 1 and node.args[0] is source):
        return None
    # The model's own operator runs on one "image", whose channels are those of all the rows.
    image = channel.values.reshape(1, len(rows), *source.shape[1:])
    if _POOLS.get(node.op) == len(source.shape) - 1:
        return _with(channel, node.run(lambda _: image, 1)[0])
    if node.op is aten.batch_norm.default and all(v.constant is not None for v in node.inputs[1:]):
        return _with(
            channel, node.run(lambda v: image if v is source else golden.whole(v)[channel.index], 1)[0]
        )
    return None


def _with(channel: Channel, values: Tensor) -> Channel:
    return replace(channel, values=values.reshape(*channel.values.shape[:2], -1))
