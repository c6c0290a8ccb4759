"""Inputs kept with the answers that the cluster gave them while it was healthy."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from outlast import calling
from outlast.answers import real_positions
from outlast.calling import Inputs
from outlast.errors import InputError
from outlast.faults.words import computable

FEWEST = 8
MOST_BYTES = 256 * 2**20
_LEVELS = 255
# Inputs are kept exactly if rounding them to bytes would move the answers by more of their spread.
_HARMLESS_ROUNDING, _SAMPLE = 0.05, slice(32)


@dataclass(frozen=True)
class Anchors:
    """Inputs as `low + step * codes`, a byte for each number, or as `codes` alone where `step` is empty."""

    codes: Inputs
    low: Inputs
    step: Inputs
    answers: Tensor

    @classmethod
    def record(cls, answer: Callable[[Inputs], Tensor], inputs: Inputs, most: int, seed: int) -> Anchors:
        """Keep up to `most` of the inputs, chosen at random."""
        first = calling.take(inputs, slice(1))
        affordable = MOST_BYTES // sum(each.nbytes for each in (*calling.tensors(first), answer(first)))
        if (size := min(most, calling.count(inputs), affordable)) < FEWEST:
            raise InputError(
                f"Healing needs at least {FEWEST} anchors, and a few thousand do best. There are "
                f"{calling.count(inputs)} inputs, {most} were asked for, and {affordable} fit in 256 MiB."
            )
        order = torch.randperm(calling.count(inputs), generator=torch.Generator().manual_seed(seed))
        chosen = calling.take(inputs, order[:size])
        low = calling.each(lambda x: x.amin(0) if x.is_floating_point() else x.new_empty(0), chosen)
        step = calling.each(lambda x, low: (x.amax(0) - low) / _LEVELS if low.numel() else low, chosen, low)
        codes = calling.each(_encode, chosen, low, step)
        # The answers are taken from the rounded inputs, so rounding adds no error to what is learnt.
        anchors = cls(codes, low, step, answer(calling.each(_decode, codes, low, step)))
        exact = answer(calling.take(chosen, _SAMPLE))
        moved = _typical_size(anchors.answers[_SAMPLE] - exact)
        if not moved <= _HARMLESS_ROUNDING * _typical_size(exact - exact.roll(1, 0)):
            nothing = calling.each(lambda x: x.new_empty(0), chosen)
            anchors = cls(chosen, nothing, nothing, answer(chosen))
        if not anchors.answers.isfinite().all():
            raise InputError("The model gives NaN or infinity already. Commission it while it is healthy.")
        return anchors

    def after(self, rows: int) -> Anchors:
        """All but the first few, in the same memory."""
        return replace(self, codes=calling.take(self.codes, slice(rows, None)), answers=self.answers[rows:])

    def real_answers(self) -> Tensor:
        """The answers in a type to compute with, and without any padding."""
        may_be_padded = self.answers.ndim == 3 and isinstance(self.codes, dict)  # Decoding all takes memory.
        real = real_positions(*self[:]) if may_be_padded else None
        return computable(self.answers if real is None else self.answers[real])

    def __len__(self) -> int:
        return len(self.answers)

    def __getitem__(self, rows: Tensor | slice) -> tuple[Inputs, Tensor]:
        return calling.each(_decode, calling.take(self.codes, rows), self.low, self.step), self.answers[rows]

    def going_round(self, start: int, count: int) -> tuple[Inputs, Tensor]:
        """`count` anchors from `start` on, where the first follows the last."""
        start %= len(self)
        stop = start + count
        return self[slice(start, stop) if stop <= len(self) else torch.arange(start, stop) % len(self)]


def _typical_size(rows: Tensor) -> Tensor:
    return rows.reshape(len(rows), -1).abs().mean(1).median()


def _encode(values: Tensor, low: Tensor, step: Tensor) -> Tensor:
    if not step.numel():
        return values
    return ((values - low) / step).nan_to_num(0).round().clamp(0, _LEVELS).to(torch.uint8)


def _decode(codes: Tensor, low: Tensor, step: Tensor) -> Tensor:
    return torch.addcmul(low, codes.to(step.dtype), step) if step.numel() else codes.clone()
