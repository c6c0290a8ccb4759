"""Many runs of a cluster of small dense networks, computed as one."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from outlast import calling
from outlast.calling import Inputs
from outlast.cluster.cluster import Cluster
from outlast.cluster.judges import JUDGES
from outlast.faults.records import Hits, Target, merged
from outlast.layers import is_altered
from outlast.products import stacked_linear


class Fleet(Cluster):
    """The first member's own `forward`, with each Linear layer replaced by a stack of everyone's.

    Inputs are `[rows, runs, ...]`, or `[rows, 1, ...]` where all runs see the same.
    """

    def __init__(self, members: Sequence[nn.Module], judge: str, runs: int) -> None:
        alike = zip(*map(_linear_layers, members), strict=True)
        stacks = {id(layers[0]): _Stack(layers, runs) for layers in alike}
        super().__init__([copy.deepcopy(members[0], memo=dict(stacks))])
        self.stacked, self.judge = (runs, len(members)), JUDGES[judge](len(members), runs)
        self._stacks = list(stacks.values())
        self.to(self._stacks[0].weight.device).eval()

    @staticmethod
    def suits(members: Sequence[nn.Module], sample: Inputs) -> bool:
        """Whether all weights are in plain Linear layers, and stacking those gives the members' outputs."""
        if not isinstance(sample, Tensor) or not all(map(_is_dense, members)):
            return False
        pairs = torch.stack([sample, sample.flip(0)], 1)
        with torch.no_grad():
            wanted = torch.stack([calling.call(member, sample.clone()) for member in members])
            if wanted.ndim > 3:  # A fleet flattens each row, and would merge its several answers into one.
                return False
            wanted = wanted.reshape(len(members), len(sample), -1)
            try:
                fleet = Fleet(members, "mean", runs=2)
                found = [
                    fleet.member_outputs(pairs)[:, :, 0],
                    fleet.member_outputs(pairs[:, 1:])[:, :, 1].flip(1),
                ]
            except Exception:  # The user's `forward` may object to the extra axis in any way.
                return False
        close = 1e-4 * float(wanted.abs().max())
        return all(each.shape == wanted.shape and each.allclose(wanted, 0, close) for each in found)

    def member_outputs(self, *args: Any, **kwargs: Any) -> Tensor:
        (inputs,) = args
        rows, streams = inputs.shape[:2]
        for stack in self._stacks:
            vars(stack)["streams"] = streams  # A module's own `__setattr__` takes longer than a small layer.
        (member,) = self.members
        outputs = calling.main_output(member(inputs.transpose(0, 1).flatten(0, 1)))
        return outputs.view(*self.stacked, rows, -1).permute(1, 2, 0, 3)

    def gather(self, targets: Sequence[Sequence[Sequence[Target]]]) -> list[Target]:
        """The failures of each member of each run, as failures of the stacks."""
        by_name: dict[str, dict[int, Hits]] = defaultdict(dict)
        for place, own in enumerate(member for run in targets for member in run):
            for target in own:
                by_name[f"members.0.{target.name}"][place] = target.hits
        gathered = []
        for name, hits in by_name.items():
            size = self.get_parameter(name)[0, 0].numel()
            gathered.append(
                Target("weight", name, merged(list(hits.values()), [size * place for place in hits]))
            )
        return gathered


class _Stack(nn.Module):
    """Linear layers side by side."""

    def __init__(self, layers: Sequence[nn.Linear], runs: int) -> None:
        super().__init__()
        self.streams = 1
        self.weight = _stacked([layer.weight for layer in layers], runs)
        self.bias = None if layers[0].bias is None else _stacked([layer.bias for layer in layers], runs)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        runs, members, units, fan = weight.shape
        if x.ndim == 2:  # Networks that read the same rows share one product.
            x = x.reshape(self.streams, -1, fan)
        layers = x.shape[0]
        y = stacked_linear(x, weight.view(layers, -1, fan), None if bias is None else bias.view(layers, -1))
        return y.mT.reshape(runs * members, units, -1).mT


def _stacked(tensors: Sequence[Tensor], runs: int) -> nn.Parameter:
    one_run = torch.stack([tensor.detach() for tensor in tensors])
    return nn.Parameter(torch.stack([one_run] * runs), tensors[0].requires_grad)


def _linear_layers(member: nn.Module) -> list[nn.Linear]:
    return [module for module in member.modules() if type(module) is nn.Linear]


def _is_dense(member: nn.Module) -> bool:
    stacked = [each for layer in _linear_layers(member) for each in layer.parameters()]
    stored = [each for each in member.buffers() if each.dtype == torch.int8]
    return (
        len(stacked) == len(list(member.parameters())) > 0
        and not stored
        and all(type(each) is nn.Parameter for each in stacked)
        and not any(map(is_altered, member.modules()))
    )
