"""Several trained networks that answer as one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from outlast.calling import main_output
from outlast.cluster.judges import JUDGES
from outlast.errors import InputError, listing, require_choice
from outlast.layers import run


class Cluster(nn.Module):
    """Members of any architecture under a judge: "mean", "median" or "weighted".

    It takes what the members take, and returns what they return: logits, probabilities or values. The members
    are used as they are, not copied. Like batch norm, the weighted judge adapts only in training mode, or
    under a `Healer`.

    >>> import outlast, torch
    >>> cluster = outlast.Cluster([torch.nn.Linear(4, 3) for _ in range(5)], judge="median")
    >>> cluster(torch.ones(2, 4)).shape
    torch.Size([2, 3])
    """

    # A simulation may stack independent runs: every parameter then starts with these axes (runs, members).
    stacked: tuple[int, ...] = ()

    def __init__(self, members: Iterable[nn.Module], judge: str = "mean") -> None:
        super().__init__()
        require_choice("judge", judge, JUDGES)
        self.members = nn.ModuleList(as_members(members))
        self.judge = JUDGES[judge](len(self.members))

    @property
    def runs(self) -> int:
        """The number of independent clusters that this module holds."""
        return self.stacked[0] if self.stacked else 1

    @property
    def size(self) -> int:
        """The number of members."""
        return self.stacked[1] if self.stacked else len(self.members)

    def member_outputs(self, *args: Any, **kwargs: Any) -> Tensor:
        """Every member's answer, stacked along a new first axis."""
        is_lone = len(args) == 1 and not kwargs
        outputs = [main_output(run(m, *args) if is_lone else m(*args, **kwargs)) for m in self.members]
        if len(outputs) == 1:
            return outputs[0][None]
        try:
            return torch.stack(outputs)
        except RuntimeError as error:
            shapes = listing(f"member {k} gives {tuple(each.shape)}" for k, each in enumerate(outputs))
            raise InputError(f"The members' outputs do not match: {shapes}. {error}") from error

    def verdict(self, outputs: Tensor, *, served: bool = False) -> Tensor:
        """The judge's answer to `member_outputs`. It learns only from outputs that are `served`."""
        if outputs.ndim <= 2:
            return self.verdict(outputs[..., None], served=served)[..., 0]
        answer = (judge := self.judge).forward(outputs)
        if served:
            judge.observe(outputs)
        return answer

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.verdict(self.member_outputs(*args, **kwargs), served=self.judge.training)


def as_members(members: Iterable[nn.Module] | nn.Module) -> list[nn.Module]:
    """A checked list of separate modules, from one module or several."""
    several = isinstance(members, nn.ModuleList) or not isinstance(members, nn.Module)
    found = list(members) if several and isinstance(members, Iterable) else [members]
    modules = [member for member in found if isinstance(member, nn.Module)]
    if not modules or len(modules) < len(found):
        raise InputError("The members must be one or more torch.nn.Module objects.")
    if len(set(map(id, modules))) < len(modules):
        raise InputError("A member is listed twice, so its copies would fail together. Use copy.deepcopy.")
    return modules
