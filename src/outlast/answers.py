"""Reading a model's outputs: where the classes lie, what is padding, and what is finite."""

import torch
from torch import Tensor

from outlast.calling import Inputs
from outlast.errors import InputError
from outlast.layers import is_traced

HUGE = 1e19  # Its square overflows a float32. A flipped exponent gives such numbers.
UNLABELLED = -100  # PyTorch's mark for a position, such as padding, that cross-entropy leaves out.


def class_axis(outputs: Tensor, labels: Tensor | None = None) -> int:
    """Where the scores of the classes lie: last, or on axis 1 of images, unless `labels` show otherwise."""
    usual, other = (1, -1) if outputs.ndim > 3 else (-1, 1)
    if labels is None or outputs.ndim < 3:
        return usual

    def fits(axis: int) -> bool:
        return without_ones(outputs.select(axis, 0).shape[1:]) == without_ones(labels.shape[1:])

    return other if fits(other) and not fits(usual) and outputs.shape[other] > 1 else usual


def real_positions(inputs: Inputs, outputs: Tensor) -> Tensor | None:
    """Which of the outputs `[rows, positions, width]` are no padding, if the inputs say that some are."""
    named = inputs if isinstance(inputs, dict) else {}
    mask = named.get("decoder_attention_mask" if "decoder_input_ids" in named else "attention_mask")
    return None if mask is None or outputs.ndim != 3 or outputs.shape[1:2] != mask.shape[1:] else mask != 0


def require_clear_positions(inputs: Inputs, outputs: Tensor) -> None:
    """Refuse yes-or-no or real outputs that may, or may not, belong to the positions of padded inputs."""
    real = real_positions(inputs, outputs[..., None])
    if real is not None and not real.all():
        raise InputError(
            f"Each output has {outputs.shape[1]} values, as many as the padded inputs have positions. If "
            "they are one to a position, return [rows, positions, 1]; if not, pad to another length."
        )


def unlabelled_where(hidden: Tensor, targets: Tensor) -> Tensor:
    """The targets, with none at the `hidden` positions if they have positions."""
    if targets.shape[:2] != hidden.shape:
        return targets
    hidden = hidden.reshape(*hidden.shape, *[1] * (targets.ndim - 2))
    return targets.masked_fill(hidden, torch.nan if targets.is_floating_point() else UNLABELLED)


def without_padding(targets: Tensor, inputs: Inputs, outputs: Tensor) -> Tensor:
    """The targets of these outputs, with none where the inputs are padding."""
    return targets if (real := real_positions(inputs, outputs)) is None else unlabelled_where(~real, targets)


def is_known(targets: Tensor) -> Tensor:
    """Where there is a target to meet."""
    return ~targets.isnan() if targets.is_floating_point() else targets != UNLABELLED


def are_probabilities(healthy: Tensor) -> bool:
    """Whether a classifier ends in a softmax or sigmoids, judging by its outputs."""
    return bool(((healthy >= 0) & (healthy <= 1)).all())


def threshold(healthy: Tensor) -> float:
    """Above this, an output that is an answer by itself says yes."""
    return 0.5 if are_probabilities(healthy) else 0.0


def leads(scores: Tensor) -> Tensor:
    """How far the highest score along the last axis is ahead of the next."""
    first, second = scores.topk(2).values.unbind(-1)
    return first - second


def finite_rows(outputs: Tensor) -> Tensor:
    """Whether every number along the last axis is finite."""
    return (outputs * 0).sum(-1) == 0  # Several times as fast as `isfinite().all(-1)`.


def surely_finite(values: Tensor) -> bool:
    """True only if all are finite, and their sum is not HUGE: a cheap way round handling the other cases."""
    return not is_traced() and abs(values.sum().item()) < HUGE


def without_ones(shape: torch.Size) -> list[int]:
    """The shape after `squeeze`."""
    return [size for size in shape if size != 1]
