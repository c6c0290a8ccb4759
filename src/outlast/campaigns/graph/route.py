"""The fast route: each pair enters the model's trace where its fault does, and leaves when it can."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outlast import batches
from outlast.batches import Indices
from outlast.campaigns.graph.capture import Uncapturable, capture
from outlast.campaigns.graph.golden_run import GoldenRun
from outlast.campaigns.graph.injection import Injector, MixedInjector, OutputInjector, WeightInjector
from outlast.campaigns.graph.plan import ExecutionPlan
from outlast.campaigns.graph.propagation import Propagator
from outlast.campaigns.graph.trace import OperatorError, Value
from outlast.campaigns.outcomes import RAN_PLAINLY, UNUSED, Outcomes
from outlast.campaigns.pairs import FaultBatch
from outlast.campaigns.strikes import Strikes
from outlast.campaigns.workload import Workload, packed
from outlast.evaluation.model_copy import ModelCopy
from outlast.evaluation.tensors import memory_of

_ROWS_CHECKED, _MOST_ROWS = 64, 8192


def rows_that_fit(row_bytes: int, memory: int) -> int:
    """The most rows in a block. The rest of the memory is for faulty values."""
    return max(1, min(memory // 4 // row_bytes, _MOST_ROWS))


@dataclass(frozen=True)
class _CachedBlock:
    """Some rows of the workload, and what the healthy model made of them."""

    rows: Indices
    workload: Workload
    golden: GoldenRun
    outputs: Tensor
    reference: Any


class GraphRoute:
    """A captured model, and what it computed on the block of rows that was last used."""

    def __init__(
        self, model_copy: ModelCopy, workload: Workload, watched: Sequence[tuple[str, str]], memory: int
    ) -> None:
        self._model_copy, self._workload = model_copy, workload
        self._trace = trace = capture(model_copy, workload, watched)
        self.row_bytes = trace.row_bytes + 1
        if self.row_bytes > memory // 2:
            reason = f"it computes {self.row_bytes:,} bytes for one input, too many to keep"
            raise Uncapturable(reason, self.row_bytes)
        self._plan = ExecutionPlan(trace, workload, memory)
        views: dict[int, list[Value]] = defaultdict(list)
        for value in dict.fromkeys(value for node in trace.nodes + trace.folded for value in node.inputs):
            if value.constant is not None and value.from_weights:
                views[memory_of(value.constant)].append(value)
        self._views = {name: views[memory] for name, memory in model_copy.memories.items()}
        self._injectors: dict[tuple[tuple[str, str], ...], Injector] = {}
        self._block: _CachedBlock | None = None
        fitting = rows_that_fit(self.row_bytes, memory)
        self._check(np.arange(len(workload) if len(workload) <= fitting else min(fitting, _ROWS_CHECKED)))

    def outputs_on(self, rows: Indices) -> Tensor | None:
        """The healthy outputs on these rows, if they are at hand."""
        return self._block.outputs if self._block and np.array_equal(self._block.rows, rows) else None

    def run(self, rows: Indices, fault_batches: Sequence[FaultBatch], outcomes: Outcomes) -> list[FaultBatch]:
        """Fill in the outcomes of pairs on a block of rows, and return those that it cannot follow."""
        if not (declined := self._follow(rows, fault_batches, outcomes)):
            return []
        outcomes.record(torch.cat(declined), RAN_PLAINLY)
        return [
            fault_batch.narrowed(outcomes.flags[fault_batch.places] == RAN_PLAINLY)
            for fault_batch in fault_batches
        ]

    @torch.inference_mode()
    def _follow(self, rows: Indices, fault_batches: Sequence[FaultBatch], outcomes: Outcomes) -> list[Tensor]:
        injectors = [self._injector_for(fault_batch.strikes) for fault_batch in fault_batches]
        block = self._load(rows, min(each.start for each in injectors))

        def finish(ids: Tensor, rows: Tensor, outputs: Tensor) -> None:
            outcomes.record(ids, *block.workload.judge(outputs, batches.take(block.reference, rows), rows))

        propagator = Propagator(self._plan, block.golden, finish)
        for fault_batch, each in zip(fault_batches, injectors, strict=True):
            if each.start == len(self._trace.nodes):
                outcomes.record(fault_batch.pairs.ids, UNUSED)
            else:
                each.inject(propagator, fault_batch)
        propagator.flush()
        return propagator.declined

    def _injector_for(self, strikes: Sequence[Strikes]) -> Injector:
        if (key := tuple((each.target.site, each.target.name) for each in strikes)) not in self._injectors:
            if all(site == "weight" for site, _ in key):
                self._injectors[key] = WeightInjector(self._trace, [self._views[name] for _, name in key])
            elif len(key) == 1:
                self._injectors[key] = OutputInjector(self._trace, self._model_copy.model, strikes[0].target)
            else:
                self._injectors[key] = MixedInjector()
        return self._injectors[key]

    def _load(self, rows: Indices, start: int) -> _CachedBlock:
        """A block that holds the healthy values from node `start` on."""
        if self._block is None or self.outputs_on(rows) is None or start < self._block.golden.start:
            self._block = None  # Freed first, so that two blocks are never held at once.
            workload = self._workload.take(rows)
            is_all = len(rows) == len(self._workload)  # Then it stays for every task, wherever that strikes.
            golden = GoldenRun(self._trace, batches.tensors(workload.inputs), 0 if is_all else start)
            outputs = golden.whole(self._trace.output)
            self._block = _CachedBlock(rows, workload, golden, outputs, workload.reference(outputs))
        return self._block

    def _check(self, rows: Indices) -> None:
        """Hold the trace to the model, unwatched, on more rows than were recorded and in another order."""
        backwards = batches.each(
            lambda part: part[: min(len(rows), _ROWS_CHECKED)].flip(0), self._workload.inputs
        )
        try:
            with torch.inference_mode():
                outputs = self._load(rows, 0).outputs[:_ROWS_CHECKED]
        except OperatorError as error:
            raise Uncapturable(f"its recording fails on more rows: {error}", self.row_bytes) from error
        plain = self._workload.outputs(self._model_copy, backwards).flip(0)
        sample, agrees = packed(self._workload.sample), self._trace.output.agrees  # Of the user's own model.
        if not (agrees(outputs, plain) and agrees(outputs[: len(sample)], sample[: len(outputs)])):
            reason = "its output changes when it is watched, or with the size or order of the batch"
            raise Uncapturable(reason, self.row_bytes)
