"""Where a fault enters a tape: the first values that it changes."""

from dataclasses import replace

import torch
from torch import Tensor

from outlast.campaigns.graph.channels import Channel
from outlast.campaigns.graph.edits import Edits, follow
from outlast.campaigns.graph.flow import HUGE, Flow, Front
from outlast.campaigns.graph.layers import Layer, is_plain
from outlast.campaigns.graph.recurrent import exceeds_rounding
from outlast.campaigns.graph.tape import Step, Tape, Value, aten, memory_of
from outlast.campaigns.pairs import Pairs, WeightFlaws, slices
from outlast.faults.records import Hits
from outlast.faults.words import corrupt


class WeightStrikes:
    """Faults in one stored weight, and the `uses` (step, constant) through which they reach the rows."""

    def __init__(self, tape: Tape, views: list[Value]) -> None:
        self._views = views
        reached = dict.fromkeys(views)
        self._refolded = []
        for step in tape.folded:
            if any(value in reached for value in step.inputs):
                self._refolded.append(step)
                reached.update(dict.fromkeys(step.outputs))
        uses = [(step, value) for value in reached for step in tape.readers.get(value, [])]
        self.uses = sorted(uses, key=lambda use: use[0].place)

    def strike(self, flow: Flow, flaws: WeightFlaws, pairs: Pairs) -> None:
        """Start each pair by the cheapest way that is right for it."""
        found = follow(flaws.stored, Edits(flaws.index, flaws.values), self._views, self._refolded)
        reaches = torch.stack([_reaches(*use, found[use[1]], flow, pairs) for use in self.uses])
        left, alone = reaches.any(0), reaches.sum(0) == 1
        for (step, value), reached in zip(self.uses, reaches, strict=True):
            edit, layer = found[value], flow.course.layers.get(step)
            if edit and layer and _is_channel_wise(layer, value):
                # An infinite weight gives NaN in a convolution's padding or not, as its operator chooses.
                chosen = reached & alone & edit.values.isfinite()[pairs.faults]
                _strike_layer(flow, layer, value, edit, pairs.where(chosen))
                left &= ~chosen
            if (chosen := reached & left).any():
                self._rerun(flow, flaws, pairs.where(chosen), step.place)
                left &= ~chosen

    def _rerun(self, flow: Flow, flaws: WeightFlaws, pairs: Pairs, start: int) -> None:
        """Run the model's own steps on the faulty weight, from `start` until it is used no more."""
        stop = self.uses[-1][0].place + 1
        size = min(flow.course.sizes[start:stop])
        literal = (~(flaws.values.double().abs() < HUGE)).tolist()
        for fault, own in pairs.by_fault():
            for part in slices(len(own), size):
                # Other fronts may run as soon as this one is added, so by then the weight must be healthy.
                with flaws.in_force(fault):
                    constants = self._constants(start)
                    front = Front(own.ids[part], own.rows[part], start, dict(constants), literal[fault])
                    flow.advance(front, stop if constants else start)
                    front.faulty = {value: _apart(held, flaws.stored) for value, held in front.faulty.items()}
                flow.add(front)

    def _constants(self, start: int) -> dict[Value, Tensor]:
        """The constants that steps from `start` on read, where the patched weight has changed them."""
        remade: dict[Value, Tensor] = {}

        def read(value: Value) -> Tensor:
            return remade.get(value, value.tensor)

        for step in self._refolded:
            remade.update(zip(step.outputs, step.run(read, 0), strict=True))
        return {
            value: read(value)
            for step, value in self.uses
            if step.place >= start and (value in self._views or not read(value).equal(value.tensor))
        }


def _apart(held: Tensor | Channel, stored: Tensor) -> Tensor:
    """A value that stays as it is when a weight is restored, which an expanded view of that would not."""
    assert isinstance(held, Tensor)
    return held.clone() if memory_of(held) == memory_of(stored) else held


def _reaches(step: Step, value: Value, edits: Edits | None, flow: Flow, pairs: Pairs) -> Tensor:
    """Whether each pair's fault may change a step's output through this constant."""
    if edits is None:
        return torch.ones_like(pairs.ids, dtype=torch.bool)
    reached = (edits.index >= 0) & (edits.values != value.tensor.take(edits.index))
    reached = reached[pairs.faults] & exceeds_rounding(
        step, value, edits, flow.clean, pairs.faults, pairs.rows
    )
    tokens = step.args[1] if step.op is aten.embedding.default else None
    if tokens is not None and tokens.rows and not tokens.from_weights:
        entries, used = edits.index // value.tensor.shape[1], flow.clean.grid(tokens, 1, 1).flatten(1)
        parts = pairs.parts(used.shape[1])
        reached &= torch.cat([(used[part.rows] == entries[part.faults, None]).any(1) for part in parts])
    return reached


def _is_channel_wise(layer: Layer, value: Value) -> bool:
    is_bias = value is layer.bias and value.tensor.shape == (layer.channels,)
    return is_plain(value) and (value is layer.weight) != is_bias


def _strike_layer(flow: Flow, layer: Layer, value: Value, edits: Edits, pairs: Pairs) -> None:
    for part in pairs.parts(layer.places):
        index, new = (column.index_select(0, part.faults) for column in (edits.index, edits.values))
        moved, channel = layer.struck(value, index, new, flow.clean, part.rows)
        if len(moved):
            ids, rows = (column.index_select(0, moved) for column in (part.ids, part.rows))
            flow.add_channels(Front(ids, rows, layer.step.place + 1, {layer.output: channel}))


def strike_output(flow: Flow, tap: Step, axis: int | None, hits: Hits, pairs: Pairs) -> None:
    """Start faults in a module's output: in its nodes, which lie along `axis`, or else in single elements."""
    value = tap.outputs[0]
    shape = value.shape or torch.Size([1])
    along = axis or (0 if len(shape) > 2 else -1)
    count, inner = shape[along], shape[along:].numel() // shape[along]
    grid = flow.clean.grid(value, count, inner)
    peaks = None
    if hits["peaks"].any():
        peaks = grid.abs().amax((2, 3) if axis else (1, 2, 3), keepdim=True)[:, :, 0]
    for part in pairs.parts(shape.numel() // count):
        own = hits[part.faults.cpu().numpy()]
        index = torch.from_numpy(own["index"].copy()).to(part.rows.device)
        own_peaks = None if peaks is None else peaks[part.rows].movedim(0, -1)
        channel = Channel.of(grid, part.rows, index if axis else index // inner % count)
        if axis:
            channel = replace(
                channel, values=corrupt(channel.values.movedim(0, -1), own, own_peaks).movedim(-1, 0)
            )
        else:
            cells = torch.arange(len(part), device=index.device), index // (count * inner), index % inner
            channel.values[cells] = corrupt(
                channel.values[cells], own, None if own_peaks is None else own_peaks[0, 0]
            )
        flow.add_channels(Front(part.ids, part.rows, tap.place + 1, {value: channel}))
