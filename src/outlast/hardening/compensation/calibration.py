"""The batches that a model is calibrated on."""

import math

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch

_MOST_BATCHES = 16
_TOKENS = {"input_ids", "attention_mask", "token_type_ids"}


def calibration_batches(model: nn.Module, inputs: Batch, most: int) -> list[Batch]:
    """Up to so many rows, evenly spread. A Hugging Face model's texts go by length, with little padding."""
    rows = batches.count(inputs)
    chosen = torch.linspace(0, rows - 1, min(rows, most), dtype=torch.float64).round().long()
    is_text = isinstance(inputs, dict) and "attention_mask" in inputs and inputs.keys() <= _TOKENS
    if trims := is_text and getattr(model, "main_input_name", None) == "input_ids":
        chosen = chosen[_lengths(inputs).cpu()[chosen].argsort(stable=True)]
    size = max(batches.batch_size(inputs), math.ceil(len(chosen) / _MOST_BATCHES))
    parts = [batches.take(inputs, chosen[each]) for each in batches.slices(len(chosen), size)]
    return [_trimmed(part) for part in parts] if trims else parts


def _lengths(texts: Batch) -> Tensor:
    """Up to each one's last token."""
    assert isinstance(texts, dict)
    mask = texts["attention_mask"] != 0
    return (mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1).clamp(min=1)


def _trimmed(texts: Batch) -> Batch:
    longest = int(_lengths(texts).max())
    trimmed: Batch = batches.each(lambda each: each[:, :longest], texts)
    return trimmed
