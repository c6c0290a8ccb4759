"""The route that works for every model: put one fault in, run all of it, take the fault out."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from outlast import calling
from outlast.campaigns.outcomes import UNUSED
from outlast.campaigns.pairs import Volley, hooked
from outlast.campaigns.subject import Subject
from outlast.campaigns.twin import Twin
from outlast.errors import InputError
from outlast.faults.outputs import OutputFaults

# Small outputs are judged many faults at a time, or judging would cost more than running.
_NUMBERS_JUDGED_AT_ONCE = 2**16


class _Healthy(NamedTuple):
    outputs: Tensor
    reference: Tensor


class Plain:
    """Judges each batch against the healthy model on that same batch, so its rows may affect one another.

    If they are known not to, the healthy `outputs` on the whole block can be given.
    """

    def __init__(self, twin: Twin, block: Subject, outputs: Tensor | None = None) -> None:
        self._twin, self._block, self._outputs = twin, block, outputs
        self._known: dict[bytes, _Healthy] = {}

    def run(self, volley: Volley) -> Tensor:
        """The flags of pairs on the block's rows."""
        judged, waiting, is_used = [], [], False
        for fault, own in volley.pairs.by_fault():
            healthy = self._healthy(own.rows)
            outputs, was_used = self._under(volley, fault, own.rows, healthy.outputs)
            is_used |= was_used
            waiting.append((outputs, healthy.reference, own.rows))
            if len(waiting) * outputs.numel() > _NUMBERS_JUDGED_AT_ONCE:
                judged.append(self._judge(waiting))
                waiting = []
        flags = torch.cat([*judged, self._judge(waiting)] if waiting else judged)
        # Rows other than those that were watched may take another path, so a change proves a use.
        return flags if is_used or flags.any() else flags | UNUSED

    def _judge(self, batches: list[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
        return self._block.flags(*map(torch.cat, zip(*batches, strict=True)))

    def _healthy(self, rows: Tensor) -> _Healthy:
        key = rows.cpu().numpy().tobytes()
        if key not in self._known:
            outputs = self._answer(rows) if self._outputs is None else self._outputs[rows]
            self._known[key] = _Healthy(outputs, self._block.reference(outputs, rows))
        return self._known[key]

    def _under(self, volley: Volley, fault: int, rows: Tensor, healthy: Tensor) -> tuple[Tensor, bool]:
        """The outputs under one fault, and whether the model was seen to use what it struck."""
        target = volley.target
        if volley.flaws:
            with volley.flaws.in_force(fault):  # Cloned, since the output may be a view of the weight.
                return self._faulty(rows, healthy).clone(), self._twin.reads(target.name)
        faults = OutputFaults(self._twin.model, replace(target, hits=target.hits[[fault]]))
        with hooked(faults):
            return self._faulty(rows, healthy), faults.calls > 0

    def _faulty(self, rows: Tensor, healthy: Tensor) -> Tensor:
        """The outputs. A row on which the fault makes the model raise an error gets no usable answer."""
        try:
            return self._answer(rows)
        except InputError, MemoryError, torch.OutOfMemoryError:
            raise
        except Exception:
            if len(rows) > 1:
                return torch.cat(list(map(self._faulty, rows.split(1), healthy.split(1), strict=True)))
            return healthy * torch.nan if healthy.is_floating_point() else ~healthy

    def _answer(self, rows: Tensor) -> Tensor:
        return self._twin.answer(calling.each(lambda part: part.index_select(0, rows), self._block.inputs))
