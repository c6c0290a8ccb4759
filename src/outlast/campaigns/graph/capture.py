"""Turning two recordings, of two rows and of three, into a tape that serves any number of rows.

Comparing them shows which arguments are batch sizes, where each tensor keeps its rows, and that no row
affects another. A model that fails any of these checks is refused, never guessed at.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.campaigns.graph.recording import Recorder
from outlast.campaigns.graph.tape import LEADING, Rows, Size, Step, Tape, Value, lineage
from outlast.campaigns.pairs import hooked
from outlast.campaigns.subject import Subject
from outlast.errors import is_out_of_memory
from outlast.evaluation.model_copy import ModelCopy
from outlast.evaluation.tensors import alike, memory_of
from outlast.faults.outputs import OutputFaults
from outlast.faults.records import Hits, Target

# The smaller recording holds these rows of the larger, in other places.
_SHARED = [2, 0]
_OTHER_PATH = "the operators that it calls depend on the data or on the batch size"


class Uncapturable(Exception):  # noqa: N818
    """The model cannot be run in parts. The message completes "because ..."."""

    def __init__(self, reason: str, row_bytes: int = 0) -> None:
        super().__init__(reason)
        self.row_bytes = row_bytes  # The memory that a plain run takes for each row, if that is known.


def capture(stand_in: ModelCopy, subject: Subject, watched: Sequence[tuple[str, str]]) -> Tape:
    """The tape of a model's answer, with taps at the `watched` (site, name) pairs."""
    if stand_in.writes_itself:
        raise Uncapturable("it changes its own state as it runs")
    three = _probe(inputs := subject.inputs)
    two = batches.take(three, torch.tensor(_SHARED))
    try:
        small, large = _record(stand_in, subject, two, watched), _record(stand_in, subject, three, watched)
    except Exception as error:  # If the model is at fault, it fails again when it is run plainly.
        if is_out_of_memory(error):
            raise
        raise Uncapturable(f"recording it on two or three rows failed with {error!r}") from error
    try:
        tape = _tape(small, large, _merge(small, large, weights=set(stand_in.memories.values())))
        _check_decisions(small, inputs)
    except Uncapturable as refusal:
        made = (small.seen[value] for step in small.steps for value in step.outputs)
        refusal.row_bytes = max((tensor.nbytes for tensor in made), default=0) // 2
        raise
    return tape


def _probe(inputs: Batch) -> Batch:
    """Three different rows. The first has the most padding, since masks decide which path is taken."""
    count, parts = batches.count(inputs), batches.tensors(inputs)
    masks = [p for p in parts if not p.is_floating_point() and p.min() == 0 and p.max() == 1]
    first = int(masks[0].reshape(count, -1).sum(1).argmin()) if masks else 0
    rows = (first + torch.arange(3) * max(count // 3, 1)) % count

    def varied(tensor: Tensor) -> Tensor:
        picked = tensor[rows]
        if count < 3 and picked.is_floating_point():
            picked[1:] *= 0.5 + torch.rand(picked[1:].shape, generator=torch.Generator()).to(picked)
        return picked

    probe: Batch = batches.each(varied, inputs)
    return probe


def _record(
    stand_in: ModelCopy, subject: Subject, rows: Batch, watched: Sequence[tuple[str, str]]
) -> Recorder:
    recorder, rows = Recorder(), batches.each(torch.clone, rows)
    with ExitStack() as taps:
        for key in watched:
            taps.enter_context(hooked(_Tap(stand_in.model, *key, partial(recorder.tap, key))))
        recorder.watch(lambda: subject.outputs(stand_in, rows), batches.tensors(rows))
    return recorder


class _Tap(OutputFaults):
    """Marks an output at the very places where `damage` would corrupt it."""

    def __init__(self, model: nn.Module, site: str, name: str, mark: Callable[[Tensor], Tensor]) -> None:
        super().__init__(model, Target(site, name, Hits(1)))
        self._mark = mark

    def corrupted(self, output: Tensor) -> Tensor:
        return self._mark(output)


def _merge(small: Recorder, large: Recorder, weights: set[int]) -> dict[Value, Value]:
    """Match the recordings' values, and mark what each depends on. `weights` are memories that can fail."""
    if refusal := small.refusal or large.refusal:
        raise Uncapturable(refusal)
    if (len(small.steps), len(small.held)) != (len(large.steps), len(large.held)):
        raise Uncapturable(_OTHER_PATH)
    counterparts = dict(zip([*small.inputs, *small.held], [*large.inputs, *large.held], strict=True))
    for value in small.held:
        value.from_weights = memory_of(value.tensor) in weights
        other = counterparts[value].tensor
        if value.tensor is not other and not torch.equal(value.tensor, other):
            raise Uncapturable("part of it runs outside PyTorch's operators")
    for value in small.inputs:
        value.rows, value.shape, value.dtype = LEADING, small.seen[value].shape[1:], small.seen[value].dtype
    for step, other_step in zip(small.steps, large.steps, strict=True):
        has_sizes = _generalise(step, other_step, counterparts)
        varies = has_sizes or any(source.constant is None for source in step.inputs)
        counterparts.update(zip(step.outputs, other_step.outputs, strict=True))
        for value in step.outputs:
            value.from_weights = any(source.from_weights for source in step.inputs)
            value.from_inputs = any(source.from_inputs for source in step.inputs)
            value.constant = None if varies else small.seen[value]
    return counterparts


def _tape(small: Recorder, large: Recorder, counterparts: dict[Value, Value]) -> Tape:
    """The steps that lead to the output, once it is known where each of their values keeps its rows."""
    needed = lineage([small.output])
    tape = Tape(
        small.inputs,
        small.output,
        steps=[step for step in small.steps if step in needed and step.outputs[0].constant is None],
        folded=[step for step in small.steps if step in needed and step.outputs[0].constant is not None],
        taps={key: [step for step in marks if step in needed] for key, marks in small.taps.items()},
    )
    for value in (value for step in tape.steps for value in step.outputs):
        has_rows = _find_rows(value, small.seen[value], large.seen[counterparts[value]])
        if not has_rows and value in tape.last_read and (value.from_inputs or value.from_weights):
            raise Uncapturable("the rows of a batch affect one another, or it draws random numbers")
    if not all(alike(v.tensor, large.seen[counterparts[v]]) for step in tape.folded for v in step.outputs):
        raise Uncapturable("it draws random numbers")
    if tape.output.rows != LEADING or tape.output.step is None:
        raise Uncapturable("its output is not computed row by row")
    return tape


def _generalise(step: Step, other: Step, counterparts: dict[Value, Value]) -> bool:
    """Replace the integers that grew with the batch by Sizes, and say whether there were any."""
    sizes = []

    def merged(ours: Any, theirs: Any) -> Any:
        if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
            return [merged(*pair) for pair in zip(ours, theirs, strict=True)]
        if counterparts[ours] is theirs if isinstance(ours, Value) else repr(ours) == repr(theirs):
            return ours
        if type(ours) is not int or type(theirs) is not int or 3 * ours != 2 * theirs:
            raise Uncapturable(_OTHER_PATH)
        sizes.append(Size(theirs - ours))
        return sizes[-1]

    def outline(call: Step) -> object:
        return repr(call.op), list(call.kwargs), len(call.outputs)

    if outline(step) != outline(other):
        raise Uncapturable(_OTHER_PATH)
    step.args = merged(step.args, other.args)
    step.kwargs = {name: merged(arg, other.kwargs[name]) for name, arg in step.kwargs.items()}
    return bool(sizes)


def _find_rows(value: Value, small: Tensor, large: Tensor) -> bool:
    """Find the one layout under which the rows that both recordings share came out the same."""
    if small.ndim != large.ndim:
        return False
    grown = [axis for axis in range(small.ndim) if small.shape[axis] != large.shape[axis]]
    if len(grown) != 1 or 3 * small.shape[grown[0]] != 2 * large.shape[grown[0]]:
        return False
    each = small.shape[grown[0]] // 2
    fitting = [
        rows
        for rows in dict.fromkeys([Rows(grown[0], 1, each), Rows(grown[0], each, 1)])
        if all(alike(rows.first(small)[at], rows.first(large)[row]) for at, row in enumerate(_SHARED))
    ]
    if not fitting or (len(fitting) > 1 and value.from_weights):  # A fault could tell the two apart.
        return False
    value.rows, value.shape, value.dtype = fitting[0], fitting[0].first(small).shape[1:], small.dtype
    return True


def _check_decisions(recorder: Recorder, inputs: Batch) -> None:
    """The model may branch on its inputs, such as on a mask, if all of them together go the same way."""
    rows = batches.count(inputs)
    known = dict(zip(recorder.inputs, batches.tensors(inputs), strict=True))
    for step, outcome in recorder.decisions:
        if any(value.from_weights for value in step.inputs):
            raise Uncapturable("it branches on numbers that a fault can change")
        needed = lineage(step.inputs, lambda value: value in known or value.constant is not None)
        for earlier in (earlier for earlier in recorder.steps if earlier in needed):
            earlier.run_on(known, rows)
        if step.call(lambda value: value.read_from(known), rows) != outcome:
            raise Uncapturable("it branches on its inputs")
