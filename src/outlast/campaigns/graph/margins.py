"""Proving that a prediction stands without running the last layer, which for a vocabulary is a large one."""

import torch
from torch import Tensor

from outlast.campaigns.graph.channels import Channel
from outlast.campaigns.graph.golden_run import GoldenRun
from outlast.campaigns.graph.layers import Dense, Layer
from outlast.campaigns.graph.trace import Node, Trace, Value, aten

# With fewer classes, running the layer is as cheap as the proof.
_MANY_CLASSES = 64


class Margins:
    """How far the `head`'s scores may move, at each position of each row, and leave the highest first."""

    def __init__(self, head: Dense, golden: GoldenRun) -> None:
        self.head, self._golden = head, golden
        self._slack = leads(golden.grid(head.output, head.channels, 1)[..., 0]) / 2

    def may_change(self, value: Value, held: Tensor | Channel, rows: Tensor) -> Tensor:
        """For each row, whether this faulty source or output of the head may change a prediction."""
        if isinstance(held, Channel):
            if held.count * held.values.shape[2] != value.shape[-1]:
                return torch.ones_like(rows, dtype=torch.bool)
            change = held.values - held.healthy(value, self._golden, rows)
        else:
            change = value.layout.first(held - self._golden.read(value, rows))
        slack = self._slack[rows]
        # By Cauchy and Schwarz, no score moves by more than the change's length times that of its weights.
        gain = self.head.fan_in if value is self.head.source else 1
        moved = change.reshape(*slack.shape, -1).norm(dim=2) * gain
        return torch.lt(moved, slack).all(1).logical_not()


def head_of(trace: Trace, layers: dict[Node, Layer]) -> Dense | None:
    """The layer whose outputs are the scores along the last axis of the trace's output, if there is one."""
    value = trace.output
    while value.node is not None and value.node not in layers and _keeps_scores(value.node):
        value = value.node.args[0]
    head = layers.get(value.node) if value.node else None
    return head if isinstance(head, Dense) and head.channels >= _MANY_CLASSES else None


def _keeps_scores(node: Node) -> bool:
    """Whether a node only moves, picks or blanks whole vectors of scores."""
    if not node.args or not isinstance(source := node.args[0], Value) or source.rows is None:
        return False
    if source.shape[-1:] != node.outputs[0].shape[-1:] or any(v.from_weights for v in node.inputs[1:]):
        return False
    if node.op in (aten.select.int, aten.slice.Tensor):
        return bool(node.args[1] == 1 and len(source.shape) == 2)
    if node.op is aten.index.Tensor:
        return len(node.args[1]) == 2 == len(source.shape)
    if node.op is aten.masked_fill.Scalar:
        return bool(node.args[1].shape[-1:] == (1,))
    return node.op in (aten.alias.default, aten.reshape.default)


def leads(scores: Tensor) -> Tensor:
    """How far the highest score along the last axis is ahead of the next."""
    first, second = scores.topk(2).values.unbind(-1)
    return first - second
