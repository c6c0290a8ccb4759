"""Many runs of a cluster of small dense networks at once, where one at a time would be mostly overhead."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from outlast.batches import Batch
from outlast.cluster.cluster import Cluster
from outlast.cluster.judges import Judge, Mean, Median, as_judge
from outlast.copying import copied
from outlast.faults.records import Hits, Target, merged
from outlast.faults.targets import locate
from outlast.files.scaling import Scale, Unscale
from outlast.kernel.logistic import Logistic
from outlast.life.design import Design
from outlast.life.runs import Runs
from outlast.life.service import Service
from outlast.life.serving import Serving
from outlast.modules import is_altered

_MOST_WEIGHTS, _MOST_RUNS = 2**18, 8  # So that a fleet and its optimiser stay in the cache.
# Each of these treats every row alone, so the rows of different networks can share a batch.
_LAYERS = {
    nn.Sequential, nn.Linear, nn.Flatten, nn.Dropout, nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU,
    nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softmax, nn.LogSoftmax, Logistic, Scale, Unscale,
}  # fmt: skip


class FleetServing(Serving):
    """The same service, on a `Fleet`."""

    cluster: Fleet

    @staticmethod
    def capacity(design: Design, service: Service) -> int:
        strategy, members = design.strategy, design.members
        is_stateless = as_judge(strategy.judge) in (Mean, Median)
        suits = is_stateless and (strategy.repair is None or strategy.repair.keeps_runs_apart)
        if (
            not suits
            or "nodes" in design.wears[0].on
            or not all(_is_like(members[0], each) for each in members)
        ):
            return 0
        return min(
            _MOST_WEIGHTS // sum(each.numel() for each in nn.ModuleList(members).parameters()), _MOST_RUNS
        )

    def __init__(self, runs: Runs, cleanup: ExitStack) -> None:
        super().__init__(runs, cleanup)
        self.predictors = [partial(self._predict_run, run) for run in range(len(runs))]

    def build(self, runs: Runs) -> tuple[Cluster, list[Target]]:
        members = runs.design.members
        fleet = Fleet(members, runs.design.strategy.judge, len(runs))
        by_name: dict[str, dict[int, Hits]] = defaultdict(dict)
        for place, schedule in enumerate(each for run in runs.schedules for each in run):
            for target in locate(members[place % len(members)], schedule):
                by_name[target.name][place] = target.hits
        sizes = {name: each.numel() for name, each in members[0].named_parameters()}
        return fleet, [
            Target(
                "weight", f"members.0.{name}", merged(list(hits.values()), [sizes[name] * k for k in hits])
            )
            for name, hits in by_name.items()
        ]

    def _predict_run(self, run: int, inputs: Batch) -> Any:
        self.cluster.select(run, 1)
        try:
            return self.predict(inputs)
        finally:
            self.cluster.select(0, self.cluster.runs)


class Fleet(Cluster):
    """The first member, with each Linear layer replaced by a stack of every run's and every member's.

    The rows of a batch belong to the selected runs in turn, as many to each.
    """

    def __init__(self, members: Sequence[nn.Module], judge: str | type[Judge], runs: int) -> None:
        alike = zip(
            *([each for each in m.modules() if type(each) is nn.Linear] for m in members), strict=True
        )
        stacks = {id(layers[0]): _StackedLinear(layers * runs) for layers in alike}
        super().__init__([copied(members[0], dict(stacks))], judge)
        self.runs, self._size, self._stacks = runs, len(members), list(stacks.values())
        self.eval().select(0, runs)

    @property
    def size(self) -> int:
        return self._size

    def select(self, first: int, count: int) -> None:
        """Let only some runs answer."""
        for stack in self._stacks:
            stack.selected[:] = first * self._size, count * self._size

    def member_outputs(self, *args: Any, **kwargs: Any) -> Tensor:
        (inputs,), runs = args, self._stacks[0].selected[1] // self._size
        for_each_member = inputs.unflatten(0, (runs, 1, -1)).expand(-1, self._size, *[-1] * inputs.ndim)
        outputs: Tensor = self.members[0](for_each_member.flatten(0, 2))
        return torch.unflatten(outputs, 0, (runs, self._size, -1)).transpose(0, 1).flatten(1, 2)


class _StackedLinear(nn.Module):
    """The layers of several `networks`, end to end. Each `selected` one takes its share of the rows."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.networks, self.selected = len(layers), [0, len(layers)]
        self.weight = nn.Parameter(torch.cat([each.weight.detach() for each in layers]))
        self.bias = nn.Parameter(torch.cat([each.bias.detach() for each in layers]))

    def forward(self, x: Tensor) -> Tensor:
        (first, count), fan_in = self.selected, x.shape[-1]
        weight, bias = self.weight.view(self.networks, -1, fan_in), self.bias.view(self.networks, 1, -1)
        if count < self.networks:
            weight, bias = weight[first : first + count], bias[first : first + count]
        return torch.baddbmm(bias, x.reshape(count, -1, fan_in), weight.mT).view(*x.shape[:-1], -1)


def _is_like(first: nn.Module, member: nn.Module) -> bool:
    """Whether a member is a plain chain of such layers, and differs from the first in its weights alone."""
    layers = [layer for _, layer in member.named_modules(remove_duplicate=False)]
    weights = list(member.parameters())
    return (
        all(type(layer) in _LAYERS and not is_altered(layer) for layer in layers)
        and 0 < len(weights) == 2 * sum(type(layer) is nn.Linear for layer in layers)
        and all(type(each) is nn.Parameter and each.requires_grad for each in weights)
        and repr(member) == repr(first)
        and all(map(torch.equal, member.buffers(), first.buffers(), strict=True))
    )
