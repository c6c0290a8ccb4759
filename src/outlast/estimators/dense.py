"""Building an estimator's networks, and making the failures that they trained under part of them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from outlast.errors import InputError
from outlast.faults.damage import damage
from outlast.faults.kinds import as_hits
from outlast.faults.records import SITES, Target
from outlast.faults.schedule import Schedule
from outlast.faults.targets import locate
from outlast.kernel.plan import is_affine

ACTIVATIONS = {"relu": nn.ReLU, "leaky_relu": nn.LeakyReLU, "tanh": nn.Tanh, "logistic": nn.Sigmoid}


def network(sizes: Sequence[int], activation: str, rng: np.random.Generator) -> nn.Sequential:
    """Glorot-initialised layers with no activation after the last. No global generator is drawn from."""
    layers: list[nn.Module] = []
    for inputs, units in pairwise(sizes):
        layer, bound = nn.Linear(inputs, units, device="meta"), (6 / (inputs + units)) ** 0.5
        for name, shape in {"weight": (units, inputs), "bias": (units,)}.items():
            values = rng.uniform(-bound, bound, shape).astype(np.float32)
            layer.register_parameter(name, nn.Parameter(torch.from_numpy(values)))
        layers += [layer, ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1]).eval()


def build_in(member: nn.Sequential, schedule: Schedule) -> None:
    """Write what a schedule does into the weights for good."""
    if not len(schedule):
        return
    nodes = [target for target in locate(member, schedule) if target.site != "weight"]
    if not all(map(_can_fold, nodes)):
        raise InputError("An estimator's nodes can be dead, stuck at a value or weakened, and nothing else.")
    with damage(member, schedule[schedule.failures["site"] == SITES.index("weight")]) as damaged:
        damaged.advance()
        weights = {name: tensor.clone() for name, tensor in member.state_dict().items()}
    member.load_state_dict(weights)
    # From the inputs upwards, so that an output's own failure also covers what the layer below put in it.
    for target in sorted(nodes, key=_place):
        _fold(member, target)


def _can_fold(target: Target) -> bool:
    return target.site == "node" and is_affine(target.hits) and not target.hits.uses("peaks")


def _place(target: Target) -> int:
    return int(target.name.partition(".")[0])


def _fold(member: nn.Sequential, target: Target) -> None:
    """An output's failure goes into its own weights, and a hidden node's into those of the layer above."""
    is_output = _place(target) == len(member) - 1
    layer = member[-1 if is_output else _place(target) + 2]
    weight, bias = (tensor.detach() for tensor in layer.parameters())
    hits = list(zip(*(target.hits[field].tolist() for field in ("index", "gain", "offset")), strict=True))
    if is_output:
        for node, gain, offset in hits:
            weight[node] *= gain
            bias[node] = gain * bias[node] + offset
    else:
        for node, gain, offset in reversed(hits):
            bias += offset * weight[:, node]
            weight[:, node] *= gain


def permanent(schedule: Schedule) -> Schedule:
    """The failures that further training must not undo, all in force from the start."""
    if not len(schedule):
        return schedule
    hits = as_hits(schedule.failures)
    rows = np.argsort(hits["time"], kind="stable")
    is_held = (hits["gain"] == 0) | (hits["hold"] != 0)
    held = schedule.failures[rows[is_held[rows]]]
    held["time"] = 0
    return Schedule(held, schedule.names, schedule.shapes)


class InDouble(TorchFunctionMode):
    """Runs float32 layers in float64, where a row's answer does not depend on the batch that it is in."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear:
            args = [tensor.double() for tensor in args]
        return function(*args, **(kwargs or {}))
