"""The route that works for every model: put one fault in, run all of it, take the fault out."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outlast import batches
from outlast.alarming import alarms
from outlast.campaigns.outcomes import ALARMED, RAISED, RAN_PLAINLY, UNUSED, Outcomes
from outlast.campaigns.pairs import FaultBatch, Pairs
from outlast.campaigns.strikes import in_force
from outlast.campaigns.workload import Workload
from outlast.errors import InputError, is_out_of_memory
from outlast.evaluation.model_copy import ModelCopy
from outlast.tasks.task import UnreadableError

# Small outputs are judged many faults at a time, or judging would cost more than running.
_NUMBERS_JUDGED_AT_ONCE = 2**16


class _Healthy(NamedTuple):
    outputs: Tensor
    reference: Any


class PlainRoute:
    """Judges each batch against the healthy model on that same batch, so its rows may affect one another.

    If they are known not to, the healthy `outputs` on the whole block can be given. Only a route that
    `listens` runs the model's detectors.
    """

    def __init__(self, model_copy: ModelCopy, block: Workload, outputs: Tensor | None, listens: bool) -> None:
        self._model_copy, self._block, self._outputs = model_copy, block, outputs
        self._known: dict[bytes, _Healthy] = {}
        self._listens, self._raised = listens, False

    def run(self, fault_batch: FaultBatch, outcomes: Outcomes) -> None:
        """Fill in the outcomes of pairs on the block's rows."""
        waiting, heard, is_used, self._raised = [], [], False, False
        for fault, own in fault_batch.pairs.by_fault():
            healthy = self._healthy(own.rows)
            outputs, alarmed, was_used = self._under(fault_batch, fault, own.rows, healthy.outputs)
            heard.append(alarmed)
            is_used |= was_used
            waiting.append((own, outputs, healthy.reference))
            if len(waiting) * outputs.numel() > _NUMBERS_JUDGED_AT_ONCE:
                self._judge(waiting, outcomes)
                waiting = []
        if waiting:
            self._judge(waiting, outcomes)
        if self._raised:  # If it was the machine that failed, as a GPU does for good, it fails here too.
            self._answer(own.rows)
        flags = outcomes.flags.view(-1)[ids := fault_batch.pairs.ids]
        # Rows other than those that were watched may take another path, so a change proves a use.
        outcomes.record(
            ids, flags | RAN_PLAINLY | RAISED * self._raised | UNUSED * (not (is_used or flags.any()))
        )
        outcomes.flags.view(-1)[ids[torch.cat(heard)]] |= ALARMED

    def _judge(self, waiting: list[tuple[Pairs, Tensor, Any]], outcomes: Outcomes) -> None:
        pairs, outputs, references = zip(*waiting, strict=True)
        ids, rows = torch.cat([each.ids for each in pairs]), torch.cat([each.rows for each in pairs])
        outcomes.record(ids, *self._block.judge(torch.cat(outputs), batches.concatenate(references), rows))

    def _healthy(self, rows: Tensor) -> _Healthy:
        key = rows.cpu().numpy().tobytes()
        if key not in self._known:
            try:
                outputs = self._answer(rows) if self._outputs is None else self._outputs[rows]
            except Exception as error:
                if isinstance(error, InputError) or is_out_of_memory(error):
                    raise
                raise InputError(
                    f"The healthy model fails on {len(rows)} of the rows alone: {error!r}. If it needs "
                    "them all at once, as on a graph, make them one row."
                ) from error
            self._known[key] = _Healthy(outputs, self._block.reference(outputs))
        return self._known[key]

    def _under(
        self, fault_batch: FaultBatch, fault: int, rows: Tensor, healthy: Tensor
    ) -> tuple[Tensor, Tensor, bool]:
        """The outputs and alarms under one fault, and whether the model was seen to use what it struck."""
        with in_force(fault_batch.strikes, fault) as hooks:
            outputs, alarmed = self._faulty(rows, healthy)
            outputs = outputs.clone()  # It may be a view of a weight.
        is_used = any(
            hook.was_met if hook else self._model_copy.reads(each.target.name)
            for hook, each in zip(hooks, fault_batch.strikes, strict=True)
        )
        return outputs, alarmed, is_used

    def _faulty(self, rows: Tensor, healthy: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the alarms. A row on which the model raises an error gets no usable answer."""
        with alarms(self._model_copy.model) if self._listens else nullcontext() as heard:
            outputs = self._attempt(rows)
        if outputs is None and len(rows) > 1:
            parts, alarmed = zip(
                *map(self._faulty, rows.split(1), healthy.split(1), strict=True), strict=True
            )
            return torch.cat(parts), torch.cat(alarmed)
        if outputs is None:
            outputs = healthy * torch.nan if healthy.is_floating_point() else ~healthy
        if heard is None:
            return outputs, torch.zeros_like(rows, dtype=torch.bool)
        fired = heard.ever.to(rows.device)
        return outputs, fired if len(fired) == len(rows) else fired.any().expand(len(rows))

    def _attempt(self, rows: Tensor) -> Tensor | None:
        try:
            return self._answer(rows)
        except Exception as error:
            if is_out_of_memory(error) or (
                isinstance(error, InputError) and not isinstance(error, UnreadableError)
            ):
                raise
        self._raised = True
        return None

    def _answer(self, rows: Tensor) -> Tensor:
        return self._block.outputs(self._model_copy, batches.take(self._block.inputs, rows))
