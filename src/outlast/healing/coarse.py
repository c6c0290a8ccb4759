"""Anchors of a few bits to a number. Many rough ones hold a network better than a few exact ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from outlast import batches
from outlast.batches import Batch
from outlast.healing.anchors import LEVELS, SAMPLE, Anchors, are_near, as_bytes, from_bytes
from outlast.healing.checkpoints import bytes_in
from outlast.healing.packing import packed, unpacked

_STILL_ALIKE = 0.5  # Rounding may move an answer by this share of the distance between two inputs' answers.


@dataclass(frozen=True)
class Coarse(Anchors):
    """Codes of so many `bits`, packed. The answers are bytes too, unless `answer_step` is empty."""

    bits: int
    answer_low: Batch
    answer_step: Batch

    @classmethod
    def fitting(
        cls,
        room: int,
        fine: Anchors,
        predict: Callable[[Batch], Any],
        is_harmless: Callable[[Any, Any], bool],
    ) -> Coarse:
        """As many of the `fine` anchors as `room` bytes hold, and no coarser than that takes.

        `is_harmless` says whether rounded outputs can stand for exact ones.
        """
        best = cls._of(fine, 8, predict, is_harmless)
        for bits in (4, 2, 1):
            if best.bytes_for(len(best)) <= room:
                break
            coarser = cls._of(fine, bits, predict, is_harmless)
            if not are_near(coarser.outputs(SAMPLE), fine.outputs(SAMPLE), _STILL_ALIKE):
                break
            best = coarser
        fixed = best.bytes_for(0)
        rows = slice(max(room - fixed, 0) // (best.bytes_for(1) - fixed))
        codes, answers = (
            batches.each(lambda x: x[rows].clone(), each) for each in (best.codes, best.answers)
        )
        return replace(best, codes=codes, answers=answers)

    @classmethod
    def _of(
        cls,
        fine: Anchors,
        bits: int,
        predict: Callable[[Batch], Any],
        is_harmless: Callable[[Any, Any], bool],
    ) -> Coarse:
        stride = LEVELS // (2**bits - 1)
        codes = batches.each(
            lambda x, step: (x / stride).round() if step.numel() else x, fine.codes, fine.step
        )
        step = batches.each(lambda step: step * stride, fine.step)
        answers = fine.answers if bits == 8 else predict(from_bytes(codes, fine.low, step))
        if not is_harmless(from_bytes(*(kept := as_bytes(answers))), answers):
            nothing = batches.each(lambda x: x.new_empty(0), answers)
            kept = answers, nothing, nothing
        codes = batches.each(
            lambda x, step: packed(x.reshape(len(x), -1), bits) if step.numel() else x, codes, step
        )
        return cls(codes, fine.low, step, kept[0], bits, *kept[1:])

    def bytes_for(self, count: int) -> int:
        """The memory that so many of them take."""
        row = bytes_in([batches.take(each, slice(1)) for each in (self.codes, self.answers)])
        return count * row + bytes_in([self.low, self.step, self.answer_low, self.answer_step])

    def __getitem__(self, rows: Tensor | slice) -> tuple[Batch, Any]:
        def spread_out(words: Tensor, step: Tensor) -> Tensor:
            return (
                unpacked(words, self.bits, step.numel()).reshape(-1, *step.shape) if step.numel() else words
            )

        codes = batches.each(spread_out, batches.take(self.codes, rows), self.step)
        return from_bytes(codes, self.low, self.step), self.outputs(rows)

    def outputs(self, rows: Tensor | slice = slice(None)) -> Any:
        return from_bytes(batches.take(self.answers, rows), self.answer_low, self.answer_step)
