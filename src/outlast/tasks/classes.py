"""What all tasks that choose among classes do alike."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from outlast.batches import Batch
from outlast.errors import InputError
from outlast.heads import finite_along
from outlast.tasks.class_metrics import NamedMetric, torchmetrics_value
from outlast.tasks.metrics import is_from_torchmetrics
from outlast.tasks.padding import UNLABELLED, Padded
from outlast.tasks.task import DROP, any_in_row, by_row, require_fit

_NO_CLASS = -1  # The answer of scores that are not finite.
_LOPSIDED = 2 / 3
# Softened probabilities keep the ranking of the losing classes, which is most of what an output knows.
_TEMPERATURE = 4.0


@dataclass(frozen=True, kw_only=True)
class Classes(Padded):
    """Each answer is the class with the highest score. A lone score says yes or no."""

    probabilities: bool | None = None
    balanced: bool | None = None
    ignore_index: int = UNLABELLED
    # Each class's share of the score for one target. The last entry is for a missing target.
    _weights: Tensor = field(init=False, repr=False, compare=False, default=torch.tensor([1.0, 0.0]))

    def __post_init__(self) -> None:
        if isinstance(self.metric, str):
            vars(self)["metric"] = NamedMetric(self.metric)
        super().__post_init__()

    @abstractmethod
    def by_class(self, outputs: Tensor) -> Tensor:
        """A view with the scores that make one answer along the last axis."""

    def scores(self, outputs: Tensor) -> Tensor:
        """`by_class`, with a score for no beside each lone one for yes."""
        if (scores := self.by_class(outputs)).shape[-1] > 1:
            return scores
        return torch.cat([1 - scores if self.probabilities else torch.zeros_like(scores), scores], -1)

    def settled(self, outputs: Tensor, inputs: Batch, squashed: frozenset[str]) -> Self:
        if not outputs.is_floating_point():
            raise InputError(
                f"{self} reads scores, and the model gives whole numbers. Return the scores, or pass a task "
                "of your own that compares the outputs."
            )
        if self.probabilities is not None:
            return self
        is_lone = self.by_class(outputs).shape[-1] == 1  # Only then does the answer depend on it.
        if is_lone and not squashed and 0 <= outputs.min() <= outputs.max() <= 1:
            raise InputError(
                "The outputs lie between 0 and 1, but the model does not end in a sigmoid. Say what they "
                f"are: task=outlast.{self}(probabilities=True), or False for logits."
            )
        return self.replaced(probabilities=bool(squashed))

    def answers(self, outputs: Tensor) -> Tensor:
        scores = self.scores(outputs)
        return scores.max(-1).indices.where(finite_along(scores), _NO_CLASS)

    def changed(self, healthy: Tensor, faulty: Tensor) -> Tensor:
        return any_in_row(healthy != faulty)

    def targets(self, inputs: Batch, outputs: Tensor, labels: Any) -> Tensor:
        classes = self.answers(outputs) if labels is None else self.checked(labels, outputs)
        return self.without_padding(classes, inputs, outputs)

    def checked(self, labels: Any, outputs: Tensor) -> Tensor:
        """A class for each answer, from whole numbers or from a probability for each class."""
        scores = self.by_class(outputs)
        if isinstance(labels, Tensor) and scores.shape[-1] > 1 and labels.shape[1:] == outputs.shape[1:]:
            chances = self.by_class(labels)
            if chances.min() < 0 or ((chances.sum(-1) - 1).abs() > 0.01).any():
                raise InputError(
                    "Targets in the shape of the outputs must be one-hot, or sum to 1. For several labels to "
                    "a row pass task=outlast.MultiLabel(), and for real values outlast.Regression()."
                )
            labels = chances.argmax(-1).where(finite_along(chances), self.ignore_index)
        labels = require_fit(labels, scores.shape[1:-1], self._hint(outputs))
        classes, known = max(scores.shape[-1], 2), (labels != self.ignore_index) & ~labels.isnan()
        if (wrong := known & ((labels < 0) | (labels >= classes) | (labels % 1 != 0))).any():
            raise InputError(
                f"The model has {classes} classes, numbered from 0, but a target is {labels[wrong][0]:g}. "
                "For real values pass task=outlast.Regression(); to leave a class out, "
                f"{self}(ignore_index=...)."
            )
        return torch.where(known, labels, UNLABELLED).long()

    def fitted(self, targets: Tensor, answers: Tensor | None = None, drop: float = DROP) -> Self:
        known = targets != UNLABELLED
        counts, balanced = targets[known].bincount(minlength=2).float(), self.balanced
        commonest = float(counts.max() / counts.sum())
        if balanced is None and answers is not None and _LOPSIDED <= commonest < 1:
            floor = float((answers == targets)[known].float().mean()) - drop
            balanced = commonest >= floor - 1e-6 or None  # A tie counts as working, whatever the rounding.
        totals = counts * counts.count_nonzero() if balanced else counts.sum()[None]
        weights = len(targets) / totals.where(totals > 0, totals.max().clamp(min=1))
        return self.replaced(balanced=balanced, _weights=F.pad(weights, (0, 1)))

    def needs_answers(self, targets: Tensor) -> bool:
        return self.balanced is None and self.fitted(targets).constant_score(targets) >= _LOPSIDED - 1e-6

    def errors(self, answers: Tensor, targets: Tensor) -> Tensor:
        return by_row((answers != targets) * self._weights_of(targets))

    def stakes(self, targets: Tensor) -> Tensor:
        return by_row(self._weights_of(targets))

    def rarity(self, targets: Tensor) -> Tensor:
        if not self.balanced:
            return super().rarity(targets)
        known = by_row((targets != UNLABELLED).float())
        return self.stakes(targets) * known.mean() / known.clamp(min=1)

    def regret(self, outputs: Tensor, healthy: Tensor, targets: Tensor) -> Tensor:
        """It takes the healthy probabilities for the truth: an answer that was in doubt loses little."""
        belief, answers = self._logits(healthy).softmax(-1), self.answers(outputs)
        chosen = belief.gather(-1, answers.clamp(min=0)[..., None])[..., 0] * (answers != _NO_CLASS)
        lost = (answers != targets).float() if self.balanced else belief.amax(-1) - chosen
        return by_row(lost * self._weights_of(targets))

    def constant_score(self, targets: Tensor) -> float:
        known = targets != UNLABELLED
        shares = targets[known].cpu().bincount(self._weights_of(targets)[known].cpu().double(), minlength=1)
        return float(shares.max()) / len(targets)

    def score(self, outputs: Tensor, targets: Tensor) -> float:
        if isinstance(self.metric, NamedMetric):
            return self.metric(self._logits(outputs), targets)
        if is_from_torchmetrics(self.metric):
            return torchmetrics_value(self.metric, self._logits(outputs), targets)
        if self.metric is not None:
            targets = targets.where(targets != UNLABELLED, self.ignore_index)
        return super().score(outputs, targets)

    def score_name(self, labelled: bool) -> str:
        return "balanced " * bool(self.balanced and self.metric is None) + super().score_name(labelled)

    @property
    def reads_labels(self) -> bool:
        return True

    @property
    def imitates(self) -> bool:
        """Labels would undo the model's own trade of false alarms for finds of a rare class."""
        return bool(self.balanced)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = self._logits(outputs)
        losses = F.cross_entropy(logits.flatten(end_dim=-2), targets.flatten(), reduction="none")
        return by_row(losses.view_as(targets) * self._weights_of(targets))

    def divergence(self, outputs: Tensor, healthy: Tensor) -> Tensor:
        return self._divergence(self._softened(outputs), self._softened(healthy))

    def imitation_loss(self, outputs: Tensor, healthy: Tensor) -> Tensor:
        """Not softened: a network under faults has no capacity to spare for the losing classes."""
        found, wanted = (self._logits(each).log_softmax(-1) for each in (outputs, healthy))
        return self._divergence(found, wanted) / _TEMPERATURE**2

    def spread(self, healthy: Tensor) -> float:
        wanted = self._softened(healthy)
        is_real = self.by_class(healthy).any(-1, keepdim=True)  # Padding reads as 0.
        average = (wanted.exp() * is_real).sum(0) / is_real.sum(0).clamp(min=1)
        return float(self._divergence(average.clamp(min=1e-30).log().where(is_real, wanted), wanted).mean())

    def activations(self, outputs: Tensor, targets: Tensor | None = None) -> Tensor:
        scores = self.by_class(outputs)
        if targets is not None:
            ideal = (targets[..., None] == torch.arange(max(scores.shape[-1], 2)).to(targets)).to(scores)
            return ideal.where(targets[..., None] != UNLABELLED, torch.nan)[..., -scores.shape[-1] :]
        return scores if self.probabilities else self.scores(outputs).softmax(-1)[..., -scores.shape[-1] :]

    def _logits(self, outputs: Tensor) -> Tensor:
        scores = self.scores(outputs.to(torch.promote_types(outputs.dtype, torch.float32)))
        return (scores.clamp(min=0) + 1e-12).log() if self.probabilities else scores

    def _softened(self, outputs: Tensor) -> Tensor:
        return (self._logits(outputs) / _TEMPERATURE).log_softmax(-1)

    def _divergence(self, found: Tensor, wanted: Tensor) -> Tensor:
        weights = self._weights_of(wanted.argmax(-1)) if self.balanced else self._weights[0]
        return by_row((wanted.exp() * (wanted - found)).sum(-1) * weights) * _TEMPERATURE**2

    def _weights_of(self, targets: Tensor) -> Tensor:
        return self._weights.to(targets.device)[targets.clamp(-1, len(self._weights) - 2)]

    def _hint(self, outputs: Tensor) -> str:
        return (
            f"Give a class for each answer. Of rows {list(outputs.shape[1:])}, task=outlast.Segmentation() "
            "reads the first axis as classes, and Classification() the last."
        )
