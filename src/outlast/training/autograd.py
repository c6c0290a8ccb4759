"""The autograd path: any module, on any device. No step waits for the device."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.errors import InputError
from outlast.faults.damage import damage
from outlast.modules import in_mode, seeded
from outlast.training.config import Replica, TrainingConfig, diverged, learnt_nothing, trainable
from outlast.training.losses import rule_objective
from outlast.training.resampled import striker


def train_by_autograd(replica: Replica, config: TrainingConfig) -> None:
    """Train one module in place."""
    model, rule, steps = replica.model, config.rule, config.steps(replica.rows)
    if not (parameters := trainable(model)):
        raise InputError("The model has nothing to train: no parameter requires a gradient.")
    objective = replica.objective or rule_objective(rule.loss, replica.targets)
    optimiser = rule.optimiser(parameters)
    if rule.clip:  # As a hook, so that it runs before those of faults and codes.
        optimiser.register_step_post_hook(partial(_clip_links, parameters, rule.clip))
    has_failures, took_a_step = config.has_failures(replica), parameters[0].new_zeros((), dtype=torch.bool)
    statistics = _running_statistics(model) if has_failures else []

    def loss(rows: Tensor) -> Tensor:
        return objective(model, batches.take(replica.inputs, rows), batches.take(replica.targets, rows))

    strike = config.resampled and striker(model, config.resampled, loss, replica.rows, replica.seed)

    with seeded(replica.seed), in_mode(model, training=True), torch.enable_grad(), ExitStack() as stack:
        damaged = stack.enter_context(damage(model, replica.schedule)) if len(replica.schedule) else None
        for step, rows in enumerate(config.batches(replica)):
            if damaged is not None:
                damaged.advance(step)
            optimiser.zero_grad()
            with _kept_finite(statistics), strike(len(rows)) if strike else nullcontext():
                loss(rows).backward()
            rate = optimiser.param_groups[0]["lr"] = rule.learning_rate * (1 - rule.anneal * step / steps)
            cap = min(rule.max_norm or math.inf, (rule.max_step or math.inf) / rate)
            took_a_step |= _limit_gradient(parameters, cap) if has_failures or cap < math.inf else True
            optimiser.step()
    if has_failures and not took_a_step:
        raise learnt_nothing()
    if not (has_failures or (took_a_step and nn.utils.get_total_norm(parameters).isfinite())):
        raise diverged(rule)


def _limit_gradient(parameters: list[Tensor], cap: float) -> Tensor:
    """Cap the gradient's length, and say whether it was finite. If not, it becomes zero."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
    gradients = [each.grad for each in parameters if each.grad is not None]
    length = nn.utils.get_total_norm(gradients)
    is_finite = length.isfinite()
    share = (cap / length).clamp(max=1).where(is_finite, 0)
    for gradient in gradients:
        gradient.nan_to_num_(0, 0, 0).mul_(share)
    return is_finite


def _clip_links(parameters: list[Tensor], clip: float, *_: object) -> None:
    for links in (each.detach() for each in parameters if each.ndim >= 2):
        bound = torch.linalg.vector_norm(links) * (clip / math.sqrt(links.numel()))
        links.clamp_(-bound, bound)


def _running_statistics(model: nn.Module) -> list[Tensor]:
    """The means and variances that batch normalisation and its kin keep."""
    return [
        buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))
    ]


@contextmanager
def _kept_finite(statistics: list[Tensor]) -> Iterator[None]:
    """A running mean that has met one infinity never recovers, so such a step leaves no trace in them."""
    before = [each.clone() for each in statistics]
    yield
    if statistics:
        is_finite = torch.cat([each.flatten() for each in statistics]).isfinite().all()
        for now, then in zip(statistics, before, strict=True):
            torch.where(is_finite, now, then, out=now)
