"""Where a fault enters a tape: the first values that it changes."""

from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor, nn

from outlast.batches import slices
from outlast.campaigns.graph.channels import Channel
from outlast.campaigns.graph.edits import Edits, follow
from outlast.campaigns.graph.flow import HUGE, Flow, Front
from outlast.campaigns.graph.gains import may_matter
from outlast.campaigns.graph.layers import Dense, Layer
from outlast.campaigns.graph.recurrent import RecurrentMatrix
from outlast.campaigns.graph.tape import LEADING, Step, Tape, Value, aten
from outlast.campaigns.pairs import Pairs, Volley, WeightFlaws
from outlast.evaluation.tensors import memory_of, moved_to
from outlast.faults.components import nodes_of
from outlast.faults.records import Target
from outlast.faults.targets import require_inside, require_width
from outlast.faults.words import corrupt

# With this many rows for each fault, PyTorch's fused recurrent layers beat a batch of faults cell by cell.
_FUSED_ROWS = 6
_MANY_PAIRS = 256  # Fewer do not repay the pass over the weights that finds a gain.
_USELESS_GAIN = 1e6  # With more, a bound rules out no fault that rounding does not hide.


class WeightStrikes:
    """Faults in one stored weight. They reach the rows through its `views`, at step `start` or later."""

    def __init__(self, tape: Tape, views: list[Value]) -> None:
        self._views = views
        reached = dict.fromkeys(views)
        self._refolded = []
        for step in tape.folded:
            if any(value in reached for value in step.inputs):
                self._refolded.append(step)
                reached.update(dict.fromkeys(step.outputs))
        uses = [(step, value) for value in reached for step in tape.readers.get(value, [])]
        self._uses = sorted(uses, key=lambda use: use[0].place)
        self.start = self._uses[0][0].place if uses else len(tape.steps)

    def strike(self, flow: Flow, volley: Volley) -> None:
        """Start each pair at the first use that its fault reaches, by the cheapest way that is right."""
        flaws = volley.flaws
        assert flaws is not None
        found = follow(flaws.stored, Edits(flaws.index, flaws.values), self._views, self._refolded)
        if len(self._uses) == 1:
            step, value = self._uses[0]
            volley = _screened(step, value, found[value], flow, volley)
        if not (pairs := volley.pairs):
            return
        reaches = [_reaches(step, value, found[value], flow, pairs) for step, value in self._uses]
        waiting = torch.ones_like(reaches[0])
        for place, (step, value) in enumerate(self._uses):
            if not (starting := waiting & reaches[place]).any():
                continue
            waiting &= ~starting
            if edits := found[value]:  # A short cut follows a fault through one use only.
                is_only_use = reduce(Tensor.__and__, (~later for later in reaches[place + 1 :]), starting)
                starting = starting & ~_short_cut(step, value, edits, flow, pairs, is_only_use)
            if starting.any():
                self._rerun(flow, flaws, pairs.where(starting), step.place)

    def _rerun(self, flow: Flow, flaws: WeightFlaws, pairs: Pairs, start: int) -> None:
        """Run the model's own steps on the faulty weight, from `start` until it is used no more."""
        stop = self._uses[-1][0].place + 1
        size = min(flow.course.sizes[start:stop])
        literal = (~(flaws.values.double().abs() < HUGE)).tolist()
        for fault, own in pairs.by_fault():
            for part in slices(len(own), size):
                # Other fronts may run as soon as this one is added, so by then the weight must be healthy.
                with flaws.in_force(fault):
                    stored = flaws.stored
                    constants = self._constants(stored, start)
                    front = Front(own.ids[part], own.rows[part], start, dict(constants), literal[fault])
                    flow.advance(front, stop if constants else start)
                    front.faulty = {value: _apart(held, stored) for value, held in front.faulty.items()}
                flow.add(front)

    def _constants(self, stored: Tensor, start: int) -> dict[Value, Tensor]:
        """The constants that steps from `start` on read, where the patched weight has changed them."""
        # Views that were taken while the weight was borrowed still show the original.
        stale = (view for view in self._views if memory_of(view.tensor) != memory_of(stored))
        remade = {view: moved_to(stored.untyped_storage(), view.tensor) for view in stale}
        for step in self._refolded:
            step.run_on(remade, 0)
        read_later = {value: value.read_from(remade) for step, value in self._uses if step.place >= start}
        return {v: now for v, now in read_later.items() if v in self._views or not now.equal(v.tensor)}


def _apart(held: Tensor | Channel, stored: Tensor) -> Tensor:
    """A value that stays as it is when a weight is restored, which an expanded view of that would not."""
    assert isinstance(held, Tensor)
    return held.clone() if memory_of(held) == memory_of(stored) else held


def _screened(step: Step, value: Value, edits: Edits | None, flow: Flow, volley: Volley) -> Volley:
    """The volley, less the pairs whose fault in a dense layer is provably too small to matter."""
    layer = flow.course.layers.get(step)
    is_worthwhile = volley.rows.numel() >= max(_MANY_PAIRS, flow.clean.count)
    if not (is_worthwhile and edits and isinstance(layer, Dense) and value is layer.weight):
        return volley
    if not (gain := flow.course.gain(layer.output)) < _USELESS_GAIN:
        return volley
    return volley.narrowed(may_matter(layer, gain, edits, flow.clean, flow.leads, volley.rows))


def _reaches(step: Step, value: Value, edits: Edits | None, flow: Flow, pairs: Pairs) -> Tensor:
    """Whether each pair's fault may change a step's output through this constant."""
    if edits is None:
        return torch.ones_like(pairs.ids, dtype=torch.bool)
    is_changed = (edits.index >= 0) & (edits.values != value.tensor.take(edits.index))
    reached = is_changed.index_select(0, pairs.faults)
    if matrix := RecurrentMatrix.of(step, value):
        return reached & matrix.exceeds_rounding(edits, flow.clean, pairs)
    if step.op is aten.embedding.default and (tokens := step.args[1]).rows and not tokens.from_weights:
        entries, used = edits.index // value.tensor.shape[1], flow.clean.grid(tokens, 1, 1).flatten(1)
        parts = pairs.parts(used.shape[1])
        return reached & torch.cat([(used[part.rows] == entries[part.faults, None]).any(1) for part in parts])
    return reached


def _short_cut(step: Step, value: Value, edits: Edits, flow: Flow, pairs: Pairs, offered: Tensor) -> Tensor:
    """Start those of the `offered` pairs that need no patched weight, and say which they were."""
    layer = flow.course.layers.get(step)
    if layer and layer.is_channel_wise(value):
        # An infinite weight gives NaN in a convolution's padding or not, as its operator chooses.
        taken = offered & edits.values.isfinite().index_select(0, pairs.faults)
        _strike_layer(flow, layer, value, edits, pairs.where(taken))
        return taken
    if (matrix := RecurrentMatrix.of(step, value)) and len(pairs) < _FUSED_ROWS * len(edits.index):
        taken = offered & (edits.values.abs() < HUGE).index_select(0, pairs.faults)
        _strike_recurrent(flow, matrix, edits, pairs.where(taken))
        return taken
    return torch.zeros_like(offered)


def _strike_recurrent(flow: Flow, matrix: RecurrentMatrix, edits: Edits, pairs: Pairs) -> None:
    place = matrix.step.place
    for part in slices(len(pairs), flow.course.sizes[place]):
        own = pairs[part]
        outputs = matrix.struck(edits, flow.clean, own)
        read_later = {value: outputs[value] for value in outputs if value in flow.course.tape.last_read}
        flow.add(Front(own.ids, own.rows, place + 1, dict(read_later)))


def _strike_layer(flow: Flow, layer: Layer, value: Value, edits: Edits, pairs: Pairs) -> None:
    for part in pairs.parts(layer.places):
        index, new = (column.index_select(0, part.faults) for column in (edits.index, edits.values))
        moved, channel = layer.struck(value, index, new, flow.clean, part.rows)
        if len(moved):
            ids, rows = (column.index_select(0, moved) for column in (part.ids, part.rows))
            flow.add_channels(Front(ids, rows, layer.step.place + 1, {layer.output: channel}))


class OutputStrikes:
    """Faults in a module's output, which is ready at step `start`: in its nodes, or in single numbers."""

    def __init__(self, tape: Tape, model: nn.Module, target: Target) -> None:
        self._taps = tape.taps.get((target.site, target.name), [])
        self._nodes = nodes_of(model, target.name) if target.site == "node" else None
        self.start = self._taps[0].place if self._taps else len(tape.steps)

    def strike(self, flow: Flow, volley: Volley) -> None:
        """Start each pair with one faulty channel."""
        value, nodes, hits = self._taps[0].outputs[0], self._nodes, volley.target.hits
        if len(self._taps) > 1 or value.rows != LEADING:
            flow.declined.append(volley.pairs.ids)
            return
        what = f"the output of {volley.target.name}"
        require_inside(what, nodes.count if nodes else value.shape.numel(), hits)
        require_width(what, value.dtype.itemsize * 8, hits)

        shape = value.shape or torch.Size([1])
        axis = nodes.axis if nodes else 0 if len(shape) > 2 else -1
        count, inner = shape[axis], shape[axis:].numel() // shape[axis]
        grid = flow.clean.grid(value, count, inner)
        peaks = grid.abs().amax((2, 3), keepdim=True)[:, :, 0] if hits.uses("peaks") else None
        for part in volley.pairs.parts(shape.numel() // count):
            own = hits[part.faults.cpu().numpy()]
            index = torch.tensor(own["index"], device=part.rows.device)
            own_peaks = None if peaks is None else peaks[part.rows].movedim(0, -1)
            if nodes:
                channel = Channel.of(grid, part.rows, index)
                values = corrupt(channel.values.movedim(0, -1), own, own_peaks)
                channel = replace(channel, values=values.movedim(-1, 0))
            else:
                channel = Channel.of(grid, part.rows, index // inner % count)
                cells = torch.arange(len(part), device=index.device), index // (count * inner), index % inner
                own_peaks = None if own_peaks is None else own_peaks.amax((0, 1))
                channel.values[cells] = corrupt(channel.values[cells], own, own_peaks)
            flow.add_channels(Front(part.ids, part.rows, self.start + 1, {value: channel}))
