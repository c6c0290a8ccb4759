"""Metrics of classes that need the outputs in a layout of their own: the named ones, and torchmetrics'."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from outlast.errors import require_choice
from outlast.tasks.metrics import metric_value
from outlast.tasks.padding import UNLABELLED


@dataclass(frozen=True)
class NamedMetric:
    """scikit-learn's AUROC, F1 or IoU, averaged over classes. Of two classes, F1 is that of class 1."""

    __name__: str

    def __post_init__(self) -> None:
        require_choice("metric", self.__name__, ("auroc", "f1", "miou"))

    def __call__(self, logits: Tensor, targets: Tensor) -> float:
        from sklearn import metrics

        known = targets != UNLABELLED
        logits, truth = logits[known].cpu(), targets[known].cpu().numpy()
        if self.__name__ == "auroc":
            if len(present := set(truth.tolist())) < 2:
                return math.nan
            ranks = logits.double().log_softmax(-1).numpy()  # Probabilities would tie at 0 and 1.
            return fmean(metrics.roc_auc_score(truth == k, ranks[:, k]) for k in present)
        answers = logits.argmax(1).numpy()
        if self.__name__ == "miou":
            return float(metrics.jaccard_score(truth, answers, average="macro"))
        average = "binary" if logits.shape[1] == 2 else "macro"
        return float(metrics.f1_score(truth, answers, average=average, zero_division=0))


def torchmetrics_value(metric: Any, logits: Tensor, targets: Tensor) -> float:
    """The score of `logits`, whose classes lie on the last axis, in the layout that the metric declares."""
    metric, known = metric.clone(), targets != UNLABELLED
    if hasattr(metric, "input_format"):
        metric.input_format = "one-hot"  # The only one in which a pixel can have no class.
        classes = torch.arange(logits.shape[-1], device=logits.device)
        maps = logits.argmax(-1).where(known, UNLABELLED), targets
        return metric_value(metric, *((each[..., None] == classes).movedim(-1, 1).long() for each in maps))
    if hasattr(metric, "ignore_index") and not known.all():
        metric.ignore_index = UNLABELLED if metric.ignore_index is None else metric.ignore_index
        targets = targets.where(known, metric.ignore_index)
    families = [kind.__name__ for kind in type(metric).__mro__]
    if "Perplexity" in families:
        return metric_value(metric, logits, targets)
    chances = logits.softmax(-1)
    if logits.shape[-1] == 2 and not any(name.startswith("Multiclass") for name in families):
        return metric_value(metric, chances[..., 1], targets)
    return metric_value(metric, chances.movedim(-1, 1), targets)
