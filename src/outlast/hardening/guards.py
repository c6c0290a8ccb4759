"""Range guards: a number far outside what the healthy model holds or computes is a fault."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from outlast.errors import InputError, require_between, require_positive
from outlast.faults.sites import Site, sites_of
from outlast.hardening import ranges
from outlast.hardening.clamps import Bounds, Guard
from outlast.hardening.memory import protect
from outlast.hardening.method import Context, Method
from outlast.hardening.stores import LEARNT
from outlast.modules import run_over


@dataclass(frozen=True)
class GuardWeights(Method):
    """Read as 0 any link that is NaN, or beyond `margin` times its tensor's largest healthy magnitude.

    Biases and gains get at least 2: a layer's gains all lie near their peak, and 0 is a poor guess at one.
    So do statistics, scales and zero points, which also stay positive if they were, and read as the mean of
    the others. Integer weights fill their range, so they get no guard, and nor do masks.
    A margin just under 1 gives up the largest link of each tensor, so that saturated links read as dead.

    Args:
        margin: The limit, in units of that magnitude.
    """

    margin: float = 1.0

    name = "guard-weights"
    reads_rows = False

    def __post_init__(self) -> None:
        require_positive("margin", self.margin)

    def apply(self, model: nn.Module, context: Context) -> None:
        if not (sites := list(filter(can_be_guarded, context.sites(model)))):
            raise InputError("Integer weights fill their range, so there is nothing to guard. Use secded.")
        for store in protect(model, sites):
            numbers = store.read().detach()
            margin = self.margin if store.kind == "weight" else max(self.margin, 2)
            floor, limit = ranges.around(numbers, margin) or (0, 0)
            if numbers.itemsize > 1 and numbers.is_floating_point():  # A number of their own type.
                limit = float(numbers.new_tensor(min(limit, torch.finfo(numbers.dtype).max / 2)))
            store.floor, store.limit = None if store.kind in LEARNT or floor < 0 else floor, limit


def can_be_guarded(site: Site) -> bool:
    """Whether a fault can take a site's numbers out of a healthy range."""
    numbers = site.tensor.detach()
    is_codes = site.kind == "weight" and not numbers.is_floating_point()
    return not is_codes and numbers.dtype != torch.bool and ranges.around(numbers) is not None


@dataclass(frozen=True)
class GuardActivations(Method):
    """Clamp what enters each layer, and what leaves the last, to `margin` times its range on the data.

    NaN becomes 0. The first layer's input is left alone, because no fault lies before it.

    Args:
        margin: The limits, in units of that range; at least 1.
    """

    margin: float = 1.5

    name = "guard-activations"

    def __post_init__(self) -> None:
        require_between("margin", self.margin, 1)

    def apply(self, model: nn.Module, context: Context) -> None:
        chosen = {module for site in context.sites(model) for module, _ in site.holders}
        seen = _Ranges(model, context)
        layers = [layer for layer in seen.entering if layer in chosen]
        if not layers:
            raise InputError("None of the chosen layers was called, so there is no activation to guard.")
        for layer in layers:
            if layer is not next(iter(seen.entering)):
                Guard(seen.widened(seen.entering[layer], self.margin), after=False).attach(layer)
            if layer is seen.last:
                Guard(seen.widened(seen.leaving, self.margin), after=True).attach(layer)


class _Ranges:
    """The extremes of what enters each layer that has weights, in order of first call."""

    def __init__(self, model: nn.Module, context: Context) -> None:
        self.entering: dict[nn.Module, dict[int, Tensor]] = {}
        self._leaving: dict[nn.Module, dict[int, Tensor]] = {}
        self.last: nn.Module | None = None
        with ExitStack() as stack:
            learnt = (site for site in sites_of(model).values() if site.kind in LEARNT)
            for layer in dict.fromkeys(module for site in learnt for module, _ in site.holders):
                if not isinstance(layer, fx.GraphModule):  # A flat graph calls no layers.
                    stack.enter_context(layer.register_forward_pre_hook(self._enter))
                    stack.enter_context(layer.register_forward_hook(self._leave))
            run_over(model, context.inputs, context.task.run)
        self.leaving: dict[int, Tensor] = {} if self.last is None else self._leaving[self.last]

    @staticmethod
    def widened(extremes: dict[int, Tensor], margin: float) -> dict[int, Bounds]:
        """Bounds that hold 0. A value that is not finite even in health, such as a mask, gets none."""
        bounds = {place: (margin * each).tolist() for place, each in extremes.items()}
        return {place: (-low, high) for place, (low, high) in bounds.items() if math.isfinite(low + high)}

    def _enter(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        _extend(self.entering.setdefault(layer, {}), args)

    def _leave(self, layer: nn.Module, _: Any, output: Any) -> None:
        self.last = layer
        _extend(self._leaving.setdefault(layer, {}), output if type(output) is tuple else (output,))


def _extend(extremes: dict[int, Tensor], values: tuple[Any, ...]) -> None:
    """Keep how far each floating-point value has reached below 0 and above it."""
    for place, value in enumerate(values):
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            low, high = torch.aminmax(value)
            reach = torch.stack([-low, high]).clamp(min=0)
            extremes[place] = torch.maximum(extremes.get(place, reach), reach)
