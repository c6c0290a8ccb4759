"""Where a fault enters a trace: the first values that it changes."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor, nn

from outlast.batches import slices
from outlast.campaigns.graph.channels import Channel
from outlast.campaigns.graph.edits import Edits, follow
from outlast.campaigns.graph.layers import Dense, Layer
from outlast.campaigns.graph.lipschitz import may_matter
from outlast.campaigns.graph.propagation import HUGE, Frontier, Propagator
from outlast.campaigns.graph.recurrent import RecurrentMatrix
from outlast.campaigns.graph.trace import LEADING, Node, Trace, Value, aten
from outlast.campaigns.pairs import FaultBatch, Pairs
from outlast.campaigns.strikes import OutputStrikes, WeightPatches
from outlast.evaluation.tensors import is_same, memory_of, moved_to
from outlast.faults.components import nodes_of
from outlast.faults.records import Target
from outlast.faults.targets import require_inside, require_values, require_width
from outlast.faults.words import corrupt, within

# With this many rows for each fault, PyTorch's fused recurrent layers beat a batch of faults cell by cell.
_FUSED_ROWS = 6
_MANY_PAIRS = 256  # Fewer do not repay the pass over the weights that finds a gain.
_USELESS_GAIN = 1e6  # With more, a bound rules out no fault that rounding does not hide.

type Injector = WeightInjector | OutputInjector | MixedInjector


class WeightInjector:
    """Faults in stored weights. They reach the rows through each one's `views`, at node `start` or later."""

    def __init__(self, trace: Trace, views: Sequence[list[Value]]) -> None:
        self._views = views
        reached = dict.fromkeys(view for own in views for view in own)
        self._refolded = []
        for node in trace.folded:
            if any(value in reached for value in node.inputs):
                self._refolded.append(node)
                reached.update(dict.fromkeys(node.outputs))
        uses = [(node, value) for value in reached for node in trace.readers.get(value, [])]
        self._uses = sorted(uses, key=lambda use: use[0].place)
        self.start = self._uses[0][0].place if uses else len(trace.nodes)

    def inject(self, propagator: Propagator, fault_batch: FaultBatch) -> None:
        """Start each pair at the first use that its fault reaches, by the cheapest way that is right."""
        weights = [each for each in fault_batch.strikes if isinstance(each, WeightPatches)]
        if len(weights) > 1 or not (patches := weights[0]).narrow:  # Short cuts follow one element only.
            self._rerun(propagator, weights, fault_batch.pairs, self.start)
            return
        found = follow(patches.stored, Edits(patches.index, patches.values), self._views[0], self._refolded)
        if len(self._uses) == 1:
            node, value = self._uses[0]
            fault_batch = _screened(node, value, found[value], propagator, fault_batch)
        if not (pairs := fault_batch.pairs):
            return
        reaches = [_reaches(node, value, found[value], propagator, pairs) for node, value in self._uses]
        waiting = torch.ones_like(reaches[0])
        for place, (node, value) in enumerate(self._uses):
            if not (starting := waiting & reaches[place]).any():
                continue
            waiting &= ~starting
            if edits := found[value]:  # A short cut follows a fault through one use only.
                is_only_use = reduce(Tensor.__and__, (~later for later in reaches[place + 1 :]), starting)
                starting = starting & ~_short_cut(node, value, edits, propagator, pairs, is_only_use)
            if starting.any():
                self._rerun(propagator, weights, pairs.where(starting), node.place)

    def _rerun(self, propagator: Propagator, weights: list[WeightPatches], pairs: Pairs, start: int) -> None:
        """Run the model's own nodes on the faulty weights, from `start` until they are used no more."""
        stop = self._uses[-1][0].place + 1
        size = min(propagator.plan.sizes[start:stop])
        are_huge = [each.any_of(~(each.values.double().abs() < HUGE)) for each in weights]
        literal = torch.stack(are_huge).any(0).tolist()
        for fault, own in pairs.by_fault():
            for part in slices(len(own), size):
                # Other frontiers may run as soon as this one is added, so by then the weight must be healthy.
                with ExitStack() as patched:
                    for each in weights:
                        patched.enter_context(each.in_force(fault))
                    stored = [each.stored for each in weights]
                    constants = self._constants(stored, start)
                    frontier = Frontier(own.ids[part], own.rows[part], start, dict(constants), literal[fault])
                    propagator.advance(frontier, stop if constants else start)
                    frontier.faulty = {value: _apart(held, stored) for value, held in frontier.faulty.items()}
                propagator.add(frontier)

    def _constants(self, stored: list[Tensor], start: int) -> dict[Value, Tensor]:
        """The constants that nodes from `start` on read, where the patched weights have changed them."""
        shown = {view: weight for weight, views in zip(stored, self._views, strict=True) for view in views}
        # Views that were taken while a weight was borrowed still show the original.
        stale = (view for view, weight in shown.items() if memory_of(view.tensor) != memory_of(weight))
        remade = {view: moved_to(shown[view].untyped_storage(), view.tensor) for view in stale}
        for node in self._refolded:
            node.run_on(remade, 0)
        read_later = {value: value.read_from(remade) for node, value in self._uses if node.place >= start}
        return {v: now for v, now in read_later.items() if v in shown or not is_same(now, v.tensor)}


def _apart(held: Tensor | Channel, stored: list[Tensor]) -> Tensor:
    """A value that stays as it is when a weight is restored, which an expanded view of that would not."""
    assert isinstance(held, Tensor)
    return held.clone() if memory_of(held) in map(memory_of, stored) else held


def _screened(
    node: Node, value: Value, edits: Edits | None, propagator: Propagator, fault_batch: FaultBatch
) -> FaultBatch:
    """The batch, less the pairs whose fault in a dense layer is provably too small to matter."""
    layer = propagator.plan.layers.get(node)
    is_worthwhile = fault_batch.rows.numel() >= max(_MANY_PAIRS, propagator.golden.count)
    if not (is_worthwhile and edits and isinstance(layer, Dense) and value is layer.weight):
        return fault_batch
    if not (gain := propagator.plan.gain(layer.output)) < _USELESS_GAIN:
        return fault_batch
    return fault_batch.narrowed(
        may_matter(layer, gain, edits, propagator.golden, propagator.leads, fault_batch.rows)
    )


def _reaches(node: Node, value: Value, edits: Edits | None, propagator: Propagator, pairs: Pairs) -> Tensor:
    """Whether each pair's fault may change a node's output through this constant."""
    if edits is None:
        return torch.ones_like(pairs.ids, dtype=torch.bool)
    is_changed = (edits.index >= 0) & (edits.values != value.tensor.take(edits.index))
    reached = is_changed.index_select(0, pairs.faults)
    if matrix := RecurrentMatrix.of(node, value):
        return reached & matrix.exceeds_rounding(edits, propagator.golden, pairs)
    if node.op is aten.embedding.default and (tokens := node.args[1]).rows and not tokens.from_weights:
        entries, used = edits.index // value.tensor.shape[1], propagator.golden.grid(tokens, 1, 1).flatten(1)
        parts = pairs.parts(used.shape[1])
        return reached & torch.cat([(used[part.rows] == entries[part.faults, None]).any(1) for part in parts])
    return reached


def _short_cut(
    node: Node, value: Value, edits: Edits, propagator: Propagator, pairs: Pairs, offered: Tensor
) -> Tensor:
    """Start those of the `offered` pairs that need no patched weight, and say which they were."""
    layer = propagator.plan.layers.get(node)
    if layer and layer.is_channel_wise(value):
        # An infinite weight gives NaN in a convolution's padding or not, as its operator chooses.
        taken = offered & edits.values.isfinite().index_select(0, pairs.faults)
        _inject_layer(propagator, layer, value, edits, pairs.where(taken))
        return taken
    if (matrix := RecurrentMatrix.of(node, value)) and len(pairs) < _FUSED_ROWS * len(edits.index):
        taken = offered & (edits.values.abs() < HUGE).index_select(0, pairs.faults)
        _inject_recurrent(propagator, matrix, edits, pairs.where(taken))
        return taken
    return torch.zeros_like(offered)


def _inject_recurrent(propagator: Propagator, matrix: RecurrentMatrix, edits: Edits, pairs: Pairs) -> None:
    place = matrix.node.place
    for part in slices(len(pairs), propagator.plan.sizes[place]):
        own = pairs[part]
        outputs = matrix.struck(edits, propagator.golden, own)
        read_later = {value: outputs[value] for value in outputs if value in propagator.plan.trace.last_read}
        propagator.add(Frontier(own.ids, own.rows, place + 1, dict(read_later)))


def _inject_layer(propagator: Propagator, layer: Layer, value: Value, edits: Edits, pairs: Pairs) -> None:
    for part in pairs.parts(layer.places):
        index, new = (column.index_select(0, part.faults) for column in (edits.index, edits.values))
        moved, channel = layer.struck(value, index, new, propagator.golden, part.rows)
        if len(moved):
            ids, rows = (column.index_select(0, moved) for column in (part.ids, part.rows))
            propagator.add_channels(Frontier(ids, rows, layer.node.place + 1, {layer.output: channel}))


class OutputInjector:
    """Faults in a module's output, which is ready at node `start`: in its neurons, or in single numbers."""

    def __init__(self, trace: Trace, model: nn.Module, target: Target) -> None:
        self._taps = trace.taps.get((target.site, target.name), [])
        self._neurons = nodes_of(model, target.name) if target.site == "node" else None
        self.start = self._taps[0].place if self._taps else len(trace.nodes)

    def inject(self, propagator: Propagator, fault_batch: FaultBatch) -> None:
        """Start each pair with one faulty channel, or with a whole value if its fault has several hits."""
        (strikes,) = fault_batch.strikes
        assert isinstance(strikes, OutputStrikes)
        value, neurons, hits = self._taps[0].outputs[0], self._neurons, strikes.target.hits
        if len(self._taps) > 1 or value.rows != LEADING:
            propagator.declined.append(fault_batch.pairs.ids)
            return
        require_values(strikes.target.name, value.dtype, hits)
        if not strikes.narrow:
            self._inject_whole(propagator, strikes, value, fault_batch.pairs)
            return
        what = f"the output of {strikes.target.name}"
        require_inside(what, neurons.count if neurons else value.shape.numel(), hits)
        require_width(what, value.dtype.itemsize * 8, hits)

        shape = value.shape or torch.Size([1])
        axis = neurons.axis if neurons else 0 if len(shape) > 2 else -1
        count, inner = shape[axis], shape[axis:].numel() // shape[axis]
        grid = propagator.golden.grid(value, count, inner)
        peaks = grid.abs().amax((2, 3), keepdim=True)[:, :, 0] if hits.uses("peaks") else None
        for part in fault_batch.pairs.parts(shape.numel() // count):
            own = hits[part.faults.cpu().numpy()]
            index = torch.tensor(own["index"], device=part.rows.device)
            own_peaks = None if peaks is None else peaks[part.rows].movedim(0, -1)
            if neurons:
                channel = Channel.of(grid, part.rows, index)
                values = corrupt(channel.values.movedim(0, -1), own, own_peaks)
                channel = replace(channel, values=values.movedim(-1, 0))
            else:
                channel = Channel.of(grid, part.rows, index // inner % count)
                cells = torch.arange(len(part), device=index.device), index // (count * inner), index % inner
                own_peaks = None if own_peaks is None else own_peaks.amax((0, 1))
                channel.values[cells] = corrupt(channel.values[cells], own, own_peaks)
            propagator.add_channels(Frontier(part.ids, part.rows, self.start + 1, {value: channel}))

    def _inject_whole(
        self, propagator: Propagator, strikes: OutputStrikes, value: Value, pairs: Pairs
    ) -> None:
        for fault, own in pairs.by_fault():
            faults = strikes.alone(fault)
            for part in slices(len(own), propagator.plan.sizes[self.start]):
                faulty = faults.corrupted(propagator.golden.read(value, own.rows[part]))
                literal = not within(faulty, HUGE)
                propagator.add(
                    Frontier(own.ids[part], own.rows[part], self.start + 1, {value: faulty}, literal)
                )


class MixedInjector:
    """Faults that strike an output and something else at once, which are left to the plain route."""

    start = 0

    def inject(self, propagator: Propagator, fault_batch: FaultBatch) -> None:
        """Decline every pair."""
        propagator.declined.append(fault_batch.pairs.ids)
