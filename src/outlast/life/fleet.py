"""Many runs of a cluster of small dense networks at once, where one at a time would be mostly overhead."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch, Indices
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

_MOST_WEIGHTS, _MOST_RUNS = 5 * 2**17, 16  # So that a fleet and its optimiser stay in the cache.
# Between a fleet's Linear layers the networks have an axis of their own, which these take no notice of.
_ANYWHERE = {
    nn.Sequential, nn.Linear, nn.Dropout, nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU,
    nn.Tanh, nn.Sigmoid, nn.Softmax, nn.LogSoftmax, Logistic, Unscale,
}  # fmt: skip
_IN_FRONT = {nn.Flatten, Scale}


class FleetServing(Serving):
    """The same service, on a `Fleet`."""

    cluster: Fleet

    @staticmethod
    def capacity(design: Design, service: Service) -> int:
        strategy, members = design.strategy, design.members
        is_stateless = as_judge(strategy.judge) in (Mean, Median)
        suits = (
            is_stateless
            and not design.mended
            and (strategy.repair is None or strategy.repair.keeps_runs_apart)
            and all(group.site == "weight" for group in design.wears[0].groups(members[0]))
            and all(_is_like(members[0], each) for each in members)
            and [each.ndim for each in batches.tensors(service.scorer.sample)] == [2]
        )
        weights = sum(each.numel() for each in nn.ModuleList(members).parameters())
        return min(_MOST_WEIGHTS // weights, _MOST_RUNS) if suits else 0

    def build(self, runs: Runs) -> tuple[Cluster, list[Target]]:
        members = runs.design.members
        by_name: dict[str, dict[int, Hits]] = defaultdict(dict)
        for place, schedule in enumerate(each for run in runs.schedules for each in run):
            for target in locate(members[place % len(members)], schedule):
                by_name[target.name][place] = target.hits
        sizes = {name: each.numel() for name, each in members[0].state_dict().items()}
        struck = {type(members[0].get_submodule(name.rpartition(".")[0])) for name in by_name}
        return Fleet(members, runs.design.strategy.judge, len(runs), struck), [
            Target(
                "weight", f"members.0.{name}", merged(list(hits.values()), [sizes[name] * k for k in hits])
            )
            for name, hits in by_name.items()
        ]

    def predict(self, runs: Indices, inputs: Batch) -> Any:
        with self.cluster.asking(runs):
            answer = self.cluster(inputs) if self._repair is None else self._repair.answer(inputs)
        return torch.cat([self._task.read(own, inputs) for own in answer.chunk(len(runs))])


class Fleet(Cluster):
    """The first member, with each Linear layer replaced by a stack of every run's and every member's.

    So is its scaling, if that is among the `struck` kinds of layer. The rows of a batch belong to the runs in
    turn, as many to each.
    """

    def __init__(
        self, members: Sequence[nn.Module], judge: str | type[Judge], runs: int, struck: set[type]
    ) -> None:
        stacks: dict[int, _Stack] = {}
        for layers in zip(*(member.modules() for member in members), strict=True):
            if (kind := type(layers[0])) is nn.Linear or kind in struck:
                stacks[id(layers[0])] = _STACKS[kind](layers, runs)
        # The inputs are flat already, and a stack's first axes must stay apart.
        flat = {id(layer): nn.Identity() for layer in members[0].modules() if type(layer) is nn.Flatten}
        super().__init__([copied(members[0], {**stacks, **flat})], judge)
        self.runs, self._size, self._stacks = runs, len(members), list(stacks.values())
        self.eval()

    @property
    def size(self) -> int:
        return self._size

    @contextmanager
    def asking(self, runs: Indices) -> Iterator[None]:
        """A block in which only these runs answer, and each of them answers all rows."""
        for stack in self._stacks:
            stack.asked.append(torch.from_numpy(runs).to(next(self.parameters()).device))
        try:
            yield
        finally:
            for stack in self._stacks:
                stack.asked.clear()

    def member_outputs(self, *args: Any, **kwargs: Any) -> Tensor:
        outputs: Tensor = self.members[0](*args)
        return torch.unflatten(outputs, 0, (-1, self._size)).transpose(0, 1).flatten(1, 2)


class _Stack(nn.Module):
    """One layer of several `networks`, end to end. It gives `[networks, rows, units]`."""

    def __init__(self, layers: Sequence[Any], runs: int) -> None:
        super().__init__()
        self.networks, self._runs = len(layers) * runs, runs
        self.asked: list[Tensor] = []
        for name, first in layers[0].state_dict(keep_vars=True).items():
            stack = torch.cat([getattr(each, name).detach() for each in layers] * runs)
            if isinstance(first, nn.Parameter):
                self.register_parameter(name, nn.Parameter(stack))
            else:
                self.register_buffer(name, stack)

    def by_run(self, stack: Tensor) -> Tensor:
        """A row for each run that is to answer."""
        rows = stack.view(self._runs, -1)
        return rows.index_select(0, self.asked[0]) if self.asked and len(self.asked[0]) < self._runs else rows


class _StackedScale(_Stack):
    offset: Tensor
    gain: Tensor

    def forward(self, x: Tensor) -> Tensor:
        shape = -1, self.networks // self._runs, 1, x.shape[-1]
        offset, gain = (self.by_run(each).view(shape) for each in (self.offset, self.gain))
        x = x.reshape(1 if self.asked else self._runs, 1, -1, x.shape[-1])
        return ((x - offset) * gain).flatten(0, 1)


class _StackedUnscale(_Stack):
    offset: Tensor
    gain: Tensor

    def forward(self, y: Tensor) -> Tensor:
        offset, gain = (self.by_run(each).view(len(y), 1, -1) for each in (self.offset, self.gain))
        return y / gain + offset


class _StackedLinear(_Stack):
    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        fan_in, units = x.shape[-1], len(self.weight) // self.networks
        weight, bias = self.by_run(self.weight), self.by_run(self.bias)
        if x.ndim == 2:  # Networks that read the same rows share one product.
            x = x.reshape(1 if self.asked else self._runs, -1, fan_in)
        sums = torch.baddbmm(bias.view(len(x), -1, 1), weight.view(len(x), -1, fan_in), x.mT)
        return sums.view(-1, units, x.shape[1]).mT


_STACKS: dict[type, type[_Stack]] = {
    nn.Linear: _StackedLinear,
    Scale: _StackedScale,
    Unscale: _StackedUnscale,
}


def _is_like(first: nn.Module, member: nn.Module) -> bool:
    """Whether a member is a plain chain of such layers, and differs from the first in its weights alone."""
    layers = [layer for _, layer in member.named_modules(remove_duplicate=False)]
    kinds, weights = list(map(type, layers)), list(member.parameters())
    return (
        0 < len(weights) == 2 * kinds.count(nn.Linear)
        and set(kinds) <= _ANYWHERE | _IN_FRONT
        and _IN_FRONT.isdisjoint(kinds[kinds.index(nn.Linear) :])
        and Unscale not in kinds[: kinds.index(nn.Linear)]
        and kinds.count(Scale) < 2
        and all(getattr(layer, "dim", -1) == -1 and not is_altered(layer) for layer in layers)
        and all(type(each) is nn.Parameter and each.requires_grad for each in weights)
        and repr(member) == repr(first)
        and all(map(torch.equal, member.buffers(), first.buffers(), strict=True))
    )
