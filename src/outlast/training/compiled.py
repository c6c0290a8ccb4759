"""The kernel path: per-pattern back-propagation on dense networks, all replicas at once."""

from functools import partial

import numpy as np
import torch

from outlast.kernel.networks import Networks
from outlast.kernel.patterns import Patterns, Shuffled
from outlast.kernel.settings import Learning
from outlast.training.course import Course, Replica
from outlast.training.descent import diverged, learnt_nothing
from outlast.training.losses import as_outputs
from outlast.training.rules import Backprop
from outlast.training.together import Table, train_alike


def train_in_kernel(replicas: list[Replica], course: Course) -> list[Replica]:
    """Train the replicas that suit the kernel, and return the rest."""
    rule = course.rule
    if course.batch_size > 1 or type(rule) is not Backprop or rule.clip:
        return replicas
    return train_alike(partial(_train_group, rule=rule), replicas, course)


def _train_group(replicas: list[Replica], course: Course, rule: Backprop) -> None:
    models, seeds = [each.model for each in replicas], [each.seed for each in replicas]
    networks, rows = Networks(models), replicas[0].rows
    x, y, starts, networks.loss = Table.of(replicas, course, networks.inputs, networks.units)
    y = as_outputs(y, torch.Size([len(y), networks.units]))

    if any(len(each.schedule) for each in replicas):
        networks.wear([each.schedule for each in replicas])
    if course.resampled is not None:
        networks.resample(course.resampled.wear, seeds)
    steps = course.steps(rows)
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
    if course.has_failures(replicas) and np.allclose(after, before, 0, 1e-20):
        raise learnt_nothing()
    networks.store(models)
