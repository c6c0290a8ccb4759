"""Recurrent networks, which reach the recorder as one operator however many layers they have."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outlast.campaigns.graph.clean import Clean
from outlast.campaigns.graph.edits import Edits
from outlast.campaigns.graph.layers import rounding_allowance
from outlast.campaigns.graph.tape import Step, Value, aten, leaves

# Each takes input, state, weights, has_biases, layers, dropout, train, bidirectional and batch_first.
_RECURRENT = {aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input}


def is_stacked(op: Any, args: Sequence[Any]) -> bool:
    """Whether a call runs several recurrent layers that can be run apart. cuDNN wants them together."""
    return op in _RECURRENT and args[4] > 1 and not args[6] and args[0].is_cpu


def layer_by_layer(op: Any, args: Sequence[Any]) -> tuple[Tensor, ...]:
    """The result of a stacked call, from one call for each layer, so that a fault reruns only its own."""
    x, state, weights, has_biases, layers, *rest = args
    each, ends = len(weights) // layers, []
    for layer in range(layers):
        parts = [part.chunk(layers)[layer] for part in leaves(state)]
        own = parts[0] if isinstance(state, Tensor) else parts
        x, *end = op(x, own, weights[layer * each :][:each], has_biases, 1, *rest)
        ends.append(end)
    return x, *(torch.cat(parts) for parts in zip(*ends, strict=True))


def exceeds_rounding(
    step: Step, weight: Value, edits: Edits, clean: Clean, faults: Tensor, rows: Tensor
) -> Tensor | bool:
    """Whether each fault, on its row, ever moves a recurrent layer's sums by more than rounding does."""
    if (operand := _operand(step, weight, clean)) is None or len(rows) < clean.count:
        return True
    matrix = clean.whole(weight)
    units, places = (edits.index // matrix.shape[1]).unique(return_inverse=True)
    noise = operand.abs() @ matrix[units].abs().t() * rounding_allowance(matrix, len(matrix))
    change = (edits.values - matrix.take(edits.index)).abs()
    added = change[faults, None] * operand[rows, :, edits.index[faults] % matrix.shape[1]].abs()
    return ~(added <= noise[rows, :, places[faults]]).all(1)


def _operand(step: Step, weight: Value, clean: Clean) -> Tensor | None:
    """The vectors [rows, times, features] that a matrix of one recurrent layer multiplies, if known."""
    if step.op not in _RECURRENT or step.args[4] != 1 or step.args[2].count(weight) != 1:
        return None
    x, state, weights, has_biases = step.args[:4]
    each, matrix = 2 + 2 * has_biases, clean.whole(weight)
    direction, kind = divmod(weights.index(weight), each)
    is_usual = len(weights) == each * (1 + step.args[7]) and x.rows and matrix.element_size() >= 4
    if not is_usual or kind > 1 or (kind and clean.whole(next(leaves(state))).any()):
        return None
    # From a state of zeros, the vectors that are fed back are the layer's own outputs.
    source, features = step.outputs[0] if kind else x, matrix.shape[1]
    vectors = clean.grid(source, source.shape[-1], 1)[..., 0]
    return vectors[..., direction * features :][..., :features] if kind else vectors
