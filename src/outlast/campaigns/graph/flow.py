"""Carrying faulty rows down a tape, in batches that suit each layer whatever fault each row carries."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from outlast.campaigns.graph.channels import Channel, carry
from outlast.campaigns.graph.clean import Clean
from outlast.campaigns.graph.layers import layer_of
from outlast.campaigns.graph.margins import Margins, head_of
from outlast.campaigns.graph.tape import Step, Tape, Value
from outlast.campaigns.pairs import slices

# Batches of about this size stay in the processor's cache. An accelerator wants all that it can hold.
_BATCH_BYTES = 2**21
# Past this size a sum may overflow, and how it does depends on the order of its terms.
HUGE = 1e18


@dataclass
class Front:
    """(Fault, row) `pairs` that have come as far as step `place`, with the values that their faults changed.

    `literal` pairs hold huge numbers, and take no short cut that adds in another order than the model does.
    """

    pairs: Tensor
    rows: Tensor
    place: int
    faulty: dict[Value, Tensor | Channel] = field(default_factory=dict)
    literal: bool = False

    def __len__(self) -> int:
        return self.pairs.shape[0]

    def take(self, chosen: Tensor | slice) -> "Front":
        """Some of its pairs."""
        faulty = {
            value: held.take(chosen) if isinstance(held, Channel) else value.layout.take(held, chosen)
            for value, held in self.faulty.items()
        }
        return replace(self, pairs=self.pairs[chosen], rows=self.rows[chosen], faulty=faulty)


class Course:
    """What a flow needs to know about a tape: its layers, and the batch size that suits each step.

    A tape `is_literal` if its operators are the very ones that the model runs when nobody watches.
    """

    def __init__(self, tape: Tape, memory: int, *, on_cpu: bool, is_literal: bool, classifies: bool) -> None:
        self.tape, self.memory, self.is_literal = tape, memory, is_literal
        self.layers = {step: layer for step in tape.steps if (layer := layer_of(step))}
        self.head = head_of(tape, self.layers) if classifies else None
        weights = [max(map(_weight_bytes, step.inputs), default=0) for step in tape.steps]
        self.halts = {place for place, size in enumerate(weights) if size}
        widths = [max(value.row_bytes for value in step.inputs + step.outputs) for step in tape.steps]
        self.sizes: list[int] = []
        for start, stop in pairwise(sorted({0, *self.halts, len(widths)})):
            # Reading a large weight pays only if many rows use it.
            wanted = max(_BATCH_BYTES, weights[start]) if on_cpu else memory
            self.sizes += [max(1, min(wanted, memory // 16) // max(*widths[start:stop], 1))] * (stop - start)
        self.sizes.append(self.sizes[-1])


def _weight_bytes(value: Value) -> int:
    weight = value.constant
    return weight.nbytes if weight is not None and value.from_weights and weight.squeeze().ndim > 1 else 0


class Flow:
    """Takes fronts to the end of the tape, and hands their outputs to `finish`. Pairs that heal drop out."""

    def __init__(
        self, course: Course, clean: Clean, finish: Callable[[Tensor, Tensor, Tensor], None]
    ) -> None:
        self.course, self.clean, self._finish = course, clean, finish
        self._tape = course.tape
        self.declined: list[Tensor] = []  # Literal pairs, if the tape is not.
        # Fronts too small to be worth running wait at a layer for others that changed the same values.
        self._waiting: dict[tuple[int, bool, frozenset[Value]], list[Front]] = defaultdict(list)
        self._waiting_bytes = 0

    def add_channels(self, front: Front) -> None:
        """Start a front that holds only channels. It may be far larger than a batch."""
        steps = self._tape.steps
        if not len(front := self._screened(front)):
            return
        while front.place < len(steps) and self._carry(steps[front.place], front):
            self._forget(front)
        changed, huge = (torch.zeros_like(front.pairs, dtype=torch.bool) for _ in range(2))
        for value, held in front.faulty.items():
            assert isinstance(held, Channel)
            change = (held.values.double() if not held.values.is_floating_point() else held.values).sub(
                held.healthy(value, self.clean, front.rows)
            )
            largest = change.abs_().amax((1, 2))
            changed |= largest != 0
            huge |= ~(largest.float() < HUGE)
        for literal, chosen in ((False, changed & ~huge), (True, huge)):
            self._run(self._batches(replace(front, literal=literal).take(chosen.nonzero()[:, 0])))

    def add(self, front: Front) -> None:
        """Start a front that holds whole values."""
        # Short numbers often round back to their healthy values. In longer ones it is too rare to look for.
        if all(value.dtype.itemsize < 4 for value in front.faulty):
            changed = torch.zeros_like(front.pairs, dtype=torch.bool)
            for value in front.faulty:
                differs = value.layout.first(self._whole(value, front) != self.clean.read(value, front.rows))
                changed |= differs.reshape(len(front), -1).any(1)
            front = front.take(changed.nonzero()[:, 0])
        at_layer = front.place in self.course.halts
        self._run(self._wait(front) if at_layer else self._batches(self._screened(front)))

    def flush(self) -> None:
        """Run the waiting fronts, earliest first so that they gather the later ones."""
        while self._waiting:
            self._run(self._release(min(self._waiting, key=lambda key: key[0])))

    def advance(self, front: Front, stop: int) -> None:
        """Run a front up to step `stop`."""
        while front.place < stop:
            self._step(self._tape.steps[front.place], front)

    def _run(self, fronts: list[Front]) -> None:
        steps, pending = self._tape.steps, fronts[::-1]
        while pending:
            front = pending.pop()
            if front.literal and not self.course.is_literal:
                self.declined.append(front.pairs)
                continue
            start = front.place
            while front.place < len(steps) and not (front.place > start and self._halts(front)):
                self._step(steps[front.place], front)
            if front.place < len(steps):
                pending += self._wait(front)[::-1]
            elif self._tape.output in front.faulty:
                self._finish(front.pairs, front.rows, self._whole(self._tape.output, front))
            if self._waiting_bytes > self.course.memory // 4:
                pending += self._release(min(self._waiting, key=lambda key: key[0]))

    def _halts(self, front: Front) -> bool:
        inputs = self._tape.steps[front.place].inputs
        return front.place in self.course.halts and any(
            isinstance(front.faulty.get(v), Tensor) for v in inputs
        )

    def _screened(self, front: Front) -> Front:
        """The front, less the pairs whose changes are next to the head and too small to matter."""
        head = self.course.head
        if head is None or len(front.faulty) != 1 or not len(front):
            return front
        ((value, held),) = front.faulty.items()
        if (value, front.place - head.step.place) not in ((head.source, 0), (head.output, 1)):
            return front
        return front.take(self._margins.may_change(value, held, front.rows).nonzero()[:, 0])

    @cached_property
    def _margins(self) -> Margins:
        assert self.course.head is not None
        return Margins(self.course.head, self.clean)

    def _wait(self, front: Front) -> list[Front]:
        if not len(front := self._screened(front)):
            return []
        front.faulty = {value: self._whole(value, front) for value in front.faulty}
        key = (front.place, front.literal, frozenset(front.faulty))
        self._waiting[key].append(front)
        self._waiting_bytes += len(front) * sum(value.row_bytes for value in front.faulty)
        is_enough = 2 * sum(map(len, self._waiting[key])) >= self.course.sizes[front.place]
        return self._release(key) if is_enough else []

    def _release(self, key: tuple[int, bool, frozenset[Value]]) -> list[Front]:
        front, *others = fronts = self._waiting.pop(key)
        if others:
            faulty = {v: v.layout.join([self._whole(v, part) for part in fronts]) for v in front.faulty}
            pairs, rows = (
                torch.cat([part.pairs for part in fronts]),
                torch.cat([part.rows for part in fronts]),
            )
            front = replace(front, pairs=pairs, rows=rows, faulty=dict(faulty))
        self._waiting_bytes -= len(front) * sum(value.row_bytes for value in front.faulty)
        return self._batches(front)

    def _batches(self, front: Front) -> list[Front]:
        size = self.course.sizes[front.place]
        if len(front) <= size:
            return [front] * bool(len(front))
        return [front.take(part) for part in slices(len(front), size)]

    def _step(self, step: Step, front: Front) -> None:
        if not self._carry(step, front):
            held, layer = front.faulty.get, self.course.layers.get(step)
            output = None
            if layer and not front.literal and isinstance(channel := held(layer.source), Channel):
                output = layer.spread(channel, self.clean, front.rows)
            if output is None:
                outputs = step.run(lambda value: self._whole(value, front), len(front), literal=front.literal)
            front.faulty.update(zip(step.outputs, outputs if output is None else [output], strict=True))
        self._forget(front)

    def _carry(self, step: Step, front: Front) -> bool:
        """Take a step if that needs no whole value: if the faults pass it by, or stay in their channels."""
        faulty = {value: front.faulty[value] for value in step.inputs if value in front.faulty}
        channels = {value: held for value, held in faulty.items() if isinstance(held, Channel)}
        if (
            faulty
            and len(channels) == len(faulty)
            and (output := carry(step, channels, self.clean, front.rows))
        ):
            front.faulty[step.outputs[0]] = output
            return True
        return not faulty

    def _forget(self, front: Front) -> None:
        step, last_read = self._tape.steps[front.place], self._tape.last_read
        for value in step.inputs + step.outputs:
            if last_read.get(value, -1) <= front.place:
                front.faulty.pop(value, None)
        front.place += 1

    def _whole(self, value: Value, front: Front) -> Tensor:
        held = front.faulty.get(value)
        if held is None:
            return self.clean.read(value, front.rows)
        if isinstance(held, Channel):
            held = front.faulty[value] = held.whole(value, self.clean, front.rows)
        return held
