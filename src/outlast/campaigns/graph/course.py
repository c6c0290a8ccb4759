"""What a flow needs to know about a tape: its layers, and the batch size that suits each step."""

from itertools import pairwise

from torch import nn

from outlast import calling
from outlast.campaigns.graph.layers import layer_of
from outlast.campaigns.graph.margins import head_of
from outlast.campaigns.graph.tape import Tape
from outlast.campaigns.subject import Subject

# Batches of about this size stay in the processor's cache. An accelerator wants all that it can hold.
_BATCH_BYTES = 2**21


class Course:
    """Batches gather at the `halts`, the steps that read a matrix, and hold `sizes[step]` rows from there."""

    def __init__(self, tape: Tape, subject: Subject, memory: int) -> None:
        self.tape, self.memory = tape, memory
        # PyTorch fuses its attention layers unless they are watched, and the fused ones overflow differently.
        self.is_literal = not any(isinstance(part, nn.MultiheadAttention) for part in subject.model.modules())
        self.layers = {step: layer for step in tape.steps if (layer := layer_of(step))}
        self.head = head_of(tape, self.layers) if subject.criterion.picks_highest else None
        self.halts = {step.place for step in tape.steps if step.weight_bytes}
        self.sizes: list[int] = []
        on_cpu = calling.tensors(subject.inputs)[0].is_cpu
        for start, stop in pairwise(sorted({0, *self.halts, len(tape.steps)})):
            stretch = tape.steps[start:stop]
            widest = max(value.row_bytes for step in stretch for value in step.inputs + step.outputs)
            # Reading a large weight pays only if many rows use it.
            wanted = max(_BATCH_BYTES, stretch[0].weight_bytes) if on_cpu else memory
            self.sizes += [max(1, min(wanted, memory // 16) // max(widest, 1))] * len(stretch)
        self.sizes.append(self.sizes[-1])
