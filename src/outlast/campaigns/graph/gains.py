"""Proving that a small fault in a dense network leaves a prediction standing, without following it."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from outlast.campaigns.graph.channels import RESHAPES
from outlast.campaigns.graph.clean import Clean
from outlast.campaigns.graph.edits import Edits
from outlast.campaigns.graph.layers import Dense, Layer
from outlast.campaigns.graph.tape import Step, Tape, Value, aten, tap

# The steepest slope of each operator.
_SLOPES = {
    **dict.fromkeys([*RESHAPES, tap, aten.relu.default, aten.tanh.default, aten.hardtanh.default], 1),
    aten.sigmoid.default: 0.25,
    aten.gelu.default: 1.13,
    aten.silu.default: 1.1,
}


def gains_of(tape: Tape, layers: dict[Step, Layer]) -> dict[Value, float]:
    """For each value, a bound on Σ|change| in the output for each unit of Σ|change| in that value."""
    gains: dict[Value, float] = defaultdict(float, {tape.output: 1})
    for step in reversed(tape.steps):
        after = sum(gains[value] for value in step.outputs)
        for value in step.inputs:
            if value.constant is None and value.from_weights:
                gains[value] += after * _gain(step, layers.get(step)) if after < math.inf else math.inf
    return gains


def _gain(step: Step, layer: Layer | None) -> float:
    return layer.fan_out if isinstance(layer, Dense) else _SLOPES.get(step.op, math.inf)


def may_matter(layer: Dense, gain: float, edits: Edits, clean: Clean, leads: Tensor, rows: Tensor) -> Tensor:
    """For `rows` [faults, each], whether a fault in the layer's weight could use up the top score's lead."""
    sources = torch.linalg.vector_norm(clean.grid(layer.source, layer.features, 1), 1, dim=(1, 3))
    _, features = layer.position(edits.index)
    change = (edits.values - layer.weight.tensor.take(edits.index)).abs() * gain
    share_of_lead = (sources / leads[:, None]).T.contiguous()[features[:, None], rows].mul_(change[:, None])
    return ~torch.lt(share_of_lead, 1)  # A NaN may matter.
