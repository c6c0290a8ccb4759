"""Proving that a small fault in a dense network leaves a prediction standing, without following it."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from outlast.campaigns.graph.channels import RESHAPES
from outlast.campaigns.graph.edits import Edits
from outlast.campaigns.graph.golden_run import GoldenRun
from outlast.campaigns.graph.layers import Dense, Layer
from outlast.campaigns.graph.trace import Node, Trace, Value, aten, tap

# The steepest slope of each operator.
_SLOPES = {
    **dict.fromkeys([*RESHAPES, tap, aten.relu.default, aten.tanh.default, aten.hardtanh.default], 1),
    aten.sigmoid.default: 0.25,
    aten.gelu.default: 1.13,
    aten.silu.default: 1.1,
}


def gains_of(trace: Trace, layers: dict[Node, Layer]) -> dict[Value, float]:
    """For each value, a bound on Σ|change| in the output for each unit of Σ|change| in that value."""
    gains: dict[Value, float] = defaultdict(float, {trace.output: 1})
    for node in reversed(trace.nodes):
        after = sum(gains[value] for value in node.outputs)
        for value in node.inputs:
            if value.constant is None and value.from_weights:
                gains[value] += after * _gain(node, layers.get(node)) if after < math.inf else math.inf
    return gains


def _gain(node: Node, layer: Layer | None) -> float:
    return layer.fan_out if isinstance(layer, Dense) else _SLOPES.get(node.op, math.inf)


def may_matter(
    layer: Dense, gain: float, edits: Edits, golden: GoldenRun, leads: Tensor, rows: Tensor
) -> Tensor:
    """For `rows` [faults, each], whether a fault in the layer's weight could use up the top score's lead."""
    sources = torch.linalg.vector_norm(golden.grid(layer.source, layer.features, 1), 1, dim=(1, 3))
    _, features = layer.position(edits.index)
    change = (edits.values - layer.weight.tensor.take(edits.index)).abs() * gain
    share_of_lead = (sources / leads[:, None]).T.contiguous()[features[:, None], rows].mul_(change[:, None])
    return ~torch.lt(share_of_lead, 1)  # A NaN may matter.
