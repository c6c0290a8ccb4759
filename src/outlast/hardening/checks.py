"""Detectors of faults in computation, which raise the alarm for single rows."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from outlast import batches
from outlast.errors import InputError, require_between, require_count
from outlast.faults.sites import Site, sites_of
from outlast.faults.words import computable, within
from outlast.hardening.detectors import Detector
from outlast.hardening.method import Context, Method
from outlast.hardening.stores import LEARNT
from outlast.modules import run_over

type Measure = Callable[[nn.Module, tuple[Any, ...], Any], dict[str, Tensor]]

_PRODUCTS = {kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}


@dataclass(frozen=True)
class CheckActivations(Method):
    """Raise the alarm for a row whose activations are NaN, or beyond `margin` times their peak on the data.

    It looks at what enters the last few layers with weights, and what leaves the very last. A number large
    enough to do harm usually carries on to there, unless a layer norm comes between.

    Args:
        margin: The limit, in units of that peak; at least 1.
        last: How many layers to look at, or None for all.
    """

    margin: float = 1.5
    last: int | None = 2

    name = "check-activations"

    def __post_init__(self) -> None:
        require_between("margin", self.margin, 1)
        if self.last is not None:
            require_count("last", self.last)

    def apply(self, model: nn.Module, context: Context) -> None:
        sites = sites_of(model)
        allowed = _layers(context.chosen(sites))
        seen = _calibrated(model, context, _layers(sites.values()), _ends)
        chosen = [layer for layer in seen if layer in allowed][-(self.last or 0) :]
        watched = False
        for layer in chosen:
            ends = ["input"] * (layer is not next(iter(seen))) + ["output"] * (layer is chosen[-1])
            if limits := {end: seen[layer][end].widened(self.margin) for end in ends if end in seen[layer]}:
                Ranges(limits).attach(layer)
                watched = True
        if not watched:
            raise InputError(
                "None of the chosen layers was called on finite floats, so there is no activation to check."
            )


class Ranges(Detector):
    """It expects a layer's "input" or "output" to keep within a limit."""

    name = CheckActivations.name

    @property
    def storage_bytes(self) -> int:
        return 4 * len(self.expects)

    def suspects(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Tensor | None:
        ends = _ends(layer, args, output)
        return _beyond((ends[end], limit) for end, limit in self.expects.items() if end in ends)


@dataclass(frozen=True)
class CheckProducts(Method):
    """Raise the alarm for a row where a linear or convolution layer's outputs do not add up (ABFT).

    Summed over its channels, a layer's output must equal what one more filter gives: the sum of all of its
    own. That filter is kept apart, so the check also notices a weight that has changed enough to matter.

    Args:
        margin: The limit, in units of the largest rounding error on the data; at least 1.
    """

    margin: float = 10.0

    name = "check-products"

    def __post_init__(self) -> None:
        require_between("margin", self.margin, 1)

    def apply(self, model: nn.Module, context: Context) -> None:
        layers = filter(_is_product, _layers(context.chosen(sites_of(model))))
        checks = {layer: Products({}) for layer in layers}
        for layer, check in checks.items():
            check.renew(layer)

        def rounding(layer: nn.Module, args: tuple[Any, ...], output: Any) -> dict[str, Tensor]:
            if (error := checks[layer].error(layer, args, output)) is None:
                return {}
            # A few rows may add up exactly, by chance.
            least = _over_channels(layer, output.abs()) * torch.finfo(output.dtype).eps
            return {"error": torch.maximum(error.abs(), least)}

        seen = {layer: own for layer, own in _calibrated(model, context, checks, rounding).items() if own}
        if not seen:
            raise InputError(
                "None of the chosen layers is a Linear or a zero-padded convolution that was called, so "
                "there is no product to check. Use checksum or check-activations."
            )
        for layer, own in seen.items():
            checks[layer].expects |= {"limit": own["error"].widened(self.margin)}
            checks[layer].attach(layer)


class Products(Detector):
    """It expects a layer to act as the sum of its filters does, to within a limit."""

    name = CheckProducts.name

    @property
    def storage_bytes(self) -> int:
        return 4 * (self._sums[0].numel() + 2)

    def suspects(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Tensor | None:
        error = self.error(layer, args, output)
        return None if error is None else _beyond([(error, self.expects["limit"])])

    def error(self, layer: Any, args: tuple[Any, ...], output: Any) -> Tensor | None:
        """How far the outputs are from adding up, at each position."""
        if len(ends := _ends(layer, args, output)) < 2:
            return None
        x = computable(ends["input"])
        weight, bias = (each.to(x) for each in self._sums)
        with torch.autocast(x.device.type, enabled=False):
            if isinstance(layer, nn.Linear):
                wanted = F.linear(x, weight, bias)
            else:
                convolve = getattr(F, f"conv{len(layer.kernel_size)}d")
                wanted = convolve(x, weight, bias, layer.stride, layer.padding, layer.dilation)
        return _over_channels(layer, output) - wanted

    def renew(self, layer: Any) -> None:
        weight = layer.weight.detach()
        weight = (weight if type(weight) is Tensor else weight.dequantize()).double()
        summed = weight.unflatten(0, (getattr(layer, "groups", 1), -1)).sum(1).flatten(0, 1)
        bias = 0.0 if layer.bias is None else float(layer.bias.detach().double().sum())
        self.expects = self.expects | {"weight": summed.tolist(), "bias": bias}
        vars(self).pop("_sums", None)

    @cached_property
    def _sums(self) -> list[Tensor]:
        return [torch.tensor([self.expects[name]], dtype=torch.float64) for name in ("weight", "bias")]


@dataclass
class _Peak:
    """The largest magnitude of a value, and whether its first axis has always been the rows."""

    size: float = 0.0
    by_row: bool = True

    def widened(self, margin: float) -> tuple[float, bool]:
        return margin * self.size, self.by_row


def _calibrated(
    model: nn.Module, context: Context, layers: Iterable[nn.Module], measure: Measure
) -> dict[nn.Module, dict[str, _Peak]]:
    """The peaks of what is measured, by layer in order of first call. One that is not finite is left out."""
    seen: dict[nn.Module, dict[str, _Peak]] = {}

    def note(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        own = seen.setdefault(layer, {})
        for name, values in measure(layer, args, output).items():
            peak = own.setdefault(name, _Peak())
            peak.size = max(peak.size, float(values.abs().max().nan_to_num(math.inf, math.inf)))
            peak.by_row &= values.shape[:1] == (batches.count(batch),)

    inputs = context.inputs
    # No axis but the batch's can have both of these lengths.
    few = (batches.take(inputs, torch.arange(rows) % batches.count(inputs)) for rows in (2, 3))
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        for batch in (*few, *batches.split(inputs)):
            run_over(model, batch, context.task.run)
    return {
        layer: {name: peak for name, peak in own.items() if math.isfinite(peak.size)}
        for layer, own in seen.items()
    }


def _layers(sites: Iterable[Site]) -> list[nn.Module]:
    """The modules that hold weights. A flat graph calls no layers."""
    holders = (module for site in sites if site.kind in LEARNT for module, _ in site.holders)
    return [module for module in dict.fromkeys(holders) if not isinstance(module, fx.GraphModule)]


def _is_product(layer: nn.Module) -> bool:
    return type(layer).forward in _PRODUCTS and getattr(layer, "padding_mode", "zeros") == "zeros"


def _ends(layer: nn.Module, args: tuple[Any, ...], output: Any) -> dict[str, Tensor]:
    """A layer's first input and output, if they are floats."""
    ends = {"input": args[0] if args else None, "output": output[0] if type(output) is tuple else output}
    return {
        end: value
        for end, value in ends.items()
        if isinstance(value, Tensor) and value.is_floating_point() and not value.is_nested and value.numel()
    }


def _over_channels(layer: Any, output: Tensor) -> Tensor:
    return computable(output).sum(-1 - len(getattr(layer, "kernel_size", ())), keepdim=True)


def _beyond(checks: Iterable[tuple[Tensor, tuple[float, bool]]]) -> Tensor | None:
    """The rows where any of these values is NaN or past its limit, or None if there are none."""
    found = None
    for values, (limit, by_row) in checks:
        if not within(values, limit):
            rows = ~(values.abs() <= limit).reshape(len(values), -1).all(1) if by_row else torch.tensor(True)
            found = rows if found is None else found | rows
    return found
