"""Recurrent networks, which reach the recorder as one operator however many layers they have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outlast.campaigns.graph.edits import Edits
from outlast.campaigns.graph.golden_run import GoldenRun
from outlast.campaigns.graph.layers import rounding_allowance
from outlast.campaigns.graph.trace import BatchLayout, Node, Value, aten
from outlast.campaigns.pairs import Pairs
from outlast.evaluation.tensors import leaves, tensors_in

# Each operator takes input, state, weights, has_biases, layers, dropout, train, bidirectional and
# batch_first. Its cell does one time step of one layer.
_CELLS: dict[Any, Any] = {
    aten.lstm.input: aten.lstm_cell.default,
    aten.gru.input: aten.gru_cell.default,
    aten.rnn_tanh.input: aten.rnn_tanh_cell.default,
    aten.rnn_relu.input: aten.rnn_relu_cell.default,
}


def is_stacked(op: Any, args: Sequence[Any]) -> bool:
    """Whether a call runs several recurrent layers that can be run apart. cuDNN wants them together."""
    return op in _CELLS and args[4] > 1 and not args[6] and args[0].is_cpu


def layer_by_layer(op: Any, *args: Any) -> tuple[Tensor, ...]:
    """The result of a stacked call, from one call for each layer, so that a fault reruns only its own."""
    x, state, weights, has_biases, layers, *rest = args
    each, ends = len(weights) // layers, []
    for layer in range(layers):
        parts = [part.chunk(layers)[layer] for part in leaves(state)]
        own = parts[0] if isinstance(state, Tensor) else parts
        x, *end = op(x, own, weights[layer * each :][:each], has_biases, 1, *rest)
        ends.append(end)
    return x, *(torch.cat(parts) for parts in zip(*ends, strict=True))


@dataclass(frozen=True)
class RecurrentMatrix:
    """A matrix of one `direction` of a recurrent layer, for the input (`kind` 0) or for the state (1)."""

    node: Node
    weights: list[Tensor]  # All that direction's: two matrices, then their biases if any.
    direction: int
    kind: int

    @classmethod
    def of(cls, node: Node, weight: Value) -> RecurrentMatrix | None:
        """The matrix, if this node is one layer of the usual sort and uses it once."""
        if node.op not in _CELLS:
            return None
        x, _, weights, has_biases, layers, _, _, bidirectional, batch_first = node.args
        each = 4 if has_biases else 2
        direction, kind = divmod(weights.index(weight), each) if weights.count(weight) == 1 else (0, 2)
        is_usual = layers == 1 and len(weights) == each * (1 + bidirectional) and x.dtype.itemsize >= 4
        if kind > 1 or not is_usual or x.rows != BatchLayout(0 if batch_first else 1):
            return None
        if any(value.constant is None for value in weights):
            return None
        return cls(node, [value.tensor for value in weights[direction * each :][:each]], direction, kind)

    def exceeds_rounding(self, edits: Edits, golden: GoldenRun, pairs: Pairs) -> Tensor | bool:
        """Whether each pair's fault ever moves the layer's sums by more than rounding does."""
        starts_from_zero = not golden.whole(next(leaves(self.node.args[1]))).any()
        if len(pairs) < golden.count or (self.kind and not starts_from_zero):
            return True
        # From a state of zeros, the vectors that are fed back are the layer's own outputs.
        source = self.node.outputs[0] if self.kind else self.node.args[0]
        vectors = golden.grid(source, source.shape[-1], 1)[..., 0]
        vectors = (vectors[..., self._own_features] if self.kind else vectors).abs()
        matrix = self.weights[self.kind]
        units, features, changes = self._changes(edits)
        distinct, places = units.unique(return_inverse=True)
        noise = vectors @ matrix[distinct].abs().t() * rounding_allowance(matrix, len(matrix))
        added = changes.abs()[pairs.faults, None] * vectors[pairs.rows, :, features[pairs.faults]]
        return ~(added <= noise[pairs.rows, :, places[pairs.faults]]).all(1)

    def struck(self, edits: Edits, golden: GoldenRun, pairs: Pairs) -> dict[Value, Tensor]:
        """The node's outputs. Each row has a fault of its own, which acts on a cell through the bias."""
        x, start, *_, batch_first = self.node.args
        units, features, changes = (column[pairs.faults, None] for column in self._changes(edits))
        sequence, *ends = outputs = [golden.read(value, pairs.rows) for value in self.node.outputs]
        inputs, sequence = (t.transpose(0, int(batch_first)) for t in (golden.read(x, pairs.rows), sequence))
        state = [golden.read(value, pairs.rows)[self.direction] for value in leaves(start)]

        matrices, biases = self.weights[:2], self.weights[2:] or [inputs.new_zeros(len(self.weights[0]))] * 2
        healthy = biases[self.kind][units]
        biases[self.kind] = biases[self.kind].repeat(len(pairs), 1)
        for time in reversed(range(len(inputs))) if self.direction else range(len(inputs)):
            operand = state[0] if self.kind else inputs[time]
            biases[self.kind].scatter_(1, units, healthy + changes * operand.gather(1, features))
            given = state if isinstance(start, list) else state[0]
            state = tensors_in(_CELLS[self.node.op](inputs[time], given, *matrices, *biases))
            sequence[time, :, self._own_features] = state[0]
        for end, last in zip(ends, state, strict=True):
            end[self.direction] = last
        return dict(zip(self.node.outputs, outputs, strict=True))

    @property
    def _own_features(self) -> slice:
        hidden = self.weights[1].shape[1]
        return slice(self.direction * hidden, (self.direction + 1) * hidden)

    def _changes(self, edits: Edits) -> tuple[Tensor, Tensor, Tensor]:
        """For each fault, the row and column of the matrix that it strikes, and what it adds there."""
        matrix = self.weights[self.kind]
        width = matrix.shape[1]
        return edits.index // width, edits.index % width, edits.values - matrix.take(edits.index)
