"""Turning two recordings, of two rows and of three, into a trace that serves any number of rows.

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
from outlast.campaigns.graph.trace import LEADING, BatchLayout, Node, Size, Trace, Value, aten, lineage
from outlast.campaigns.workload import Workload
from outlast.errors import is_out_of_memory
from outlast.evaluation.model_copy import ModelCopy
from outlast.evaluation.tensors import alike, is_same, memory_of
from outlast.faults.outputs import OutputFaults
from outlast.faults.records import Hits, Target

# The smaller recording holds these rows of the larger, in other places.
_SHARED = [2, 0]
_TO_THE_END = 2**63 - 1  # Where a slice with no end stops.
_CODES = torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2
_OTHER_PATH = "the operators that it calls depend on the data or on the batch size"


class Uncapturable(Exception):  # noqa: N818
    """The model cannot be run in parts. The message completes "because ..."."""

    def __init__(self, reason: str, row_bytes: int = 0) -> None:
        super().__init__(reason)
        self.row_bytes = row_bytes  # The memory that a plain run takes for each row, if that is known.


def capture(model_copy: ModelCopy, workload: Workload, watched: Sequence[tuple[str, str]]) -> Trace:
    """The trace of a model's answer, with taps at the `watched` (site, name) pairs."""
    if model_copy.writes_itself:
        raise Uncapturable("it changes its own state as it runs")
    three = _probe(inputs := workload.inputs)
    two = batches.take(three, torch.tensor(_SHARED))
    try:
        small, large = (
            _record(model_copy, workload, two, watched),
            _record(model_copy, workload, three, watched),
        )
    except Exception as error:  # If the model is at fault, it fails again when it is run plainly.
        if is_out_of_memory(error):
            raise
        raise Uncapturable(f"recording it on two or three rows failed with {error!r}") from error
    try:
        trace = _trace(small, large, _merge(small, large, weights=set(model_copy.memories.values())))
        _check_decisions(small, inputs)
    except Uncapturable as refusal:
        made = (small.seen[value] for node in small.nodes for value in node.outputs)
        refusal.row_bytes = max((tensor.nbytes for tensor in made), default=0) // 2
        raise
    return trace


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
    model_copy: ModelCopy, workload: Workload, rows: Batch, watched: Sequence[tuple[str, str]]
) -> Recorder:
    recorder, rows = Recorder(), batches.each(torch.clone, rows)
    with ExitStack() as taps:
        for key in watched:
            taps.enter_context(_Tap(model_copy.model, *key, partial(recorder.tap, key)).attached())
        recorder.watch(lambda: workload.outputs(model_copy, rows), batches.tensors(rows))
    return recorder


class _Tap(OutputFaults):
    """Marks an output at the very places where `damage` would corrupt it."""

    def __init__(self, model: nn.Module, site: str, name: str, mark: Callable[[Tensor], Tensor]) -> None:
        super().__init__(model, Target(site, name, Hits(1)))
        self._mark = mark
        self.advance(0)

    def corrupted(self, output: Tensor) -> Tensor:
        return self._mark(output)


def _merge(small: Recorder, large: Recorder, weights: set[int]) -> dict[Value, Value]:
    """Match the recordings' values, and mark what each depends on. `weights` are memories that can fail."""
    if refusal := small.refusal or large.refusal:
        raise Uncapturable(refusal)
    if (len(small.nodes), len(small.held)) != (len(large.nodes), len(large.held)):
        raise Uncapturable(_OTHER_PATH)
    counterparts = dict(zip([*small.inputs, *small.held], [*large.inputs, *large.held], strict=True))
    for value in small.held:
        value.from_weights = memory_of(value.tensor) in weights
        other = counterparts[value].tensor
        if value.tensor is not other and not is_same(value.tensor, other):
            raise Uncapturable("part of it runs outside PyTorch's operators")
    for value in small.inputs:
        value.rows, value.shape, value.dtype = LEADING, small.seen[value].shape[1:], small.seen[value].dtype
    for node, other_node in zip(small.nodes, large.nodes, strict=True):
        has_sizes = _generalise(node, other_node, counterparts)
        varies = has_sizes or any(source.constant is None for source in node.inputs)
        counterparts.update(zip(node.outputs, other_node.outputs, strict=True))
        for value in node.outputs:
            value.from_weights = any(source.from_weights for source in node.inputs)
            value.from_inputs = any(source.from_inputs for source in node.inputs)
            rounds = node.op is aten.round.default or small.seen[value].dtype in _CODES
            value.is_coarse = (varies and rounds) or any(source.is_coarse for source in node.inputs)
            value.constant = None if varies else small.seen[value]
    return counterparts


def _trace(small: Recorder, large: Recorder, counterparts: dict[Value, Value]) -> Trace:
    """The nodes that lead to the output, once it is known where each of their values keeps its rows."""
    needed = lineage([small.output])
    trace = Trace(
        small.inputs,
        small.output,
        nodes=[node for node in small.nodes if node in needed and node.outputs[0].constant is None],
        folded=[node for node in small.nodes if node in needed and node.outputs[0].constant is not None],
        taps={key: [node for node in marks if node in needed] for key, marks in small.taps.items()},
    )
    for value in (value for node in trace.nodes for value in node.outputs):
        has_rows = _find_rows(value, small.seen[value], large.seen[counterparts[value]])
        if not has_rows and value in trace.last_read and (value.from_inputs or value.from_weights):
            raise Uncapturable("the rows of a batch affect one another, or it draws random numbers")
    if any(_splits_batch(node, small) for node in trace.nodes):
        raise Uncapturable("it splits its batch into parts of a fixed size")
    if not all(alike(v.tensor, large.seen[counterparts[v]]) for node in trace.folded for v in node.outputs):
        raise Uncapturable("it draws random numbers")
    if trace.output.rows != LEADING or trace.output.node is None:
        raise Uncapturable("its output is not computed row by row")
    return trace


def _splits_batch(node: Node, recorder: Recorder) -> bool:
    """Whether a node takes a fixed number of rows, which in recordings of so few is all of them."""
    if node.op is aten.split.Tensor:
        source, size, axis = node.args
    elif node.op is aten.slice.Tensor:
        source, axis, _, size, _ = node.args
    else:
        return False
    is_along_rows = source.rows is not None and source.rows.axis == axis % recorder.seen[source].ndim
    return is_along_rows and isinstance(size, int) and size < _TO_THE_END


def _generalise(node: Node, other: Node, counterparts: dict[Value, Value]) -> bool:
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

    def outline(call: Node) -> object:
        return repr(call.op), list(call.kwargs), len(call.outputs)

    if outline(node) != outline(other):
        raise Uncapturable(_OTHER_PATH)
    node.args = merged(node.args, other.args)
    node.kwargs = {name: merged(arg, other.kwargs[name]) for name, arg in node.kwargs.items()}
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
        for rows in dict.fromkeys([BatchLayout(grown[0], 1, each), BatchLayout(grown[0], each, 1)])
        if all(value.agrees(rows.first(small)[at], rows.first(large)[row]) for at, row in enumerate(_SHARED))
    ]
    if not fitting or (len(fitting) > 1 and value.from_weights):  # A fault could tell the two apart.
        return False
    value.rows, value.shape, value.dtype = fitting[0], fitting[0].first(small).shape[1:], small.dtype
    return True


def _check_decisions(recorder: Recorder, inputs: Batch) -> None:
    """The model may branch on its inputs, such as on a mask, if all of them together go the same way."""
    rows = batches.count(inputs)
    known = dict(zip(recorder.inputs, batches.tensors(inputs), strict=True))
    for node, outcome in recorder.decisions:
        if any(value.from_weights for value in node.inputs):
            raise Uncapturable("it branches on numbers that a fault can change")
        needed = lineage(node.inputs, lambda value: value in known or value.constant is not None)
        for earlier in (earlier for earlier in recorder.nodes if earlier in needed):
            earlier.run_on(known, rows)
        if node.call(lambda value: value.read_from(known), rows) != outcome:
            raise Uncapturable("it branches on its inputs")
