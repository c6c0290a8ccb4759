"""Adapting a graph that was exported for one batch size to any number of rows.

No operator is trusted to keep rows apart. Each step is run on random rows as it was exported, and a way to
run it on other batches is accepted only if every row comes out the same.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from outlast.errors import is_out_of_memory
from outlast.files.exported import aten
from outlast.files.exported.interpreter import operator_named, outputs_of
from outlast.files.exported.steps import (
    DEVICE,
    ROWS,
    ByRow,
    Graph,
    Layout,
    PerRow,
    Scope,
    Step,
    Value,
    mapped,
    names_in,
    with_spent,
)

_FAILURES = RuntimeError, IndexError, ValueError


class _FixedError(Exception):
    """The graph only works on the batch size that it was exported for."""


def for_any_rows(graph: Graph) -> tuple[Graph, int | None]:
    """The graph with a free batch axis and, if it must still run in pieces, their size."""
    leading = {each.shape[0] if each.shape else None for each in graph.inputs}
    if len(leading) != 1 or not (batch := leading.pop()):
        return graph, None
    freed = replace(graph, inputs=[replace(each, shape=[None, *each.shape[1:]]) for each in graph.inputs])
    if any(None in each.shape for each in graph.inputs):  # What holds for one length may fail for another.
        return freed, batch
    try:
        with torch.no_grad():
            return replace(freed, steps=_Adapter(graph, batch).steps()), None
    except _FixedError:
        return freed, batch


class _Adapter:
    """Goes through the steps, and keeps a few rows of each value that depends on the inputs."""

    def __init__(self, graph: Graph, batch: int) -> None:
        self._graph, self._batch = graph, batch
        self._rows = torch.arange(max(batch, 2) + 1)
        self._generator = torch.Generator().manual_seed(0)
        self._constants: Scope = {**graph.stored, DEVICE.name: torch.device("cpu")}
        self._sizes: Scope = {}
        self._layouts = {each.name: Layout() for each in graph.inputs}
        self._stacks: dict[str, Tensor] = {}
        for each in graph.inputs:  # Zero and one are valid as tokens and as masks.
            shape = [len(self._rows), 1, *filter(None, each.shape[1:])]
            self._stacks[each.name] = torch.randint(2, shape, generator=self._generator).to(each.dtype)
        self._has_writes = any(aten.writes(operator_named(step.operator)) for step in graph.steps)

    def steps(self) -> list[Step]:
        """The steps, for any number of rows."""
        adapted = []
        for step in with_spent(self._graph.steps, self._graph.result):
            adapted += self._adapt(self._with_sizes(step))
            for name in step.spent:
                self._stacks.pop(name, None)
                self._constants.pop(name, None)
        for name in names_in(self._graph.result):
            if self._layouts.get(name) != Layout() or self._stacks[name].shape[1] != 1:
                raise _FixedError
        return adapted

    def _with_sizes(self, step: Step) -> Step:
        def known(leaf: Any) -> Any:
            return self._sizes.get(leaf.name, leaf) if isinstance(leaf, Value) else leaf

        return replace(step, args=mapped(known, step.args), kwargs=mapped(known, step.kwargs))

    def _adapt(self, step: Step) -> list[Step]:
        stacks = {name: self._scrambled(self._stacks[name]) for name in step.reads if name in self._stacks}
        # The batches that the step was made for. They leave out a row, so that the others change places.
        batches = self._rows[1:].split(self._batch)
        try:
            expected = [self._run(step, stacks, rows) for rows in (batches if stacks else batches[:1])]
        except _FAILURES as error:
            raise error if is_out_of_memory(error) else _FixedError from None
        if step.operator.startswith("sizes."):  # All are known, and may then be found to count rows.
            self._sizes.update(zip(step.outputs, expected[0], strict=True))
            return []
        if not stacks:
            self._constants.update(zip(step.outputs, expected[0], strict=True))
            return [step]
        if all(isinstance(each, Tensor) for each in expected[0]) and "as_strided" not in step.operator:
            for candidate in self._candidates(step, list(stacks)):
                if self._accept(candidate, stacks, batches, expected):
                    return [candidate]
        raise _FixedError

    def _scrambled(self, stack: Tensor) -> Tensor:
        """Fresh numbers, since rows that happen to be equal would hide a mix-up. Indices must stay valid."""
        if stack.dtype in (torch.int64, torch.int32):
            return stack
        noise = torch.rand(stack.shape, generator=self._generator)
        if stack.is_floating_point():
            return noise.to(stack.dtype)
        return (noise * (2 if stack.dtype == torch.bool else 128)).floor().to(stack.dtype)

    def _run(self, step: Step, stacks: dict[str, Tensor], rows: Tensor) -> list[Any]:
        batch = {name: self._layouts[name].join(stack[rows]) for name, stack in stacks.items()}
        return outputs_of(step, {**self._constants, **batch, ROWS.name: len(rows)})

    def _candidates(self, step: Step, varying: list[str]) -> Iterator[Step]:
        """The step as it is; with one of its sizes as a count of rows; and row by row."""
        yield step
        for place, sizes in enumerate(step.args):
            if isinstance(sizes, list) and all(type(size) is int for size in sizes):
                for axis in sorted(range(len(sizes)), key=lambda axis: sizes[axis] != self._batch):
                    if sizes[axis] > 0 and sizes[axis] % self._batch == 0:
                        scaled = [*sizes[:axis], PerRow(sizes[axis] // self._batch), *sizes[axis + 1 :]]
                        yield replace(step, args=[*step.args[:place], scaled, *step.args[place + 1 :]])
        # Row by row, a view would be a copy, and so lose what is later written through it.
        if not (self._has_writes and aten.aliases(operator_named(step.operator))):
            yield replace(step, by_row=ByRow(self._batch, {name: self._layouts[name] for name in varying}))

    def _accept(
        self, step: Step, stacks: dict[str, Tensor], batches: Sequence[Tensor], expected: list[list[Tensor]]
    ) -> bool:
        """Keep a candidate's outputs if they are right for all the rows, and for one."""
        trials = [self._rows, self._rows[1:2]]
        try:
            several, one = (self._run(step, stacks, rows) for rows in trials)
        except _FAILURES as error:
            if is_out_of_memory(error):
                raise
            return False
        layouts = [
            _layout_of(list(zip(outputs, [*trials, *batches], strict=True)))
            for outputs in zip(several, one, *expected, strict=True)
        ]
        if None in layouts:
            return False
        for name, output, layout in zip(step.outputs, several, filter(None, layouts), strict=True):
            self._layouts[name], self._stacks[name] = layout, layout.split(output, len(self._rows))
        return True


def _layout_of(runs: list[tuple[Tensor, Tensor]]) -> Layout | None:
    """The layout under which outputs, each beside its rows, agree with the first, which has them all."""
    (whole, every), (one, _) = runs[:2]
    grown = [axis for axis, (a, b) in enumerate(zip(whole.shape, one.shape, strict=False)) if a != b]
    if len(grown) != 1:
        return None
    axis, each = grown[0], one.shape[grown[0]]
    for output, rows in runs:
        if output.shape != (*one.shape[:axis], each * len(rows), *one.shape[axis + 1 :]):
            return None
    for layout in (Layout(axis, outer) for outer in range(1, each + 1) if each % outer == 0):
        stack = layout.split(whole, len(every))
        if all(_alike(layout.split(output, len(rows)), stack[rows]) for output, rows in runs[1:]):
            return layout
    return None


def _alike(ours: Tensor, theirs: Tensor) -> bool:
    """Equal but for rounding, which depends on the size of a batch."""
    tolerance = max(1e-5, 2 * torch.finfo(ours.dtype).eps) if ours.is_floating_point() else 1e-6
    ours, theirs = ours.double(), theirs.double()
    largest = float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
    return torch.allclose(ours, theirs, rtol=0, atol=tolerance * largest, equal_nan=True)
