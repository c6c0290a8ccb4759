"""The layers of `torch.ao`, which keep their numbers in opaque objects and in Python attributes.

Their sites are copies, and a write to one is packed again.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.ao.nn.quantized import FloatFunctional, FXFloatFunctional
from torch.ao.nn.quantized.modules.utils import WeightedQuantizedModule

from outlast.faults.formats import NumberFormat
from outlast.faults.quantised import by_channel
from outlast.faults.sites import Site, Sites, register_sites

# As a runtime keeps it. PyTorch's kernels refuse any other value.
_BYTE_IN_LONG = NumberFormat.integers(8, torch.int64, signed=False)


def is_packed(module: nn.Module) -> bool:
    """Whether a module is one of `torch.ao`'s quantised ones."""
    homes = (kind.__module__ for kind in type(module).__mro__)
    is_float = isinstance(module, FloatFunctional | FXFloatFunctional)
    return not is_float and any(home.startswith("torch.ao.nn.quantized.") for home in homes)


@register_sites(WeightedQuantizedModule)
def _weights(layer: Any, sites: Sites) -> Sites:
    weight, bias, axis = layer.weight(), layer.bias(), None
    if not weight.is_quantized:
        own = {"weight": weight.half()}
    else:
        if weight.qscheme() == torch.per_tensor_affine:
            scale, zero_point = torch.tensor(weight.q_scale()), torch.tensor(weight.q_zero_point())
        else:
            scale, zero_point = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
            axis = weight.q_per_channel_axis()
        codes = weight.int_repr().contiguous()
        own = {
            "weight": codes,
            "weight.scale": scale.float(),
            "weight.zero_point": zero_point.to(codes.dtype),
        }
    own |= {} if bias is None else {"bias": bias.detach().clone()}
    found = {name: _copy(name, tensor, partial(_pack, layer, own, axis)) for name, tensor in own.items()}
    if weight.is_quantized:
        zeros = partial(by_channel, own["weight.zero_point"], axis, weight.ndim)
        found["weight"] = replace(found["weight"], zeros=zeros)
    return found | {name: site for name, site in sites.items() if not name.endswith("_packed_params")}


@register_sites(nn.Module)
def _output_grid(module: Any, sites: Sites) -> Sites:
    if not (is_packed(module) and hasattr(module, "scale") and hasattr(module, "zero_point")):
        return sites
    if "scale" in sites:
        zero_point = replace(sites["zero_point"], kind="zero_point", format=_BYTE_IN_LONG)
        return sites | {"scale": replace(sites["scale"], kind="scale"), "zero_point": zero_point}
    for name, dtype in ("scale", torch.float32), ("zero_point", torch.uint8):
        tensor = torch.tensor(getattr(module, name), dtype=dtype)
        sites[name] = _copy(name, tensor, partial(_set_number, module, name, tensor))
    return sites


@register_sites(fx.GraphModule)
def _graph_grids(module: fx.GraphModule, sites: Sites) -> Sites:
    """`convert_fx` keeps the scales and zero points of functions, which have no module, in buffers."""
    for node in module.graph.nodes:
        if node.target is torch.quantize_per_tensor or str(node.target).startswith("quantized."):
            for name in (str(arg.target) for arg in node.all_input_nodes if arg.op == "get_attr"):
                if name in sites and (role := re.search(r"_(scale|zero_point)_\d+$", name)):
                    own = _BYTE_IN_LONG if sites[name].tensor.dtype == torch.int64 else sites[name].format
                    sites[name] = replace(sites[name], kind=role[1], format=own)
    return sites


def _copy(name: str, tensor: Tensor, write_back: Any) -> Site:
    return Site(name.rpartition(".")[2], tensor, NumberFormat.of(tensor.dtype), write_back=write_back)


def _set_number(module: nn.Module, name: str, tensor: Tensor) -> None:
    setattr(module, name, tensor.item())


def _pack(layer: Any, own: dict[str, Tensor], axis: int | None) -> None:
    # The public `quantize_per_*` would round the codes again, by scales that may have failed.
    codes, scale, zero_point = own["weight"], own.get("weight.scale"), own.get("weight.zero_point")
    if scale is None or zero_point is None:
        weight = codes.float()
    elif axis is None:
        weight = torch._make_per_tensor_quantized_tensor(codes, float(scale), int(zero_point))
    else:
        weight = torch._make_per_channel_quantized_tensor(codes, scale.double(), zero_point.long(), axis)
    layer.set_weight_bias(weight, own["bias"].clone() if "bias" in own else None)
