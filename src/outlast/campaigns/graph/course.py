"""What a flow needs to know about a tape: its layers, and the batch size that suits each step."""

import math
from functools import cached_property
from itertools import pairwise

from torch import nn

from outlast import batches
from outlast.campaigns.graph.gains import gains_of
from outlast.campaigns.graph.layers import layer_of
from outlast.campaigns.graph.margins import head_of
from outlast.campaigns.graph.tape import BATCH_BYTES, Tape, Value
from outlast.campaigns.subject import Subject


class Course:
    """Batches gather at the `halts`, the steps that read a matrix, and hold `sizes[step]` rows from there."""

    def __init__(self, tape: Tape, subject: Subject, memory: int) -> None:
        self.tape, self.memory = tape, memory
        # PyTorch fuses its attention layers unless they are watched, and the fused ones overflow differently.
        self.is_literal = not any(isinstance(part, nn.MultiheadAttention) for part in subject.model.modules())
        self.layers = {step: layer for step in tape.steps if (layer := layer_of(step))}
        self._ranks_last_axis = subject.task.ranks_last_axis and tape.output.shape[-1:] > (1,)
        self.head = head_of(tape, self.layers) if self._ranks_last_axis else None
        self.halts = {step.place for step in tape.steps if step.weight_bytes}
        self.sizes: list[int] = []
        on_cpu = batches.tensors(subject.inputs)[0].is_cpu
        for start, stop in pairwise(sorted({0, *self.halts, len(tape.steps)})):
            stretch = tape.steps[start:stop]
            # Reading a large weight pays only if many rows use it. An accelerator wants all that it can hold.
            wanted = max(BATCH_BYTES, stretch[0].weight_bytes) if on_cpu else memory
            size = min(wanted, memory // 16) // max(step.row_bytes for step in stretch)
            self.sizes += [max(1, size)] * len(stretch)
        self.sizes.append(self.sizes[-1])

    def gain(self, value: Value) -> float:
        """How much the gaps between scores may move for each unit of Σ|change| in a value."""
        return self._gains[value] if self._ranks_last_axis else math.inf

    @cached_property
    def _gains(self) -> dict[Value, float]:
        return gains_of(self.tape, self.layers)
