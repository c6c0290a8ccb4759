"""What a propagator needs to know about a trace: its layers, and the batch size that suits each node."""

import math
from functools import cached_property
from itertools import pairwise

from torch import nn

from outlast import batches
from outlast.campaigns.graph.layers import layer_of
from outlast.campaigns.graph.lipschitz import gains_of
from outlast.campaigns.graph.margins import head_of
from outlast.campaigns.graph.trace import BATCH_BYTES, Trace, Value
from outlast.campaigns.workload import Workload


class ExecutionPlan:
    """Batches gather at the `halts`, the nodes that read a matrix, and hold `sizes[node]` rows from there."""

    def __init__(self, trace: Trace, workload: Workload, memory: int) -> None:
        self.trace, self.memory = trace, memory
        # PyTorch fuses its attention layers unless they are watched, and the fused ones overflow differently.
        self.is_literal = not any(
            isinstance(part, nn.MultiheadAttention) for part in workload.model.modules()
        )
        self.layers = {node: layer for node in trace.nodes if (layer := layer_of(node))}
        self._ranks_last_axis = workload.task.ranks_last_axis and trace.output.shape[-1:] > (1,)
        self.head = head_of(trace, self.layers) if self._ranks_last_axis else None
        self.halts = {node.place for node in trace.nodes if node.weight_bytes}
        self.sizes: list[int] = []
        on_cpu = batches.tensors(workload.inputs)[0].is_cpu
        for start, stop in pairwise(sorted({0, *self.halts, len(trace.nodes)})):
            stretch = trace.nodes[start:stop]
            # Reading a large weight pays only if many rows use it. An accelerator wants all that it can hold.
            wanted = max(BATCH_BYTES, stretch[0].weight_bytes) if on_cpu else memory
            size = min(wanted, memory // 16) // max(node.row_bytes for node in stretch)
            self.sizes += [max(1, size)] * len(stretch)
        self.sizes.append(self.sizes[-1])

    def gain(self, value: Value) -> float:
        """How much the gaps between scores may move for each unit of Σ|change| in a value."""
        return self._gains[value] if self._ranks_last_axis else math.inf

    @cached_property
    def _gains(self) -> dict[Value, float]:
        return gains_of(self.trace, self.layers)
