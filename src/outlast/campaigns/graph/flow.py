"""Carrying faulty rows down a tape, in batches that suit each layer whatever fault each row carries."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from outlast.batches import slices
from outlast.campaigns.graph.channels import Channel, carry
from outlast.campaigns.graph.clean import Clean
from outlast.campaigns.graph.course import Course
from outlast.campaigns.graph.margins import Margins, leads
from outlast.campaigns.graph.tape import Step, Value
from outlast.faults.words import computable

# Past this size a sum may overflow, and how it does depends on the order of its terms.
HUGE = 1e18


@dataclass
class Front:
    """Pairs that have come as far as step `place`, with the values that their faults changed.

    `literal` pairs hold huge numbers, and take no short cut that adds in another order than the model does.
    """

    ids: Tensor
    rows: Tensor
    place: int
    faulty: dict[Value, Tensor | Channel] = field(default_factory=dict)
    literal: bool = False

    def __len__(self) -> int:
        return self.ids.shape[0]

    def take(self, chosen: Tensor | slice) -> Front:
        """Some of its pairs."""
        faulty = {
            value: held.take(chosen) if isinstance(held, Channel) else value.layout.take(held, chosen)
            for value, held in self.faulty.items()
        }
        return replace(self, ids=self.ids[chosen], rows=self.rows[chosen], faulty=faulty)

    def where(self, chosen: Tensor) -> Front:
        """The pairs for which `chosen` is true."""
        return self.take(chosen.nonzero()[:, 0])


class _Queue(NamedTuple):
    """What fronts must have in common to be joined."""

    place: int
    literal: bool
    faulty: frozenset[Value]


class Flow:
    """Takes fronts to the end of the tape, and hands their outputs to `finish`. Pairs that heal drop out."""

    def __init__(
        self, course: Course, clean: Clean, finish: Callable[[Tensor, Tensor, Tensor], None]
    ) -> None:
        self.course, self.clean, self._finish = course, clean, finish
        self._tape = course.tape
        self.declined: list[Tensor] = []  # Pairs that are left to the plain route.
        # Fronts too small to be worth running wait at a layer for others that changed the same values.
        self._waiting: dict[_Queue, list[Front]] = defaultdict(list)
        self._waiting_bytes = 0

    @cached_property
    def leads(self) -> Tensor:
        """For each row, the least lead of a highest score in the healthy output."""
        return leads(self.clean.whole(self._tape.output)).reshape(self.clean.count, -1).amin(1)

    def add_channels(self, front: Front) -> None:
        """Start a front that holds only channels. It may be far larger than a batch."""
        steps = self._tape.steps
        if not len(front := self._screened(front)):
            return
        while front.place < len(steps) and self._carry(steps[front.place], front):
            self._forget(front)
        change = torch.stack([self._largest_change(value, front) for value in front.faulty]).amax(0)
        is_moderate = change < HUGE  # Which a NaN is not.
        self._run(self._batches(front.where(is_moderate & (change != 0))))
        if not is_moderate.all():
            self._run(self._batches(replace(front.where(~is_moderate), literal=True)))

    def add(self, front: Front) -> None:
        """Start a front that holds whole values."""
        # Short numbers often round back to their healthy values. In longer ones it is too rare to look for.
        if all(value.dtype.itemsize < 4 for value in front.faulty):
            changed = torch.zeros_like(front.ids, dtype=torch.bool)
            for value in front.faulty:
                differs = value.layout.first(self._whole(value, front) != self.clean.read(value, front.rows))
                changed |= differs.reshape(len(front), -1).any(1)
            front = front.where(changed)
        at_layer = front.place in self.course.halts
        self._run(self._wait(front) if at_layer else self._batches(self._screened(front)))

    def flush(self) -> None:
        """Run the waiting fronts, earliest first so that they gather the later ones."""
        while self._waiting:
            self._run(self._release(self._earliest()))

    def advance(self, front: Front, stop: int) -> None:
        """Run a front up to step `stop`."""
        while front.place < stop:
            self._step(self._tape.steps[front.place], front)

    def _largest_change(self, value: Value, front: Front) -> Tensor:
        channel = front.faulty[value]
        assert isinstance(channel, Channel)
        faulty, healthy = channel.values, channel.healthy(value, self.clean, front.rows)
        change = (faulty - healthy).abs_() if faulty.is_floating_point() else faulty != healthy
        return computable(change).amax((1, 2))

    def _run(self, fronts: list[Front]) -> None:
        steps, pending = self._tape.steps, fronts[::-1]
        while pending:
            front = pending.pop()
            if front.literal and not self.course.is_literal:
                self.declined.append(front.ids)
                continue
            start = front.place
            while front.place < len(steps) and not (front.place > start and self._halts(front)):
                self._step(steps[front.place], front)
            if front.place < len(steps):
                pending += self._wait(front)[::-1]
            elif self._tape.output in front.faulty:
                self._finish(front.ids, front.rows, self._whole(self._tape.output, front))
            if self._waiting_bytes > self.course.memory // 4:
                pending += self._release(self._earliest())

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
        return front.where(self._margins.may_change(value, held, front.rows))

    @cached_property
    def _margins(self) -> Margins:
        assert self.course.head is not None
        return Margins(self.course.head, self.clean)

    def _wait(self, front: Front) -> list[Front]:
        if not len(front := self._screened(front)):
            return []
        front.faulty = {value: self._whole(value, front) for value in front.faulty}
        key = _Queue(front.place, front.literal, frozenset(front.faulty))
        self._waiting[key].append(front)
        self._waiting_bytes += len(front) * sum(value.row_bytes for value in front.faulty)
        is_enough = 2 * sum(map(len, self._waiting[key])) >= self.course.sizes[front.place]
        return self._release(key) if is_enough else []

    def _earliest(self) -> _Queue:
        return min(self._waiting, key=lambda queue: queue.place)

    def _release(self, key: _Queue) -> list[Front]:
        front, *others = fronts = self._waiting.pop(key)
        if others:
            faulty = {v: v.layout.join([self._whole(v, part) for part in fronts]) for v in front.faulty}
            ids = torch.cat([part.ids for part in fronts])
            rows = torch.cat([part.rows for part in fronts])
            front = replace(front, ids=ids, rows=rows, faulty=dict(faulty))
        self._waiting_bytes -= len(front) * sum(value.row_bytes for value in front.faulty)
        return self._batches(front)

    def _batches(self, front: Front) -> list[Front]:
        size = self.course.sizes[front.place]
        if len(front) <= size:
            return [front] * bool(len(front))
        return [front.take(part) for part in slices(len(front), size)]

    def _step(self, step: Step, front: Front) -> None:
        if not (self._carry(step, front) or self._spread(step, front)):
            outputs = step.run(lambda value: self._whole(value, front), len(front), literal=front.literal)
            front.faulty.update(zip(step.outputs, outputs, strict=True))
        self._forget(front)

    def _carry(self, step: Step, front: Front) -> bool:
        """Take a step if that needs no whole value: if the faults pass it by, or stay in their channels."""
        faulty = {value: front.faulty[value] for value in step.inputs if value in front.faulty}
        if not faulty:
            return True
        channels = {value: held for value, held in faulty.items() if isinstance(held, Channel)}
        if len(channels) < len(faulty) or not (output := carry(step, channels, self.clean, front.rows)):
            return False
        front.faulty[step.outputs[0]] = output
        return True

    def _spread(self, step: Step, front: Front) -> bool:
        """Take a step if it is a layer that can add one faulty channel's effect to its clean output."""
        layer = self.course.layers.get(step)
        if not layer or front.literal or not isinstance(channel := front.faulty.get(layer.source), Channel):
            return False
        is_alone = not any(value in front.faulty for value in step.inputs if value is not layer.source)
        if not is_alone or (output := layer.spread(channel, self.clean, front.rows)) is None:
            return False
        front.faulty[layer.output] = output
        return True

    def _forget(self, front: Front) -> None:
        for value in self._tape.spent_by(self._tape.steps[front.place]):
            front.faulty.pop(value, None)
        front.place += 1

    def _whole(self, value: Value, front: Front) -> Tensor:
        held = front.faulty.get(value)
        if held is None:
            return self.clean.read(value, front.rows)
        if isinstance(held, Channel):
            held = front.faulty[value] = held.whole(value, self.clean, front.rows)
        return held
