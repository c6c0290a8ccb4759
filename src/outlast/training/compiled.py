"""The kernel path: per-pattern back-propagation on dense networks, all replicas at once."""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from outlast.kernel.networks import Networks
from outlast.kernel.patterns import Patterns, Shuffled
from outlast.kernel.plan import UnsuitableError
from outlast.kernel.settings import Learning
from outlast.training.config import Replica, TrainingConfig, diverged, learnt_nothing
from outlast.training.losses import as_outputs, checked_loss
from outlast.training.rules import Backprop


def train_in_kernel(replicas: list[Replica], config: TrainingConfig) -> list[Replica]:
    """Train the replicas that suit the kernel, in groups of one size, and return the rest."""
    rule = config.rule
    if config.batch_size > 1 or type(rule) is not Backprop or rule.clip or callable(rule.loss):
        return replicas
    alike, rest = defaultdict(list), []
    for replica in replicas:
        if type(replica.model) is nn.Sequential and replica.objective is None:
            alike[replica.rows, tuple(each.shape for each in replica.model.parameters())].append(replica)
        else:
            rest.append(replica)
    for group in alike.values():
        try:
            _train_group(group, config, rule)
        except UnsuitableError:
            rest += group
    return rest


def _train_group(replicas: list[Replica], config: TrainingConfig, rule: Backprop) -> None:
    models, seeds = [each.model for each in replicas], [each.seed for each in replicas]
    networks, rows = Networks(models), replicas[0].rows
    x, y, starts = _table(replicas, networks.inputs)
    assert not callable(rule.loss)
    networks.loss = checked_loss(rule.loss, y, torch.Size([networks.units]))
    if networks.loss == "cross_entropy" and not _sum_to_one(y):
        raise UnsuitableError("Every row needs a label, or probabilities that sum to 1.")
    y = as_outputs(y, torch.Size([len(y), networks.units]))

    if any(len(each.schedule) for each in replicas):
        networks.wear([each.schedule for each in replicas])
    if config.resampled is not None:
        networks.resample(config.resampled.wear, seeds)
    steps = config.steps(rows)
    order = Shuffled(rows, seeds, starts)
    learning = Learning(
        rule.learning_rate,
        rule.momentum,
        anneal_until=steps if rule.anneal else None,
        weight_decay=rule.weight_decay,
        max_norm=rule.max_norm,
        max_step=rule.max_step,
    )
    before = networks.weights()
    networks.present(Patterns(x, y, order), steps, learning)
    after = networks.weights()
    if not np.isfinite(after).all():
        raise diverged(rule)
    if any(map(config.has_failures, replicas)) and np.allclose(after, before, 0, 1e-20):
        raise learnt_nothing()
    networks.store(models)


def _table(replicas: list[Replica], inputs: int) -> tuple[Tensor, Tensor, NDArray[np.int64]]:
    """All replicas' inputs and targets, and the row at which each one's own start."""
    shared = all(each.targets is replicas[0].targets for each in replicas)
    owners = replicas[:1] if shared else replicas
    xs = [x for each in owners if isinstance(x := each.inputs, Tensor) and x.shape[1:] == (inputs,)]
    ys = [y for each in owners if isinstance(y := each.targets, Tensor)]
    if not len(xs) == len(ys) == len(owners) or len({(y.shape, y.dtype) for y in ys}) > 1:
        raise UnsuitableError("The inputs must be tables, with targets of one kind.")
    x, y = (xs[0], ys[0]) if shared else (torch.cat(xs), torch.cat(ys))
    return x, y, np.arange(len(replicas)) * (0 if shared else replicas[0].rows)


def _sum_to_one(targets: Tensor) -> bool:
    if targets.is_floating_point():
        return bool(np.allclose(targets.flatten(1).sum(1).numpy(), 1))
    return bool(targets.min() >= 0)
