"""Training the members, for a user who brings only data."""

import copy
import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.errors import require_count
from outlast.files.dataset import Dataset
from outlast.files.scaling import scaled
from outlast.jobs.jobs import Jobs
from outlast.jobs.store import Arrays
from outlast.life.strategies import MOST_MEMBERS
from outlast.modules import seeded
from outlast.training.rules import Adam
from outlast.training.train import train

type _Job = tuple[list[nn.Sequential], tuple[Tensor, Tensor], str | None, int]  # With a task and a seed.
_BATCH, _EPOCHS = 128, 10
_FEWEST_STEPS, _MOST_ROWS = 600, 1_000_000


@dataclass(frozen=True)
class Untrained:
    """`count` dense networks with ReLU layers of the `hidden` sizes, each from a different random start."""

    count: int = 5
    hidden: tuple[int, ...] = (64,)

    def __post_init__(self) -> None:
        require_count("members", self.count, high=MOST_MEMBERS)
        for units in self.hidden:
            require_count("A hidden layer's size", units)

    def trained(self, data: Dataset, seed: int, jobs: Jobs) -> list[nn.Module]:
        """The networks after training, each behind the scaling of `data`."""
        sizes = [batches.tensors(data.inputs)[0][0].numel(), *self.hidden, data.outputs]
        with seeded(seed):
            networks = [_dense(sizes) for _ in range(self.count)]
        members: list[Any] = [scaled(network, data).eval() for network in networks]
        scale, _, *unscale = members[0]
        inputs, targets = data.take(slice(_MOST_ROWS)).pair
        examples = scale(inputs), unscale[0].invert(targets) if unscale else targets
        job: _Job = networks, examples, "multilabel" if data.named_task == "multilabel" else None, seed
        with jobs.start(_ready, job, {}) as pool:
            found = pool.map(_train, range(self.count), "Training the members")
        for network, learnt in zip(networks, found, strict=True):
            network.load_state_dict({name: torch.tensor(values) for name, values in learnt.items()})
        return members


def _dense(sizes: list[int]) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _ready(job: _Job) -> _Job:
    """PyTorch's first optimiser takes seconds of imports, which a worker should do before it takes a task."""
    Adam().optimiser(list(job[0][0].parameters()))
    return job


def _train(job: _Job, place: int) -> Arrays:
    networks, examples, task, seed = job
    steps = math.ceil(len(examples[0]) / _BATCH)
    epochs = max(min(_EPOCHS, _MOST_ROWS // len(examples[0])), math.ceil(_FEWEST_STEPS / steps))
    rule = Adam(0.01, anneal=True, weight_decay=0.1)
    network = copy.deepcopy(networks[place])
    train(network, examples, task=task, epochs=epochs, batch_size=_BATCH, rule=rule, seed=seed + place)
    return {name: values.cpu().numpy() for name, values in network.state_dict().items()}
