"""A `torch.ao` model in plain operators, since no fault can be followed through its own opaque ones.

Activations are tensors of codes, each with its scale and zero point in the attribute `grid`. Sums are of
whole numbers, as in the real kernels, and so are exact in any order.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn import quantized
from torch.ao.nn.intrinsic import quantized as fused
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from outlast.batches import Batch
from outlast.campaigns.graph.capture import Uncapturable
from outlast.campaigns.workload import Workload
from outlast.copying import copied
from outlast.errors import InputError, listing
from outlast.evaluation.model_copy import ModelCopy
from outlast.evaluation.tensors import tensors_in
from outlast.faults.packed import is_packed
from outlast.faults.quantised import by_channel
from outlast.faults.sites import Sites, register_sites, sites_of

type Grid = tuple[Any, Any]  # A scale and a zero point.

_FUSED = fused.LinearReLU, fused.ConvReLU1d, fused.ConvReLU2d, fused.ConvReLU3d
_PRODUCTS = quantized.Linear, quantized.Conv1d, quantized.Conv2d, quantized.Conv3d, *_FUSED
# The functions that compute on quantised tensors, with their output's grid if it is not their input's.
_GRIDS: dict[str, Grid | None] = {
    **dict.fromkeys(["relu", "relu6", "hardtanh", "clamp", "leaky_relu", "mean", "interpolate"]),
    **{f"{kind}avg_pool{axes}d": None for kind in ("", "adaptive_") for axes in (1, 2, 3)},
    **{"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (1 / 128, 128)},
}


def emulation(original: ModelCopy, workload: Workload) -> ModelCopy:
    """A model with the same sites and, to within rounding, the same outputs: for most, the `original`."""
    if not any(map(is_packed, workload.model.modules())):
        return original
    try:
        return ModelCopy(_emulated(workload.model), workload.inputs, partial(_on_codes, workload.task.run))
    except InputError as error:
        raise Uncapturable(f"it uses quantised tensors in a way that cannot be followed: {error}") from error


def _emulated(model: nn.Module) -> nn.Module:
    twins: dict[int, nn.Module] = {}
    for module in filter(is_packed, model.modules()):
        if type(module) in _PRODUCTS and getattr(module, "padding_mode", "zeros") == "zeros":
            twins |= dict.fromkeys(map(id, module.modules()), _Product(module))
        elif type(module) in _TWINS:
            twins[id(module)] = _TWINS[type(module)](module)
    if unknown := {
        type(each).__name__ for each in model.modules() if is_packed(each) and id(each) not in twins
    }:
        raise Uncapturable(f"its quantised layers {listing(sorted(unknown))} cannot be followed")
    return copied(model, dict(twins))


def _on_codes(run: Callable[[Any, Batch], Any], model: nn.Module, inputs: Batch) -> Any:
    with _CarryingGrids():
        return run(model, inputs)


class _CarryingGrids(TorchFunctionMode):
    """Makes PyTorch's functions treat tensors of codes as they do quantised ones."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").rstrip("_"), kwargs or {}
        if name == "quantize_per_tensor":
            return _codes(args[0], (args[1], args[2]))
        if str(function).startswith("quantized."):  # As `convert_fx` writes for a sum or a product.
            raise InputError(f"it calls {function}")
        source = next(iter(tensors_in(args[:1])), None)
        if source is None or (grid := vars(source).get("grid")) is None:
            return function(*args, **kwargs)
        if name == "dequantize":
            return _values(source)
        if name in _GRIDS:
            return _codes(function(_values(source), *args[1:], **kwargs), _GRIDS[name] or grid)
        result = function(*args, **kwargs)
        for tensor in (each for each in tensors_in(result) if each.dtype == torch.uint8):
            vars(tensor)["grid"] = grid
        return result


def _centred(codes: Tensor) -> Tensor:
    zero_point = vars(codes)["grid"][1]
    return codes - (zero_point.float() if isinstance(zero_point, Tensor) else float(zero_point))


def _values(codes: Tensor) -> Tensor:
    return torch.mul(_centred(codes), vars(codes)["grid"][0])


def _codes(values: Tensor, grid: Grid) -> Tensor:
    return _rounded(values * (1 / grid[0]), grid)


def _rounded(steps: Tensor, grid: Grid) -> Tensor:
    codes: Tensor = (steps.round() + grid[1]).clamp(0, 255).to(torch.uint8)
    vars(codes)["grid"] = grid
    return codes


class _Twin(nn.Module):
    """It holds a module's sites as buffers, and by default quantises what `function` makes of its input."""

    def __init__(self, module: nn.Module, function: Callable[..., Tensor] = _values) -> None:
        super().__init__()
        self._function, self.formats = function, {}
        for name, site in sites_of(module).items():
            self.register_buffer(name.replace(".", "_"), site.tensor.clone())
            self.formats[name] = site.kind, site.format

    @property
    def grid(self) -> Grid:
        """That of its output."""
        return self.get_buffer("scale").reshape(()), self.get_buffer("zero_point").reshape(())

    def forward(self, x: Tensor) -> Tensor:
        return _codes(self._function(x), self.grid)


class _Product(_Twin):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer, F.linear)
        self._has_relu = type(layer) in _FUSED
        if (axes := len(getattr(layer, "kernel_size", ()))) > 0:
            settings = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
            self._function = partial(getattr(F, f"conv{axes}d"), **settings)

    def zeros(self) -> Tensor:
        """The weights' zero points."""
        return by_channel(self.get_buffer("weight_zero_point"), 0, self.get_buffer("weight").ndim)

    def forward(self, x: Tensor) -> Tensor:
        weight, grid = self.get_buffer("weight"), self.grid
        sums = self._function(_centred(x), weight - self.zeros().float())
        shape = -1, *[1] * (weight.ndim - 2)
        unit = (vars(x)["grid"][0] * self.get_buffer("weight_scale")).view(shape)
        if "bias" in self.formats:
            sums = sums + self.get_buffer("bias").view(shape) / unit
        steps = sums * (unit / grid[0])
        return _rounded(steps.relu() if self._has_relu else steps, grid)


class _Functional(_Twin):
    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return _codes(_values(x) + _values(y), self.grid)

    def add_relu(self, x: Tensor, y: Tensor) -> Tensor:
        return _codes((_values(x) + _values(y)).relu(), self.grid)

    def mul(self, x: Tensor, y: Tensor) -> Tensor:
        return _codes(_values(x) * _values(y), self.grid)

    def cat(self, parts: list[Tensor], dim: int = 0) -> Tensor:
        return _codes(torch.cat(list(map(_values, parts)), dim), self.grid)


@register_sites(_Twin)
def _as_in_the_original(twin: _Twin, sites: Sites) -> Sites:
    found = {
        name: replace(sites[name.replace(".", "_")], kind=kind, format=number)
        for name, (kind, number) in twin.formats.items()
    }
    return (
        found | {"weight": replace(found["weight"], zeros=twin.zeros)}
        if isinstance(twin, _Product)
        else found
    )


_TWINS: dict[type, Callable[[nn.Module], nn.Module]] = {
    quantized.Quantize: partial(_Twin, function=Tensor.float),
    quantized.Hardswish: partial(_Twin, function=lambda x: F.hardswish(_values(x))),
    quantized.QFunctional: _Functional,
    quantized.DeQuantize: lambda _: quantized.DeQuantize(),
    quantized.ReLU6: lambda _: nn.ReLU6(),
    quantized.Dropout: lambda _: nn.Identity(),
}
