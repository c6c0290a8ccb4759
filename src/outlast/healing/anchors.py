"""Inputs kept with the outputs that the cluster gave for them while it was healthy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from outlast import batches
from outlast.batches import Batch
from outlast.errors import InputError
from outlast.heads import finite_rows

FEWEST = 8
MOST_BYTES = 256 * 2**20
LEVELS = 255
# Inputs are kept exactly if rounding them to bytes would move the outputs by more of their spread.
_HARMLESS_ROUNDING, SAMPLE = 0.05, slice(32)


@dataclass(frozen=True)
class Anchors:
    """Inputs as `low + step * codes`, a byte for each number, or as `codes` alone where `step` is empty."""

    codes: Batch
    low: Batch
    step: Batch
    answers: Any

    @classmethod
    def record(cls, predict: Callable[[Batch], Any], inputs: Batch, order: Tensor, most: int) -> Anchors:
        """Keep up to `most` of the inputs: the first in this `order`."""
        first, rows = batches.take(inputs, slice(1)), len(order)
        row_bytes = sum(each.nbytes for part in (first, predict(first)) for each in batches.tensors(part))
        if (size := min(most, rows, MOST_BYTES // row_bytes)) < FEWEST:
            raise InputError(
                f"Healing needs at least {FEWEST} anchors, and a few thousand do best. There are {rows} "
                f"inputs, {most} were asked for, and {MOST_BYTES // row_bytes} fit in 256 MiB."
            )
        chosen = batches.take(inputs, order[:size])
        codes, low, step = as_bytes(chosen)
        # The outputs are taken from the rounded inputs, so rounding adds no error to what is learnt.
        anchors = cls(codes, low, step, predict(from_bytes(codes, low, step)))
        rounded, exact = batches.take(anchors.answers, SAMPLE), predict(batches.take(chosen, SAMPLE))
        if not are_near(rounded, exact, _HARMLESS_ROUNDING):
            nothing = batches.each(lambda x: x.new_empty(0), chosen)
            anchors = cls(chosen, nothing, nothing, predict(chosen))
        if not finite_rows(anchors.answers).all():
            raise InputError("The model gives NaN or infinity already. Commission it while it is healthy.")
        return anchors

    def after(self, rows: int) -> Anchors:
        """All but the first few, in the same memory."""
        rest = slice(rows, None)
        return replace(self, codes=batches.take(self.codes, rest), answers=batches.take(self.answers, rest))

    def __len__(self) -> int:
        return batches.count(self.answers)

    def __getitem__(self, rows: Tensor | slice) -> tuple[Batch, Any]:
        return from_bytes(batches.take(self.codes, rows), self.low, self.step), self.outputs(rows)

    def outputs(self, rows: Tensor | slice = slice(None)) -> Any:
        """The healthy outputs."""
        return batches.take(self.answers, rows)

    def going_round(self, start: int, count: int) -> tuple[Batch, Any]:
        """`count` anchors from `start` on, where the first follows the last."""
        start %= len(self)
        stop = start + count
        return self[slice(start, stop) if stop <= len(self) else torch.arange(start, stop) % len(self)]


def as_bytes(rows: Batch) -> tuple[Batch, Batch, Batch]:
    """Codes, and the `low` and `step` of each column. Whole numbers stay as they are."""
    low = batches.each(lambda x: x.amin(0) if x.is_floating_point() else x.new_empty(0), rows)
    step = batches.each(lambda x, low: (x.amax(0) - low) / LEVELS if low.numel() else low, rows, low)
    return batches.each(_encode, rows, low, step), low, step


def from_bytes(codes: Batch, low: Batch, step: Batch) -> Any:
    """The rows that codes stand for."""
    return batches.each(_decode, codes, low, step)


def are_near(rounded: Any, exact: Any, share: float) -> bool:
    """Whether rows have typically moved by no more than this share of the distance between two of them."""

    def typical_size(rows: Tensor) -> Tensor:
        return rows.reshape(len(rows), -1).abs().mean(1).median()

    pairs = zip(batches.tensors(rounded), batches.tensors(exact), strict=True)
    return all(typical_size(ours - own) <= share * typical_size(own - own.roll(1, 0)) for ours, own in pairs)


def _encode(values: Tensor, low: Tensor, step: Tensor) -> Tensor:
    if not step.numel():
        return values
    return ((values - low) / step).nan_to_num(0).round().clamp(0, LEVELS).to(torch.uint8)


def _decode(codes: Tensor, low: Tensor, step: Tensor) -> Tensor:
    return torch.addcmul(low, codes.to(step.dtype), step) if step.numel() else codes.clone()
