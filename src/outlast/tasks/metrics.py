"""The user's own metric: a function of outputs and targets, or one from torchmetrics."""

from collections.abc import Callable
from typing import Any

import torch

from outlast import batches
from outlast.errors import InputError

type Metric = Callable[[Any, Any], Any]


def require_metric(metric: object) -> None:
    """Refuse what cannot be a metric."""
    if isinstance(metric, type) or not (metric is None or callable(metric)):
        raise InputError(
            f"A metric is a function of outputs and targets, or a torchmetrics object; got {metric!r}."
        )


def is_from_torchmetrics(metric: object) -> bool:
    """Whether a metric has that library's interface."""
    return all(hasattr(metric, method) for method in ("clone", "reset", "update", "compute"))


def metric_name(metric: Metric) -> str:
    """What to call it in a result."""
    name = getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__)
    return "negative " * _is_a_loss(metric) + name.replace("<lambda>", "metric")


def metric_value(metric: Any, outputs: Any, targets: Any) -> float:
    """The score, where higher is better. A metric with a state of its own is left as it was."""
    if is_from_torchmetrics(metric):
        fresh = metric.clone().to(batches.tensors(outputs)[0].device)
        fresh.reset()
        fresh.update(outputs, targets)
        value = fresh.compute()
    else:
        value = metric(outputs, targets)
    if (number := torch.as_tensor(value, dtype=torch.float64, device="cpu")).numel() != 1:
        raise InputError(f"The metric must give one number; it gave {number.numel()}.")
    return -float(number) if _is_a_loss(metric) else float(number)


def _is_a_loss(metric: Metric) -> bool:
    return getattr(metric, "higher_is_better", None) is False
