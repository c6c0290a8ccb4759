"""How good a model's outputs are: accuracy for whole-number targets, R² for real ones."""

import torch
from torch import Tensor

from outlast.errors import InputError
from outlast.layers import is_traced

# R² has no lower bound, and one overflowing output would otherwise swamp every mean and plot.
WORST_R2 = -1.0
HUGE = 1e19  # Its square overflows a float32. A flipped exponent gives such numbers.
UNLABELLED = -100  # PyTorch's mark for a position, such as padding, that cross-entropy leaves out.
TASKS = ("classification", "regression")


class Scorer:
    """Scores outputs against fixed targets. `healthy` is the undamaged model's output on the same rows.

    A non-finite output is always wrong. A classifier with one output is read as a probability if its
    healthy outputs all lie in [0, 1], and as a logit otherwise. `balanced` weighs all classes alike.
    `constant` is the score of the best answer that ignores the input.
    """

    def __init__(self, targets: Tensor, healthy: Tensor, balanced: bool = False) -> None:
        self.classifies = not targets.is_floating_point()
        self.name = "balanced " * balanced + "accuracy" if self.classifies else "R²"
        self.shape = healthy.shape
        self._binary = self.classifies and healthy.numel() == targets.numel()
        self._threshold = _threshold(healthy)
        per_class = self.classifies and not self._binary
        expected = healthy.shape[:-1] if per_class else healthy.shape
        if targets.squeeze().shape != torch.empty(expected, device="meta").squeeze().shape:
            raise InputError(
                f"Outputs of shape {tuple(healthy.shape)} do not fit targets of shape "
                f"{tuple(targets.shape)}. Classes must be whole numbers, and regression targets floats."
            )
        self._targets = targets.reshape(expected)
        if self.classifies:
            classes = healthy.shape[-1] if per_class else 2
            if not 0 <= targets.min() <= targets.max() < classes:
                raise InputError(
                    f"The model has {classes} classes, but the targets run from {int(targets.min())} to "
                    f"{int(targets.max())}. For regression, give the targets as floats."
                )
            counts = targets.flatten().bincount().double()
            self._weights = 1 / (counts[targets.flatten()] * counts.count_nonzero()) if balanced else None
            self.constant = float(1 / counts.count_nonzero() if balanced else counts.max() / counts.sum())
        else:
            self.constant = 0.0
            self._variance = float((self._targets.double() - self._targets.double().mean(0)).square().mean())
            if not self._variance:
                raise InputError("The targets are all the same, so there is nothing to score.")

    @classmethod
    def of_agreement(cls, healthy: Tensor, task: str) -> "Scorer":
        """Scores outputs against the healthy model's own answers."""
        if task == "regression":
            return cls(healthy, healthy)
        binary = healthy.ndim == 1 or healthy.shape[-1] == 1
        return cls((healthy > _threshold(healthy)).long() if binary else healthy.argmax(-1), healthy)

    def __call__(self, outputs: Tensor) -> Tensor:
        """One score for each set of outputs stacked on leading axes."""
        leading = outputs.shape[: outputs.ndim - len(self.shape)]
        if not self.classifies:
            error = (outputs.double() - self._targets).square().reshape(*leading, -1).mean(-1)
            return (1 - error / self._variance).nan_to_num(WORST_R2, neginf=WORST_R2).clamp(min=WORST_R2)
        if self._binary:
            right = ((outputs > self._threshold) == self._targets) & outputs.isfinite()
        else:
            right = outputs.max(-1).indices == self._targets
            right = right if surely_finite(outputs) else right & finite_rows(outputs)
        right = right.reshape(*leading, -1).double()
        return right.mean(-1) if self._weights is None else right @ self._weights


def task_of(targets: Tensor | None) -> str:
    """Real targets make a regression."""
    return "regression" if targets is not None and targets.is_floating_point() else "classification"


def are_probabilities(healthy: Tensor) -> bool:
    """Whether a classifier ends in a softmax or sigmoids, judging by its outputs."""
    return bool(((healthy >= 0) & (healthy <= 1)).all())


def _threshold(healthy: Tensor) -> float:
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
