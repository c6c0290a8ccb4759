"""Padded positions, which inputs mark as Hugging Face's do, and targets that are missing."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outlast.batches import Batch
from outlast.errors import InputError
from outlast.tasks.task import Task

UNLABELLED = -100  # PyTorch's mark for a class that is not known. Among floats it is NaN.


@dataclass(frozen=True, kw_only=True)
class Padded(Task):
    """A task whose outputs may be `[rows, positions, width]`. Padded positions read as 0, with no target."""

    padded: bool = True

    def mask(self, inputs: Batch) -> Tensor | None:
        """The inputs' mask for the positions of the outputs: the decoder's, if there is a decoder."""
        if not (self.padded and isinstance(inputs, dict)):
            return None
        return inputs.get("decoder_attention_mask" if "decoder_input_ids" in inputs else "attention_mask")

    def padding(self, inputs: Batch, outputs: Tensor) -> Tensor | None:
        """`[rows, positions]`: where the outputs are padding, if any can be."""
        if outputs.ndim != 3 or (mask := self.mask(inputs)) is None:
            return None
        if mask.shape[1:] != outputs.shape[1:2]:
            raise InputError(
                f"The attention mask has {mask.shape[-1]} positions, and the outputs {outputs.shape[1]}. "
                f"To judge them all, pass task=outlast.{self}(padded=False)."
            )
        return mask == 0

    def read(self, output: Any, inputs: Batch) -> Tensor:
        outputs: Tensor = super().read(output, inputs)
        padding = self.padding(inputs, outputs)
        return outputs if padding is None else outputs.masked_fill(padding[..., None], 0)

    def without_padding(self, targets: Tensor, inputs: Batch, outputs: Tensor) -> Tensor:
        """The targets, with none at the padded positions."""
        if (padding := self.padding(inputs, outputs)) is None:
            return targets
        missing = torch.nan if targets.is_floating_point() else UNLABELLED
        return targets.masked_fill(padding if targets.ndim == 2 else padding[..., None], missing)

    def require_clear_positions(self, outputs: Tensor, inputs: Batch) -> None:
        """Refuse outputs that may, or may not, be one to a position."""
        mask = self.mask(inputs)
        if mask is not None and mask.shape[1:] == outputs.shape[1:] and not mask.all():
            raise InputError(
                f"Each output has {outputs.shape[1]} values, as many as the padded inputs have positions. If "
                "they are one to a position, return [rows, positions, 1]; if not, pass "
                f"task=outlast.{self}(padded=False)."
            )
