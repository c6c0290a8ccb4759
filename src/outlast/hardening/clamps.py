"""The hook that holds a layer's activations to their range while the model runs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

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


def guards_of(layer: nn.Module) -> list[Guard]:
    """The activation guards on this very module."""
    hooks = (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
    return [hook for hook in hooks if isinstance(hook, Guard)]
