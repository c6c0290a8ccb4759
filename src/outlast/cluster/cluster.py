"""Several trained networks that answer as one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from outlast.alarming import begin_pass, detect
from outlast.cluster.boxes import Ballots, Queries, aligned, has_queries, is_box_list
from outlast.cluster.judges import Judge, as_judge
from outlast.errors import InputError, listing, require_between
from outlast.heads import heads_of, map_heads
from outlast.modules import OneByOne


class Cluster(nn.Module):
    """Members of any architecture under a judge, which votes on each of their outputs.

    It takes what the members take. It returns their one tensor, such as a Hugging Face model's `logits`, or
    all their heads in the same form. Of torchvision's boxes it keeps those that most members find, whatever
    the judge. The queries of Hugging Face's detectors are matched before the judge sees them.

    Args:
        members: Trained modules with matching outputs. They are used as they are, not copied.
        judge: "mean", "median", "weighted", or a subclass of `Judge`. Like batch norm, a judge adapts only in
            training mode, or under a `Healer`.
        tolerance: Raise the alarm for a row on which two members' outputs are further apart than
            this. Pass 0 for copies of one network. By default, members may disagree.

    >>> import outlast, torch
    >>> cluster = outlast.Cluster([torch.nn.Linear(4, 3) for _ in range(5)], judge="median")
    >>> cluster(torch.ones(2, 4)).shape
    torch.Size([2, 3])
    """

    runs = 1  # A simulation may stack independent clusters, each with its own share of a batch's rows.
    tolerance: float | None = None

    def __init__(
        self, members: Iterable[nn.Module], judge: str | type[Judge] = "mean", tolerance: float | None = None
    ) -> None:
        super().__init__()
        if tolerance is not None:
            require_between("tolerance", tolerance, 0)
            self.tolerance = float(tolerance)
        self.members = nn.ModuleList(as_members(members))
        self.members.training = self.members[0].training  # Or a healer would switch modes at every call.
        self.judge = as_judge(judge)(len(self.members))

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self.members)

    def member_outputs(self, *args: Any, **kwargs: Any) -> Any:
        """What a member returns, with all members' tensors stacked along a new first axis."""
        begin_pass(self, args, kwargs)  # A repair calls this, and not the cluster.
        outputs = [member(*args, **kwargs) for member in self.members]
        if is_box_list(outputs[0]):
            ballots = Ballots(outputs)
            if self.tolerance is not None:
                detect(self, "disagreement", ballots.disagree, self.tolerance)
            return ballots
        if has_queries(outputs[0]) and self.size > 1:
            outputs = aligned(outputs)
        heads = list(map(heads_of, outputs))

        def stacked(name: str, first: Any) -> Any:
            parts = [next(iter(own.values())) if len(own) == 1 else own.get(name) for own in heads]
            try:
                return torch.stack(parts) if isinstance(first, Tensor) else first  # type: ignore[arg-type]
            except (RuntimeError, TypeError) as error:
                shapes = (
                    f"member {k} gives {list(getattr(each, 'shape', ()))}" for k, each in enumerate(parts)
                )
                raise InputError(f"The members' outputs do not match: {listing(shapes)}. {error}") from error

        # A list may have an item for each row, and must stay a list for a batch of one.
        is_lone = len(heads[0]) == 1 and not isinstance(outputs[0], list)
        found = stacked(*next(iter(heads[0].items()))) if is_lone else map_heads(stacked, outputs[0])
        if self.tolerance is not None:
            for head in heads_of(found).values():
                if isinstance(head, Tensor):
                    detect(self, "disagreement", _disagree, head, self.tolerance)
        return Queries(found, type(outputs[0])) if has_queries(outputs[0]) else found

    def verdict(self, outputs: Any, *, served: bool = False) -> Any:
        """The judge's answer to `member_outputs`. It learns only from outputs that are `served`."""
        if isinstance(outputs, OneByOne):
            return OneByOne(self.verdict(each, served=served) for each in outputs)
        if isinstance(outputs, Ballots):
            return outputs.majority()
        voted = map_heads(lambda _, own: self._vote(own, served) if isinstance(own, Tensor) else own, outputs)
        return outputs.kind(**voted) if isinstance(outputs, Queries) else voted

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.verdict(self.member_outputs(*args, **kwargs), served=self.judge.training)

    def _vote(self, outputs: Tensor, served: bool) -> Tensor:
        if len(outputs) == 1:
            return outputs[0]
        if not outputs.is_floating_point():
            return outputs.mode(0).values
        if outputs.ndim <= 2:
            return self._vote(outputs[..., None], served)[..., 0]
        answer = self.judge.forward(outputs)
        if served:
            self.judge.observe(outputs)
        return answer


def _disagree(outputs: Tensor, tolerance: float) -> Tensor:
    """For each row, whether the members are far apart anywhere, or one has NaN."""
    numbers = outputs if outputs.is_floating_point() else outputs.long()
    low, high = numbers.amin(0), numbers.amax(0)
    apart = (low != high) & ~(high - low <= tolerance)
    return apart.flatten(1).any(1) if apart.ndim > 1 else apart


def first_member(model: nn.Module) -> nn.Module:
    """The network that speaks for a cluster, or else the model itself."""
    return first_member(model.members[0]) if isinstance(model, Cluster) else model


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
