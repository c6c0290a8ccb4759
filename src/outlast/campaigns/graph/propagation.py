"""Carrying faulty rows down a trace, in batches that suit each layer whatever fault each row carries."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from outlast.batches import slices
from outlast.campaigns.graph.channels import Channel, carry
from outlast.campaigns.graph.golden_run import GoldenRun
from outlast.campaigns.graph.margins import Margins, leads
from outlast.campaigns.graph.plan import ExecutionPlan
from outlast.campaigns.graph.trace import Node, Value
from outlast.faults.words import computable

# Past this size a sum may overflow, and how it does depends on the order of its terms.
HUGE = 1e18


@dataclass
class Frontier:
    """Pairs that have come as far as node `place`, with the values that their faults changed.

    `literal` pairs hold huge numbers, and take no short cut that adds in another order than the model does.
    """

    ids: Tensor
    rows: Tensor
    place: int
    faulty: dict[Value, Tensor | Channel] = field(default_factory=dict)
    literal: bool = False

    def __len__(self) -> int:
        return self.ids.shape[0]

    def take(self, chosen: Tensor | slice) -> Frontier:
        """Some of its pairs."""
        faulty = {
            value: held.take(chosen) if isinstance(held, Channel) else value.layout.take(held, chosen)
            for value, held in self.faulty.items()
        }
        return replace(self, ids=self.ids[chosen], rows=self.rows[chosen], faulty=faulty)

    def where(self, chosen: Tensor) -> Frontier:
        """The pairs for which `chosen` is true."""
        return self.take(chosen.nonzero()[:, 0])


class _QueueKey(NamedTuple):
    """What frontiers must have in common to be joined."""

    place: int
    literal: bool
    faulty: frozenset[Value]


class Propagator:
    """Takes frontiers to the trace's end, and hands their outputs to `finish`. Masked pairs drop out."""

    def __init__(
        self, plan: ExecutionPlan, golden: GoldenRun, finish: Callable[[Tensor, Tensor, Tensor], None]
    ) -> None:
        self.plan, self.golden, self._finish = plan, golden, finish
        self._trace = plan.trace
        self.declined: list[Tensor] = []  # Pairs that are left to the plain route.
        # Frontiers too small to be worth running wait at a layer for others that changed the same values.
        self._waiting: dict[_QueueKey, list[Frontier]] = defaultdict(list)
        self._waiting_bytes = 0

    @cached_property
    def leads(self) -> Tensor:
        """For each row, the least lead of a highest score in the healthy output."""
        return leads(self.golden.whole(self._trace.output)).reshape(self.golden.count, -1).amin(1)

    def add_channels(self, frontier: Frontier) -> None:
        """Start a frontier that holds only channels. It may be far larger than a batch."""
        nodes = self._trace.nodes
        if not len(frontier := self._screened(frontier)):
            return
        while frontier.place < len(nodes) and self._carry(nodes[frontier.place], frontier):
            self._forget(frontier)
        change = torch.stack([self._largest_change(value, frontier) for value in frontier.faulty]).amax(0)
        is_moderate = change < HUGE  # Which a NaN is not.
        self._run(self._batches(frontier.where(is_moderate & (change != 0))))
        if not is_moderate.all():
            self._run(self._batches(replace(frontier.where(~is_moderate), literal=True)))

    def add(self, frontier: Frontier) -> None:
        """Start a frontier that holds whole values."""
        # Short numbers often round back to their healthy values. In longer ones it is too rare to look for.
        if all(value.dtype.itemsize < 4 for value in frontier.faulty):
            changed = torch.zeros_like(frontier.ids, dtype=torch.bool)
            for value in frontier.faulty:
                differs = value.layout.first(
                    self._whole(value, frontier) != self.golden.read(value, frontier.rows)
                )
                changed |= differs.reshape(len(frontier), -1).any(1)
            frontier = frontier.where(changed)
        at_layer = frontier.place in self.plan.halts
        self._run(self._wait(frontier) if at_layer else self._batches(self._screened(frontier)))

    def flush(self) -> None:
        """Run the waiting frontiers, earliest first so that they gather the later ones."""
        while self._waiting:
            self._run(self._release(self._earliest()))

    def advance(self, frontier: Frontier, stop: int) -> None:
        """Run a frontier up to node `stop`."""
        while frontier.place < stop:
            self._run_node(self._trace.nodes[frontier.place], frontier)

    def _largest_change(self, value: Value, frontier: Frontier) -> Tensor:
        channel = frontier.faulty[value]
        assert isinstance(channel, Channel)
        faulty, healthy = channel.values, channel.healthy(value, self.golden, frontier.rows)
        change = (faulty - healthy).abs_() if faulty.is_floating_point() else faulty != healthy
        return computable(change).amax((1, 2))

    def _run(self, frontiers: list[Frontier]) -> None:
        nodes, pending = self._trace.nodes, frontiers[::-1]
        while pending:
            frontier = pending.pop()
            if frontier.literal and not self.plan.is_literal:
                self.declined.append(frontier.ids)
                continue
            start = frontier.place
            while frontier.place < len(nodes) and not (frontier.place > start and self._halts(frontier)):
                self._run_node(nodes[frontier.place], frontier)
            if frontier.place < len(nodes):
                pending += self._wait(frontier)[::-1]
            elif self._trace.output in frontier.faulty:
                self._finish(frontier.ids, frontier.rows, self._whole(self._trace.output, frontier))
            if self._waiting_bytes > self.plan.memory // 4:
                pending += self._release(self._earliest())

    def _halts(self, frontier: Frontier) -> bool:
        inputs = self._trace.nodes[frontier.place].inputs
        return frontier.place in self.plan.halts and any(
            isinstance(frontier.faulty.get(v), Tensor) for v in inputs
        )

    def _screened(self, frontier: Frontier) -> Frontier:
        """The frontier, less the pairs whose changes are next to the head and too small to matter."""
        head = self.plan.head
        if head is None or len(frontier.faulty) != 1 or not len(frontier):
            return frontier
        ((value, held),) = frontier.faulty.items()
        if (value, frontier.place - head.node.place) not in ((head.source, 0), (head.output, 1)):
            return frontier
        return frontier.where(self._margins.may_change(value, held, frontier.rows))

    @cached_property
    def _margins(self) -> Margins:
        assert self.plan.head is not None
        return Margins(self.plan.head, self.golden)

    def _wait(self, frontier: Frontier) -> list[Frontier]:
        if not len(frontier := self._screened(frontier)):
            return []
        frontier.faulty = {value: self._whole(value, frontier) for value in frontier.faulty}
        key = _QueueKey(frontier.place, frontier.literal, frozenset(frontier.faulty))
        self._waiting[key].append(frontier)
        self._waiting_bytes += len(frontier) * sum(value.row_bytes for value in frontier.faulty)
        is_enough = 2 * sum(map(len, self._waiting[key])) >= self.plan.sizes[frontier.place]
        return self._release(key) if is_enough else []

    def _earliest(self) -> _QueueKey:
        return min(self._waiting, key=lambda queue: queue.place)

    def _release(self, key: _QueueKey) -> list[Frontier]:
        frontier, *others = frontiers = self._waiting.pop(key)
        if others:
            faulty = {v: v.layout.join([self._whole(v, part) for part in frontiers]) for v in frontier.faulty}
            ids = torch.cat([part.ids for part in frontiers])
            rows = torch.cat([part.rows for part in frontiers])
            frontier = replace(frontier, ids=ids, rows=rows, faulty=dict(faulty))
        self._waiting_bytes -= len(frontier) * sum(value.row_bytes for value in frontier.faulty)
        return self._batches(frontier)

    def _batches(self, frontier: Frontier) -> list[Frontier]:
        size = self.plan.sizes[frontier.place]
        if len(frontier) <= size:
            return [frontier] * bool(len(frontier))
        return [frontier.take(part) for part in slices(len(frontier), size)]

    def _run_node(self, node: Node, frontier: Frontier) -> None:
        if not (self._carry(node, frontier) or self._spread(node, frontier)):
            outputs = node.run(
                lambda value: self._whole(value, frontier), len(frontier), literal=frontier.literal
            )
            frontier.faulty.update(zip(node.outputs, outputs, strict=True))
        self._forget(frontier)

    def _carry(self, node: Node, frontier: Frontier) -> bool:
        """Run a node if that needs no whole value: if the faults pass it by, or stay in their channels."""
        faulty = {value: frontier.faulty[value] for value in node.inputs if value in frontier.faulty}
        if not faulty:
            return True
        channels = {value: held for value, held in faulty.items() if isinstance(held, Channel)}
        if len(channels) < len(faulty) or not (output := carry(node, channels, self.golden, frontier.rows)):
            return False
        frontier.faulty[node.outputs[0]] = output
        return True

    def _spread(self, node: Node, frontier: Frontier) -> bool:
        """Run a node if it is a layer that can add one faulty channel's effect to its golden output."""
        layer = self.plan.layers.get(node)
        if (
            not layer
            or frontier.literal
            or not isinstance(channel := frontier.faulty.get(layer.source), Channel)
        ):
            return False
        is_alone = not any(value in frontier.faulty for value in node.inputs if value is not layer.source)
        if not is_alone or (output := layer.spread(channel, self.golden, frontier.rows)) is None:
            return False
        frontier.faulty[layer.output] = output
        return True

    def _forget(self, frontier: Frontier) -> None:
        for value in self._trace.spent_by(self._trace.nodes[frontier.place]):
            frontier.faulty.pop(value, None)
        frontier.place += 1

    def _whole(self, value: Value, frontier: Frontier) -> Tensor:
        held = frontier.faulty.get(value)
        if held is None:
            return self.golden.read(value, frontier.rows)
        if isinstance(held, Channel):
            held = frontier.faulty[value] = held.whole(value, self.golden, frontier.rows)
        return held
