"""The fast route: each pair enters the model's tape where its fault does, and leaves when it can."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outlast import batches
from outlast.campaigns.graph.capture import Uncapturable, capture
from outlast.campaigns.graph.clean import Clean
from outlast.campaigns.graph.course import Course
from outlast.campaigns.graph.flow import Flow
from outlast.campaigns.graph.strikes import OutputStrikes, WeightStrikes
from outlast.campaigns.graph.tape import OperatorError, Value
from outlast.campaigns.outcomes import RAN_PLAINLY, UNUSED, Outcomes
from outlast.campaigns.pairs import Volley
from outlast.campaigns.subject import Indices, Subject
from outlast.evaluation.model_copy import ModelCopy
from outlast.evaluation.tensors import alike, memory_of
from outlast.faults.records import Target

_ROWS_CHECKED, _MOST_ROWS = 64, 8192


def rows_that_fit(row_bytes: int, memory: int) -> int:
    """The most rows in a block. The rest of the memory is for faulty values."""
    return max(1, min(memory // 4 // row_bytes, _MOST_ROWS))


@dataclass(frozen=True)
class _Block:
    """Some rows of the subject, and what the healthy model made of them."""

    rows: Indices
    subject: Subject
    clean: Clean
    outputs: Tensor
    reference: Any


class Graph:
    """A captured model, and what it computed on the block of rows that was last used."""

    def __init__(
        self, stand_in: ModelCopy, subject: Subject, watched: Sequence[tuple[str, str]], memory: int
    ) -> None:
        self._stand_in, self._subject = stand_in, subject
        self._tape = tape = capture(stand_in, subject, watched)
        self.row_bytes = tape.row_bytes + 1
        if self.row_bytes > memory // 2:
            reason = f"it computes {self.row_bytes:,} bytes for one input, too many to keep"
            raise Uncapturable(reason, self.row_bytes)
        self._course = Course(tape, subject, memory)
        views: dict[int, list[Value]] = defaultdict(list)
        for value in dict.fromkeys(value for step in tape.steps + tape.folded for value in step.inputs):
            if value.constant is not None and value.from_weights:
                views[memory_of(value.constant)].append(value)
        self._views = {name: views[memory] for name, memory in stand_in.memories.items()}
        self._strikes: dict[tuple[str, str], WeightStrikes | OutputStrikes] = {}
        self._block: _Block | None = None
        fitting = rows_that_fit(self.row_bytes, memory)
        self._check(np.arange(len(subject) if len(subject) <= fitting else min(fitting, _ROWS_CHECKED)))

    def outputs_on(self, rows: Indices) -> Tensor | None:
        """The healthy outputs on these rows, if they are at hand."""
        return self._block.outputs if self._block and np.array_equal(self._block.rows, rows) else None

    def run(self, rows: Indices, volleys: Sequence[Volley], outcomes: Outcomes) -> list[Volley]:
        """Fill in the outcomes of pairs on a block of rows, and return those that it cannot follow."""
        if not (declined := self._follow(rows, volleys, outcomes)):
            return []
        outcomes.record(torch.cat(declined), RAN_PLAINLY)
        return [volley.narrowed(outcomes.flags[volley.places] == RAN_PLAINLY) for volley in volleys]

    @torch.inference_mode()
    def _follow(self, rows: Indices, volleys: Sequence[Volley], outcomes: Outcomes) -> list[Tensor]:
        strikes = [self._strikes_on(volley.target) for volley in volleys]
        block = self._load(rows, min(each.start for each in strikes))

        def finish(ids: Tensor, rows: Tensor, outputs: Tensor) -> None:
            outcomes.record(ids, *block.subject.judge(outputs, batches.take(block.reference, rows), rows))

        flow = Flow(self._course, block.clean, finish)
        for volley, each in zip(volleys, strikes, strict=True):
            if each.start == len(self._tape.steps):
                outcomes.record(volley.pairs.ids, UNUSED)
            else:
                each.strike(flow, volley)
        flow.flush()
        return flow.declined

    def _strikes_on(self, target: Target) -> WeightStrikes | OutputStrikes:
        if (key := (target.site, target.name)) not in self._strikes:
            if target.site == "weight":
                self._strikes[key] = WeightStrikes(self._tape, self._views[target.name])
            else:
                self._strikes[key] = OutputStrikes(self._tape, self._stand_in.model, target)
        return self._strikes[key]

    def _load(self, rows: Indices, start: int) -> _Block:
        """A block that holds the healthy values from step `start` on."""
        if self._block is None or self.outputs_on(rows) is None or start < self._block.clean.start:
            self._block = None  # Freed first, so that two blocks are never held at once.
            subject = self._subject.take(rows)
            is_all = len(rows) == len(self._subject)  # Then it stays for every task, wherever that strikes.
            clean = Clean(self._tape, batches.tensors(subject.inputs), 0 if is_all else start)
            outputs = clean.whole(self._tape.output)
            self._block = _Block(rows, subject, clean, outputs, subject.reference(outputs))
        return self._block

    def _check(self, rows: Indices) -> None:
        """Hold the tape to the model, unwatched, on more rows than were recorded and in another order."""
        backwards = batches.each(
            lambda part: part[: min(len(rows), _ROWS_CHECKED)].flip(0), self._subject.inputs
        )
        try:
            with torch.inference_mode():
                outputs = self._load(rows, 0).outputs[:_ROWS_CHECKED]
        except OperatorError as error:
            raise Uncapturable(f"its recording fails on more rows: {error}", self.row_bytes) from error
        if not alike(outputs, self._subject.outputs(self._stand_in, backwards).flip(0)):
            reason = "its output changes when it is watched, or with the size or order of the batch"
            raise Uncapturable(reason, self.row_bytes)
