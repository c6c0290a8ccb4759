"""The hooks that guard a model while it runs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from outlast.errors import InputError

type Bounds = tuple[float, float]


@dataclass(frozen=True)
class Guard:
    """A module hook that clamps the arguments, or `after` the call the outputs, at these places."""

    bounds: dict[int, Bounds]
    after: bool

    def attach(self, layer: nn.Module) -> None:
        """Guard a layer from now on."""
        if self.bounds:
            (layer.register_forward_hook if self.after else layer.register_forward_pre_hook)(self)

    def __call__(self, layer: nn.Module, *passing: Any) -> Any:
        values = passing[-1]
        if isinstance(values, Tensor):
            return self._clamped(0, values)
        return tuple(self._clamped(place, value) for place, value in enumerate(values))

    def _clamped(self, place: int, value: Any) -> Any:
        if place not in self.bounds or not isinstance(value, Tensor):
            return value
        return value.clamp(*self.bounds[place]).nan_to_num(0)


class ReplicaGuard(Guard):
    """A hook that stops a replica by `DataParallel`, whose `forward` would be the original's."""

    def __init__(self) -> None:
        super().__init__({}, after=False)

    def __call__(self, layer: nn.Module, *passing: Any) -> None:
        if vars(layer).get("_is_replica"):
            raise InputError(
                "DataParallel cannot replicate a coded or guarded model. Use DistributedDataParallel, or a "
                "copy.deepcopy of the model on each device."
            )


def guards_of(layer: nn.Module) -> list[Guard]:
    """The guards among the hooks of this very module."""
    hooks = (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
    return [hook for hook in hooks if isinstance(hook, Guard)]
