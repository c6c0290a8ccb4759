"""The stacked path: small dense networks in batches, side by side."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from operator import mul

import torch
from torch import Tensor
from torch.nn import functional as F

from outlast.faults.records import merged
from outlast.faults.targets import locate
from outlast.faults.weights import WeightFaults
from outlast.kernel.plan import DenseNetwork, UnsuitableError
from outlast.products import LARGE_PRODUCT
from outlast.training.course import Course, Replica
from outlast.training.descent import Descent
from outlast.training.rules import Adam, Backprop
from outlast.training.stack import Stack
from outlast.training.together import Table, train_alike

_WEIGHTS_AT_ONCE = 2**18  # So that a stack and its optimiser stay in the cache.


def train_stacked(replicas: list[Replica], course: Course) -> list[Replica]:
    """Train the replicas that can be stacked, and return the rest."""
    rule = course.rule
    if not (type(rule) is Adam or type(rule) is Backprop):  # A rule of one's own may need separate tensors.
        return replicas
    return train_alike(partial(_train_group, rule=rule), replicas, course, _WEIGHTS_AT_ONCE)


def _train_group(replicas: list[Replica], course: Course, rule: Adam | Backprop) -> None:
    networks = [DenseNetwork.of(each.model) for each in replicas]
    shape, *others = {network.shape for network in networks}
    inputs, units, activations = zip(*shape, strict=True)
    if others or any(each.slope < 0 for each in activations):
        raise UnsuitableError("Stacked networks must have the same activations, and rising ones.")
    if max(map(mul, inputs, units, strict=True)) * course.batch_size > 4 * LARGE_PRODUCT:
        raise UnsuitableError("Autograd has faster products for layers this large.")
    table = Table.of(replicas, course, inputs[0], units[-1])
    stack = Stack(networks, activations)
    optimiser = rule.optimiser([stack.weights])
    descent = Descent(course, replicas, optimiser)

    with stack.lent(), torch.inference_mode():
        lasting = _lasting_faults(stack, replicas)
        fresh = list(filter(None, map(course.fresh_failures, replicas)))
        for step, batch in enumerate(_batches(replicas, course, table)):
            if lasting:
                lasting.advance(step)
            with ExitStack() as struck:
                for failures in fresh:
                    struck.enter_context(failures.strike(by_hooks=False))
                stack.differentiate(*batch, table.loss)
            if lasting:
                stack.gradient.copy_(lasting.scale_gradient(stack.gradient))
            descent.prepare(step)
            optimiser.descend()
            descent.clip()
            if lasting:
                lasting.settle()
        if lasting:
            lasting.restore()
        descent.finish()


def _lasting_faults(stack: Stack, replicas: list[Replica]) -> WeightFaults | None:
    """The replicas' schedules, as faults in the stack that their models have been lent."""
    hits, starts = [], []
    for replica in replicas:
        for target in locate(replica.model, replica.schedule) if len(replica.schedule) else ():
            if target.site != "weight":
                raise UnsuitableError("A stack has faults in its weights only.")
            hits.append(target.hits)
            starts.append(int(replica.model.get_parameter(target.name).storage_offset()))
    return WeightFaults("weights", stack.weights, merged(hits, starts)) if hits else None


def _batches(replicas: list[Replica], course: Course, table: Table) -> Iterator[tuple[Tensor, Tensor]]:
    inputs, targets = table.inputs, table.targets.reshape(len(table.targets), -1)
    starts = torch.from_numpy(table.starts)[:, None]
    for orders in zip(*map(course.orders, replicas), strict=True):
        for rows in course.split(torch.stack(orders) + starts):
            yield F.embedding(rows, inputs).mT, F.embedding(rows, targets).mT
