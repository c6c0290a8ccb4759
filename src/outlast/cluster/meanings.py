"""What a model's outputs stand for, and so how far apart two of them are. Results have a number per row."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from outlast.answers import are_probabilities, leads
from outlast.errors import InputError, require_choice
from outlast.scores import TASKS
from outlast.training.losses import as_outputs

# Softened probabilities keep the ranking of the losing classes, which is most of what an anchor knows.
_TEMPERATURE = 4.0
_BEYOND_DOUBT = 5 * _TEMPERATURE  # A lead in logits at which even the softened answer hardly moves.
_RULED_OUT = -1000.0  # Logits this low mask a class, and would swamp an average.


class Meaning(ABC):
    """A way to read outputs `[..., width]`."""

    @abstractmethod
    def distance(self, outputs: Tensor, reference: Tensor) -> Tensor:
        """A smooth loss that is 0 where the outputs say what the reference says."""

    @abstractmethod
    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The loss against true labels, on a scale like that of `distance`. NaN stands for no label."""

    @abstractmethod
    def score_lost(self, outputs: Tensor, reference: Tensor) -> Tensor:
        """The accuracy or R² given up by answering `outputs`, if the reference is to be believed."""

    @abstractmethod
    def activations(self, outputs: Tensor) -> Tensor:
        """The outputs on the scale of their targets."""

    def average(self, reference: Tensor) -> Tensor:
        """The mean answer over the rows."""
        return reference.mean(0)

    def ignorance(self, reference: Tensor) -> float:
        """The distance of always giving the reference's average answer."""
        return float(self.distance(self.average(reference), reference).mean())


class Values(Meaning):
    """Regression. Errors count against the outputs' `variances`, so that no unit matters."""

    def __init__(self, variances: Tensor | None = None) -> None:
        self._gains = None if variances is None else variances.rsqrt().float()

    def distance(self, outputs: Tensor, reference: Tensor) -> Tensor:
        errors, gains = outputs - reference, self._gains
        if gains is not None and gains.ndim and len(gains) != errors.shape[-gains.ndim]:
            gains = gains.min()  # They belonged to positions, of which this batch has another number.
        return (errors if gains is None else errors * gains).square().mean(-1)

    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        labels = labels.reshape(outputs.shape)
        return self.distance(outputs, torch.where(labels.isfinite(), labels, outputs.detach()))

    def score_lost(self, outputs: Tensor, reference: Tensor) -> Tensor:
        variance = self.distance(reference.mean(0), reference).mean().clamp(min=1e-30)
        return (self.distance(outputs, reference) / variance).nan_to_num(torch.inf)

    def activations(self, outputs: Tensor) -> Tensor:
        return outputs


class Logits(Meaning):
    """Class scores before the softmax. A lone score is the log-odds of class 1."""

    def logits(self, outputs: Tensor) -> Tensor:
        """One logit for each class."""
        return F.pad(outputs, (1, 0)) if outputs.shape[-1] == 1 else outputs

    def average(self, reference: Tensor) -> Tensor:
        if not (is_ruled_out := reference <= _RULED_OUT).any():
            return reference.mean(0)
        return reference.masked_fill(is_ruled_out, torch.nan).nanmean(0).nan_to_num(_RULED_OUT)

    def distance(self, outputs: Tensor, reference: Tensor) -> Tensor:
        found, wanted = ((self.logits(each) / _TEMPERATURE).log_softmax(-1) for each in (outputs, reference))
        return (wanted.exp() * (wanted - found)).sum(-1)

    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        logits = self.logits(outputs)
        if outputs.shape[-1] == 1 and labels.numel() == outputs.numel():
            labels = torch.stack([1 - labels.flatten(), labels.flatten()], -1)
        return (
            -(as_outputs(labels, logits.shape).nan_to_num(0) * logits.log_softmax(-1)).sum(-1)
            / _TEMPERATURE**2
        )

    def score_lost(self, outputs: Tensor, reference: Tensor) -> Tensor:
        logits, belief = self.logits(outputs), self.logits(reference).softmax(-1)
        chosen = belief.gather(-1, logits.argmax(-1, keepdim=True))[..., 0]
        return belief.amax(-1) - chosen * logits.isfinite().all(-1)

    def activations(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() if outputs.shape[-1] == 1 else outputs.softmax(-1)


class Probabilities(Logits):
    """Class scores after a softmax or sigmoids."""

    def logits(self, outputs: Tensor) -> Tensor:
        if outputs.shape[-1] == 1:
            return super().logits(outputs.logit(1e-7))
        return outputs.clamp(min=1e-30).log()

    def activations(self, outputs: Tensor) -> Tensor:
        return outputs


class Labels(Meaning):
    """Outputs that each say yes or no by themselves."""

    def __init__(self, each: Logits) -> None:
        self._each = each

    def average(self, reference: Tensor) -> Tensor:
        return self._each.average(reference)

    def distance(self, outputs: Tensor, reference: Tensor) -> Tensor:
        return self._each.distance(outputs[..., None], reference[..., None]).mean(-1)

    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self._each.label_loss(outputs[..., None], labels).mean(-1)

    def score_lost(self, outputs: Tensor, reference: Tensor) -> Tensor:
        return self._each.score_lost(outputs[..., None], reference[..., None]).mean(-1)

    def activations(self, outputs: Tensor) -> Tensor:
        return self._each.activations(outputs[..., None])[..., 0]


MEANINGS: dict[str, Meaning] = {
    "values": Values(),
    "logits": Logits(),
    "probabilities": Probabilities(),
    "multilabel logits": Labels(Logits()),
    "multilabel probabilities": Labels(Probabilities()),
}


def meaning_of(task: str, healthy: Tensor) -> str:
    """The key in MEANINGS for a model that gives these outputs."""
    require_choice("task", task, TASKS)
    if task == "regression":
        return "values"
    if task == "classification" and healthy.ndim > 3:
        raise InputError(
            f"Outputs of shape {tuple(healthy.shape)} do not show which axis holds the classes. "
            'Heal the scores as they are, with task="regression".'
        )
    return "multilabel " * (task == "multilabel") + (
        "probabilities" if are_probabilities(healthy) else "logits"
    )


def require_doubt(scores: Tensor) -> None:
    """Measurements that are read as logits give one class beyond all doubt, so damage would go unseen."""
    logits = Logits().logits(scores)
    if len(logits.argmax(-1).unique()) == 1 and leads(logits).median() > _BEYOND_DOUBT:
        raise InputError(
            "Read as class scores, the outputs give every input the same class with certainty. "
            'Heal them as the numbers that they are, with task="regression".'
        )
