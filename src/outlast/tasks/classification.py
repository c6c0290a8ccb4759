"""The tasks that choose among classes. They differ in where the classes lie."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from outlast.batches import Batch
from outlast.errors import InputError
from outlast.tasks.classes import Classes
from outlast.tasks.padding import UNLABELLED
from outlast.tasks.task import Task

_MOST_PERPLEXED = 1e6  # More than any blind guess is. A bound keeps one overflow from swamping a mean.


@dataclass(frozen=True, kw_only=True)
class Classification(Classes):
    """One class to each row or position, scored by accuracy.

    Outputs are `[rows, classes]` or `[rows, positions, classes]`. A single score says yes or no. Targets are
    class numbers, one-hot rows or probabilities.

    Args:
        metric: Your own score: `f(outputs, targets) -> float`, where higher is better; a torchmetrics
            `Metric`; or "auroc", "f1" or "miou".
        probabilities: Whether the outputs are probabilities, and not logits. By default they are if the model
            ends in a softmax or a sigmoid.
        balanced: Whether all classes weigh alike. By default they do if one has two thirds of the targets,
            and always naming it would count as working.
        ignore_index: The target that stands for none.
        padded: Whether to leave out the positions that the inputs' `attention_mask` hides.

    >>> import outlast, torch
    >>> x = torch.tensor([[2.0, 1.0], [1.0, 2.0]])
    >>> outlast.evaluate(torch.nn.Identity(), (x, [0, 0]), outlast.Classification()).value
    0.5
    """

    def by_class(self, outputs: Tensor) -> Tensor:
        return outputs[:, None] if outputs.ndim == 1 else outputs

    def settled(self, outputs: Tensor, inputs: Batch, squashed: frozenset[str]) -> Self:
        if outputs.ndim > 3:
            raise InputError(
                "Classification reads [rows, classes] or [rows, positions, classes]; got "
                f"{list(outputs.shape)}. For class maps pass task=outlast.Segmentation()."
            )
        return super().settled(outputs, inputs, squashed)

    @property
    def changed_if(self) -> str:
        return "its highest-scoring class differs (at any position, if it has several)"

    @property
    def ranks_last_axis(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class MultiLabel(Classes):
    """Every output says yes or no by itself. The score is the share of those answers that are right.

    Targets are 0 or 1 for each output. The arguments are those of `Classification`.
    """

    def by_class(self, outputs: Tensor) -> Tensor:
        return outputs[..., None]

    def settled(self, outputs: Tensor, inputs: Batch, squashed: frozenset[str]) -> Self:
        self.require_clear_positions(outputs, inputs)
        return super().settled(outputs, inputs, squashed)

    @property
    def changed_if(self) -> str:
        return f"any output is on the other side of {0.5 if self.probabilities else 0}"


@dataclass(frozen=True, kw_only=True)
class Segmentation(Classes):
    """One class to each pixel, voxel or time step, scored by the share that are right.

    Outputs are `[rows, classes, ...]`, and targets `[rows, ...]`. Its arguments are `Classification`'s.
    """

    padded: bool = False

    def by_class(self, outputs: Tensor) -> Tensor:
        return outputs.movedim(1, -1)

    def settled(self, outputs: Tensor, inputs: Batch, squashed: frozenset[str]) -> Self:
        if outputs.ndim < 3:
            raise InputError(f"Segmentation reads [rows, classes, ...]; got {list(outputs.shape)}.")
        return super().settled(outputs, inputs, squashed)

    @property
    def changed_if(self) -> str:
        return "the highest-scoring class differs at any pixel"

    def _hint(self, outputs: Tensor) -> str:
        return "Give a class for each pixel of the outputs. If those are smaller, upsample them in the model."


@dataclass(frozen=True, kw_only=True)
class NextToken(Classes):
    """A causal language model's guess at each next token, scored by the share that are right.

    Outputs are `[rows, positions, tokens]`. Targets are the text itself, as Hugging Face's `labels` are, and
    are shifted here.

    Args:
        metric: As for `Classification`, or "perplexity". That is negated, so that higher is better, and
            stops at a million. With no labels it is that of the `input_ids`.
        last: Judge only the token that follows the whole prompt. Targets are then one token to a row.

    The other arguments are those of `Classification`.

    >>> import outlast, torch
    >>> undecided, text = torch.zeros(2, 3, 8), torch.tensor([[1, 2, 3], [4, 5, 6]])
    >>> task = outlast.NextToken(metric="perplexity")
    >>> round(outlast.evaluate(torch.nn.Identity(), (undecided, text), task).value, 3)
    -8.0
    """

    last: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.metric, str) and self.metric == "perplexity":
            vars(self)["metric"] = _negative_perplexity
        super().__post_init__()

    def by_class(self, outputs: Tensor) -> Tensor:
        return outputs

    def read(self, output: Any, inputs: Batch) -> Tensor:
        outputs: Tensor = Task.read(self, output, inputs)
        if outputs.ndim != 3:
            raise InputError(f"NextToken reads [rows, positions, tokens]; got {list(outputs.shape)}.")
        if not self.last:
            return super().read(outputs, inputs)
        if (padding := self.padding(inputs, outputs)) is None:
            return outputs[:, -1]
        last = (~padding * torch.arange(padding.shape[1], device=padding.device)).argmax(1)
        return outputs[torch.arange(len(outputs), device=last.device), last]

    def targets(self, inputs: Batch, outputs: Tensor, labels: Any) -> Tensor:
        if labels is None and self._is_perplexity:
            labels = inputs.get("input_ids") if isinstance(inputs, dict) else inputs
            if self.last or not isinstance(labels, Tensor) or labels.is_floating_point():
                raise InputError("Perplexity needs the tokens that follow. Pass them as the labels.")
        text = super().targets(inputs, outputs, labels)
        if labels is None or self.last:
            return text
        return self.without_padding(F.pad(text[:, 1:], (0, 1), value=UNLABELLED), inputs, outputs)

    def score(self, outputs: Tensor, targets: Tensor) -> float:
        return (_negative_perplexity if self._is_perplexity else super().score)(outputs, targets)

    def kept(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not self._is_perplexity:
            return outputs
        logits = self._logits(outputs).flatten(end_dim=-2)
        return F.cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets)

    @property
    def chance(self) -> float | None:
        return -_MOST_PERPLEXED if self._is_perplexity else None

    def score_name(self, labelled: bool) -> str:
        return "negative perplexity" if self._is_perplexity else super().score_name(labelled)

    @property
    def changed_if(self) -> str:
        return f"the most likely token after {'its last' if self.last else 'any'} unpadded position differs"

    @property
    def ranks_last_axis(self) -> bool:
        return True

    @property
    def _is_perplexity(self) -> bool:
        return self.metric is _negative_perplexity


def _negative_perplexity(losses: Tensor, targets: Tensor) -> float:
    """From each token's cross-entropy."""
    return -min(float(losses[targets != UNLABELLED].cpu().double().mean().exp()), _MOST_PERPLEXED)
