"""Turning two recordings, of two rows and of three, into a tape that serves any number of rows.

Comparing them shows which arguments are batch sizes, where each tensor keeps its rows, and that no row
affects another. A model that fails any of these checks is refused, never guessed at.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from outlast import calling
from outlast.calling import Inputs
from outlast.campaigns.graph.recording import Recorder
from outlast.campaigns.graph.tape import LEADING, Rows, Size, Step, Tape, Value, lineage, memory_of
from outlast.faults.outputs import OutputFaults
from outlast.faults.records import harmless_hits
from outlast.faults.targets import Target
from outlast.faults.words import storage

# The smaller recording holds these rows of the larger, in other places.
_SHARED = [2, 0]
_OTHER_PATH = "the operators that it calls depend on the data or on the batch size"


class Uncapturable(Exception):  # noqa: N818
    """The model cannot be run in parts. The message completes "because ..."."""

    def __init__(self, reason: str, row_bytes: int = 0) -> None:
        super().__init__(reason)
        self.row_bytes = row_bytes  # The memory that a plain run takes for each row, if that is known.


@dataclass(frozen=True)
class _Recording:
    recorder: Recorder
    inputs: list[Value]
    output: Value


def capture(
    model: nn.Module, answer: Callable[[Inputs], Tensor], inputs: Inputs, watched: Sequence[tuple[str, str]]
) -> Tape:
    """The tape of `answer`, which calls `model`, with taps at the `watched` (site, name) pairs."""
    three = _probe(inputs)
    two = calling.take(three, torch.tensor(_SHARED))
    try:
        expected = answer(calling.each(torch.clone, two))  # This also lets the model fill its own caches.
        small, large = (_record(model, answer, rows, watched) for rows in (two, three))
    except Exception as error:  # If the model is at fault, it fails again when it is run plainly.
        raise Uncapturable(f"recording it on two or three rows failed with {error!r}") from error
    try:
        tape = _merge(model, small, large)
        if not _close(small.recorder.seen[small.output], expected):
            raise Uncapturable("its output changes when it is watched, or from one call to the next")
        _check_decisions(small, inputs)
    except Uncapturable as refusal:
        seen = small.recorder.seen
        refusal.row_bytes = (
            max((seen[v].nbytes for s in small.recorder.steps for v in s.outputs), default=0) // 2
        )
        raise
    return tape


def _probe(inputs: Inputs) -> Inputs:
    """Three different rows. The first has the most padding, since masks decide which path is taken."""
    count, parts = calling.count(inputs), calling.tensors(inputs)
    masks = [p for p in parts if not p.is_floating_point() and p.min() == 0 and p.max() == 1]
    first = int(masks[0].reshape(count, -1).sum(1).argmin()) if masks else 0
    rows = (first + torch.arange(3) * max(count // 3, 1)) % count

    def varied(tensor: Tensor) -> Tensor:
        picked = tensor[rows]
        if count < 3 and picked.is_floating_point():
            picked[1:] *= 0.5 + torch.rand(picked[1:].shape, generator=torch.Generator()).to(picked)
        return picked

    return calling.each(varied, inputs)


def _record(
    model: nn.Module, answer: Callable[[Inputs], Tensor], rows: Inputs, watched: Sequence[tuple[str, str]]
) -> _Recording:
    recorder, rows = Recorder(), calling.each(torch.clone, rows)
    with ExitStack() as hooks:
        for site, name in watched:
            outlet = _Tap(model, site, name, partial(recorder.tap, (site, name)))
            hooks.enter_context(outlet.source.register_forward_hook(outlet.after_source))
            hooks.enter_context(outlet.outlet.register_forward_hook(outlet.after_outlet))
        return _Recording(recorder, *recorder.watch(lambda: answer(rows), calling.tensors(rows)))


class _Tap(OutputFaults):
    """Marks an output at the very places where `damage` would corrupt it."""

    def __init__(self, model: nn.Module, site: str, name: str, mark: Callable[[Tensor], Tensor]) -> None:
        super().__init__(model, Target(site, name, harmless_hits(1), torch.zeros(1).long().numpy()))
        self._mark = mark
        self.advance(0)

    def corrupted(self, output: Tensor) -> Tensor:
        return self._mark(output)


def _merge(model: nn.Module, small: _Recording, large: _Recording) -> Tape:
    ours, theirs = small.recorder, large.recorder
    if refusal := ours.refusal or theirs.refusal:
        raise Uncapturable(refusal)
    if (len(ours.steps), len(ours.held)) != (len(theirs.steps), len(theirs.held)):
        raise Uncapturable(_OTHER_PATH)
    twins = dict(zip([*small.inputs, *ours.held], [*large.inputs, *theirs.held], strict=True))
    _mark_weights(model, {value: twins[value] for value in ours.held})
    for value in small.inputs:
        value.rows, value.shape, value.dtype = LEADING, ours.seen[value].shape[1:], ours.seen[value].dtype
    for step, twin in zip(ours.steps, theirs.steps, strict=True):
        varies = _generalise(step, twin, twins) or any(source.constant is None for source in step.inputs)
        twins.update(zip(step.outputs, twin.outputs, strict=True))
        for value in step.outputs:
            value.from_weights = any(source.from_weights for source in step.inputs)
            value.from_inputs = any(source.from_inputs for source in step.inputs)
            value.constant = None if varies else ours.seen[value]

    needed = lineage([small.output])
    steps = [step for step in ours.steps if step in needed and step.outputs[0].constant is None]
    folded = [step for step in ours.steps if step in needed and step.outputs[0].constant is not None]
    for value in (value for step in steps for value in step.outputs):
        _find_rows(value, ours.seen[value], theirs.seen[twins[value]])
    if not all(_close(value.tensor, theirs.seen[twins[value]]) for step in folded for value in step.outputs):
        raise Uncapturable("it draws random numbers")
    if small.output.rows != LEADING or small.output.step is None:
        raise Uncapturable("its output is not computed row by row")
    taps = {key: [step for step in marks if step in needed] for key, marks in ours.taps.items()}
    return Tape(small.inputs, small.output, steps, folded, taps)


def _mark_weights(model: nn.Module, held: dict[Value, Value]) -> None:
    stored = (storage(tensor) for tensor in model.state_dict(keep_vars=True).values())
    weights = {memory_of(tensor) for tensor in stored if tensor is not None}
    for value, twin in held.items():
        value.from_weights = memory_of(value.tensor) in weights
        if value.tensor is not twin.tensor and not torch.equal(value.tensor, twin.tensor):
            raise Uncapturable("part of it runs outside PyTorch's operators")


def _generalise(step: Step, twin: Step, twins: dict[Value, Value]) -> bool:
    """Replace the integers that grew with the batch by Sizes, and say whether there were any."""
    sizes = []

    def merged(ours: Any, theirs: Any) -> Any:
        if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
            return [merged(*pair) for pair in zip(ours, theirs, strict=True)]
        if twins[ours] is theirs if isinstance(ours, Value) else repr(ours) == repr(theirs):
            return ours
        if type(ours) is not int or type(theirs) is not int or 3 * ours != 2 * theirs:
            raise Uncapturable(_OTHER_PATH)
        sizes.append(Size(theirs - ours))
        return sizes[-1]

    if (repr(step.op), list(step.kwargs), len(step.outputs)) != (
        repr(twin.op),
        list(twin.kwargs),
        len(twin.outputs),
    ):
        raise Uncapturable(_OTHER_PATH)
    step.args = merged(step.args, twin.args)
    step.kwargs = {name: merged(arg, twin.kwargs[name]) for name, arg in step.kwargs.items()}
    return bool(sizes)


def _find_rows(value: Value, small: Tensor, large: Tensor) -> None:
    """Find the one layout under which the rows that both recordings share came out the same."""
    axes = [
        axis for axis, pair in enumerate(zip(small.shape, large.shape, strict=False)) if len(set(pair)) > 1
    ]
    candidates: list[Rows] = []
    if small.ndim == large.ndim and len(axes) == 1 and 3 * small.shape[axes[0]] == 2 * large.shape[axes[0]]:
        each = small.shape[axes[0]] // 2
        candidates = list(dict.fromkeys([Rows(axes[0], 1, each), Rows(axes[0], each, 1)]))
    fitting = [
        rows
        for rows in candidates
        if all(_close(rows.first(small)[at], rows.first(large)[row]) for at, row in enumerate(_SHARED))
    ]
    if len(fitting) == 1 or (fitting and not value.from_weights):
        value.rows, value.shape, value.dtype = fitting[0], fitting[0].first(small).shape[1:], small.dtype
    elif value.from_inputs or value.from_weights:
        raise Uncapturable("the rows of a batch affect one another, or it draws random numbers")


def _close(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape or torch.equal(ours, theirs):
        return ours.shape == theirs.shape
    if not ours.is_floating_point():
        return False
    ours, theirs = (tensor.nan_to_num(0, 0, 0) for tensor in (ours, theirs))
    tolerance = max(1e-4, 8 * torch.finfo(ours.dtype).eps) * float(ours.abs().max())
    return bool((ours - theirs).abs().max() <= tolerance)


def _check_decisions(recording: _Recording, inputs: Inputs) -> None:
    """The model may branch on its inputs, such as on a mask, if all of them together go the same way."""
    recorder, rows = recording.recorder, calling.count(inputs)
    known = dict(zip(recording.inputs, calling.tensors(inputs), strict=True))

    def read(value: Value) -> Tensor:
        return known[value] if value.constant is None else value.constant

    for step, outcome in recorder.decisions:
        if any(value.from_weights for value in step.inputs):
            raise Uncapturable("it branches on numbers that a fault can change")
        needed = lineage(step.inputs, lambda value: value in known or value.constant is not None)
        for earlier in (earlier for earlier in recorder.steps if earlier in needed):
            known.update(zip(earlier.outputs, earlier.run(read, rows), strict=True))
        if step.call(read, rows) != outcome:
            raise Uncapturable("it branches on its inputs")
