"""What quantised tensors and graphs store: which are codes, scales and zero points, and in what format."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from outlast.faults.formats import NumberFormat
from outlast.faults.sites import CHECK_BITS, Scales, Sites, register_sites

_NARROW = {getattr(torch, f"int{bits}"): bits for bits in range(1, 8)}


@register_sites("TorchAOBaseTensor")
def _torchao(weight: Any, sites: Sites) -> Sites:
    codes = sites[""]
    if bits := _NARROW.get(getattr(weight, "target_dtype", None)):
        codes = replace(codes, format=NumberFormat.integers(bits, codes.tensor.dtype, signed=True))
    if "zero_point" in sites and codes.tensor.shape == weight.shape:
        codes = replace(codes, zeros=partial(_by_block, sites["zero_point"].tensor, weight.block_size))
    if (
        "scale" in sites
        and codes.tensor.shape == weight.shape
        and sites["scale"].tensor.shape[:1] == weight.shape[:1]
    ):
        codes = replace(codes, scales=Scales(sites["scale"].tensor, 0))
    return sites | {"": codes}


@register_sites("Int4OpaqueTensor", "Int4TilePackedTo4dTensor")
def _tinygemm(weight: Tensor, sites: Sites) -> Sites:
    """Their zero points are floats, which shift a weight from what the middle code stands for."""
    packed = NumberFormat.integers(4, sites[""].tensor.dtype, signed=False, packed=True)
    return sites | {"": replace(sites[""], format=packed, zeros=partial(torch.tensor, 8))}


@register_sites(nn.Module)
def _declared(module: Any, sites: Sites) -> Sites:
    """A module can name its codes: `quantised_tensors()` gives each one's scale, zero point and axis."""
    if hasattr(type(module), "quantised_tensors"):
        for codes, (scale, zero_point, axis) in module.quantised_tensors().items():
            _mark(sites, codes, scale, zero_point, axis)
    return sites


@register_sites(fx.GraphModule)
def _graph(module: fx.GraphModule, sites: Sites) -> Sites:
    """Only what the graph reads. PT2E leaves the float weights behind, and no runtime would carry them."""
    nodes = [node for node in module.graph.nodes if node.op in ("get_attr", "call_module") and node.users]
    read = {str(node.target) for node in nodes}

    def is_read(name: str) -> bool:
        path = name.removesuffix(CHECK_BITS).split(".")
        return any(".".join(path[:length]) in read for length in range(1, len(path) + 1))

    sites = {name: site for name, site in sites.items() if is_read(name)}
    for node in module.graph.nodes:
        operator, args = str(node.target), [_attribute(arg) for arg in node.args]
        if operator.startswith("quantized_decomposed.dequantize_per_") and args[0] in sites:
            axis = args.pop(3) if operator.endswith("per_channel.default") else None
            codes, scale, zero_point, least, most, dtype, *_ = args
            _mark(sites, codes, scale, zero_point, axis)
            if (bits := (most - least).bit_length()) <= 4:
                narrow = NumberFormat.integers(bits, dtype, signed=least < 0)
                sites[codes] = replace(sites[codes], format=narrow)
    return sites


def _attribute(argument: Any) -> Any:
    """The name of the tensor that a graph's argument is, or else the argument."""
    return argument.target if isinstance(argument, fx.Node) and argument.op == "get_attr" else argument


def _mark(sites: Sites, codes: str, scale: Any, zero_point: Any, axis: int | None) -> None:
    """`scale` and `zero_point` are names of sites, or else constants of the program."""
    for name, kind in (scale, "scale"), (zero_point, "zero_point"):
        if name in sites:
            sites[name] = replace(sites[name], kind=kind)
    site, zero = sites[codes], sites[zero_point].tensor if zero_point in sites else zero_point
    zeros = partial(by_channel, zero, axis, site.tensor.ndim) if isinstance(zero, Tensor | int) else None
    scales = None
    if scale in sites and axis is not None and sites[scale].tensor.shape == (site.tensor.shape[axis],):
        scales = Scales(sites[scale].tensor, axis % site.tensor.ndim)
    sites[codes] = replace(
        site, kind="weight" if site.tensor.ndim > 1 else "bias", zeros=zeros, scales=scales
    )


def by_channel(zero_point: Tensor | int, axis: int | None, axes: int) -> Tensor:
    """Zero points in a shape that broadcasts to codes of so many `axes`."""
    zeros = torch.as_tensor(zero_point)
    return zeros.reshape(()) if axis is None else zeros.reshape(-1, *[1] * (axes - 1 - axis % axes))


def _by_block(zero_point: Tensor, block: list[int]) -> Tensor:
    if zero_point.ndim != len(block):
        return zero_point.reshape(-1, *[1] * (len(block) - 1)) if zero_point.numel() > 1 else zero_point
    for axis, size in enumerate(block):
        zero_point = zero_point.repeat_interleave(size if zero_point.shape[axis] > 1 else 1, axis)
    return zero_point
