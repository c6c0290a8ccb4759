"""How good a model's outputs are: accuracy for whole-number targets, R² for real ones."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from outlast.answers import (
    class_axis,
    finite_rows,
    is_known,
    require_clear_positions,
    surely_finite,
    threshold,
    without_ones,
    without_padding,
)
from outlast.calling import Inputs
from outlast.errors import InputError
from outlast.units import least_variances, variances

# R² has no lower bound, and one overflowing output would otherwise swamp every mean and plot.
WORST_R2 = -1.0
TASKS = ("classification", "regression", "multilabel")
# A loss of accuracy that matters, and the disagreement that goes with it: many changed answers were in doubt.
DROP, DISAGREEMENT = 0.05, 0.12


class Scorer:
    """Scores outputs against fixed targets. `healthy` is the undamaged model's output on the same rows.

    A non-finite output is always wrong. A classifier with one output is read as a probability if its
    healthy outputs all lie in [0, 1], and as a logit otherwise. `balanced` weighs all classes alike.
    `constant` is the score of the best answer that ignores the input. Targets that are UNLABELLED or NaN
    are left out. `least` holds a regression's `least_variances`.
    """

    def __init__(
        self, targets: Tensor, healthy: Tensor, balanced: bool = False, least: Tensor | None = None
    ) -> None:
        self.classifies, self.balanced = not targets.is_floating_point(), balanced
        self.name = "balanced " * balanced + "accuracy" if self.classifies else "R²"
        self.shape = healthy.shape
        self._binary = self.classifies and healthy.numel() == targets.numel()
        self._axis = class_axis(healthy, targets) % healthy.ndim - healthy.ndim
        per_class = self.classifies and not self._binary
        expected = healthy.select(self._axis, 0).shape if per_class else healthy.shape
        if without_ones(targets.shape) != without_ones(expected):
            raise InputError(
                f"Outputs of shape {tuple(healthy.shape)} do not fit targets of shape "
                f"{tuple(targets.shape)}. Classes must be whole numbers, and regression targets floats."
            )
        self._targets = targets = targets.reshape(expected)
        known = is_known(targets)
        if not known.any():
            raise InputError("Every position is padding or has no label, so there is nothing to score.")
        self._unknown = None if known.all() else ~known
        if self.classifies:
            labels, classes = targets[known], healthy.shape[self._axis] if per_class else 2
            if not 0 <= labels.min() <= labels.max() < classes:
                raise InputError(
                    f"The model has {classes} classes, but the targets run from {int(labels.min())} to "
                    f"{int(labels.max())}. For regression, give the targets as floats."
                )
            counts = labels.bincount().double()
            self.constant = float(1 / counts.count_nonzero() if balanced else counts.max() / counts.sum())
            self._threshold = threshold(healthy[known]) if self._binary else 0.0
            self._weights = shares(targets, balanced)
        else:
            self.constant = 0.0
            self._variances = variances(targets, least)
            self._spreads = self._errors(targets.double().nanmean(0)).sum(-1)

    @classmethod
    def telling(cls, targets: Tensor, healthy: Tensor, drop: float, least: Tensor | None = None) -> Scorer:
        """Accuracy is balanced where a wreck that always names the commonest class loses under `drop`."""
        plain = cls(targets, healthy, least=least)
        if plain.classifies and plain.constant >= float(plain(healthy)) - drop:
            balanced = cls(targets, healthy, balanced=True)
            if balanced.constant < float(balanced(healthy)) - drop:
                return balanced
        return plain

    def __call__(self, outputs: Tensor) -> Tensor:
        """One score for each set of outputs stacked on leading axes."""
        if not self.classifies:
            fit = 1 - self._errors(outputs).sum((-2, -1)) / self._spreads.sum()
            return fit.nan_to_num(WORST_R2, neginf=WORST_R2).clamp(min=WORST_R2)
        right = self._right(outputs).flatten(-self._targets.ndim)
        is_even = not self.balanced and self._unknown is None
        return right.mean(-1) if is_even else right @ self._weights.flatten()

    @cached_property
    def rows(self) -> float:
        """How many rows of equal weight its rows are worth."""
        if not self.classifies or (not self.balanced and self._unknown is None):
            return len(self._targets)
        return float(1 / self._by_row(self._weights).square().sum())

    def variance(self, outputs: Tensor, score: float) -> float:
        """What the `score` of one set of outputs owes to the choice of rows."""
        if not self.classifies:
            if score == WORST_R2:
                return 0.0
            # R² is one minus a ratio of two means over the rows; this is the delta method's variance.
            excess = self._errors(outputs).sum(-1) - (1 - score) * self._spreads
            return float((excess / self._spreads.mean()).var()) / self.rows
        binomial = max(score * (1 - score), 0) / self.rows
        if not self.balanced:
            return binomial
        # A rare class that is often missed makes the score less sure than that.
        right, labels = self._right(outputs).flatten(), self._targets.flatten().clamp(min=0)
        weights = self._weights.flatten()
        recalls = (labels.bincount(weights * right) / labels.bincount(weights)).nan_to_num()
        return max(binomial, float(self._by_row(weights * (right - recalls[labels])).square().sum()))

    def _right(self, outputs: Tensor) -> Tensor:
        if self._binary:
            return (((outputs > self._threshold) == self._targets) & outputs.isfinite()).double()
        right = outputs.max(self._axis).indices == self._targets
        return (
            right if surely_finite(outputs) else right & finite_rows(outputs.movedim(self._axis, -1))
        ).double()

    def _errors(self, outputs: Tensor) -> Tensor:
        """Squared errors in units of their outputs' variances, as `[..., rows, errors]`."""
        errors = (outputs.double() - self._targets).square_().div_(self._variances)
        errors = errors if self._unknown is None else errors.masked_fill_(self._unknown, 0)
        return errors.reshape(*errors.shape[: errors.ndim - len(self.shape) + 1], -1)

    def _by_row(self, values: Tensor) -> Tensor:
        return values.reshape(len(self._targets), -1).sum(1)


@dataclass(frozen=True)
class Reading:
    """What a model's outputs say: their `task`, and the `axis` of their classes.

    It is `balanced` if the classes weigh alike. Until it is `confirmed` by labels, a classification may have
    several labels to a row. A regression's outputs may have `least_variances`.
    """

    task: str = "classification"
    axis: int = -1
    balanced: bool = False
    confirmed: bool = True
    least_variances: Tensor | None = None

    @classmethod
    def of(cls, outputs: Tensor, targets: Tensor | None, task: str | None = None) -> Reading:
        """From the outputs on any few rows. `task` is for when there are no targets to show it."""
        if targets is None:
            return cls(task or "classification", class_axis(outputs), confirmed=False)
        if targets.is_floating_point():
            return cls("regression")
        if targets[0].numel() == outputs[0].numel():
            return cls("multilabel" if outputs[0].numel() > 1 else "classification")
        return cls("classification", class_axis(outputs, targets))

    def with_units(
        self, model: nn.Module, inputs: Inputs, labels: Tensor | None, healthy: Tensor | None = None
    ) -> Reading:
        """The same, having looked at how a regression's outputs are to be weighed."""
        if self.task != "regression":
            return self
        return replace(self, least_variances=least_variances(model, inputs, labels, healthy))

    def says_yes_or_no(self, outputs: Tensor) -> bool:
        """Whether each of a classifier's outputs is an answer by itself."""
        return self.task == "multilabel" or outputs.ndim == 1 or outputs.shape[self.axis] == 1

    def by_answer(self, outputs: Tensor) -> Tensor:
        """A classifier's outputs, with those that make one answer along the last axis."""
        return outputs[..., None] if self.says_yes_or_no(outputs) else outputs.movedim(self.axis, -1)

    def targets(self, inputs: Inputs, outputs: Tensor, labels: Tensor | None = None) -> Tensor:
        """The `labels`, or else what the healthy `outputs` answer, with none where the inputs are padding."""
        if self.task != "classification":
            require_clear_positions(inputs, outputs)
        if labels is not None:
            return without_padding(labels, inputs, outputs)
        if self.task == "regression":
            answers = outputs
        elif self.says_yes_or_no(outputs):
            answers = (outputs > threshold(outputs)).long()
        else:
            answers = outputs.argmax(self.axis)
        return without_padding(answers, inputs, outputs)

    def scorer(self, inputs: Inputs, healthy: Tensor, labels: Tensor | None = None) -> Scorer:
        """Scores against the `labels`, or else by agreement with the healthy model."""
        return Scorer(self.targets(inputs, healthy, labels), healthy, self.balanced, self.least_variances)


def shares(labels: Tensor, balanced: bool) -> Tensor:
    """Each label's share of the accuracy. `balanced` gives all classes the same in total."""
    known = is_known(labels)
    if not balanced:
        return known.double() / known.sum()
    counts = labels[known].bincount().double()
    return torch.where(known, 1 / (counts[labels.clamp(min=0)] * counts.count_nonzero()), 0)


def task_of(targets: Tensor | None) -> str:
    """Real targets make a regression."""
    return "regression" if targets is not None and targets.is_floating_point() else "classification"
