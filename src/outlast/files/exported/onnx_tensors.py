"""ONNX's operators that make tensors, or move their elements about."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from outlast.files.exported.registry import register


@register("onnx.Cast")
def cast(x: Tensor, *, to: torch.dtype, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(to)  # The other attributes concern float8, which is refused.


@register("onnx.CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


@register("onnx.ConstantOfShape")
def constant_of_shape(
    shape: list[int], *, value: tuple[Any, torch.dtype] = (0, torch.float32), device: torch.device
) -> Tensor:
    return torch.full(shape, value[0], dtype=value[1], device=device)


@register("onnx.Range")
def range_(start: float, limit: float, delta: float, *, device: torch.device) -> Tensor:
    return torch.arange(start, limit, delta, device=device)


@register("onnx.Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


@register("onnx.Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@register("onnx.Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes)


@register("onnx.Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@register("onnx.Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@register("onnx.Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    shape = [1] * (x.ndim - len(shape)) + shape
    own = [1] * (len(shape) - x.ndim) + list(x.shape)
    return x.expand([ours if wanted == 1 else wanted for ours, wanted in zip(own, shape, strict=True)])


@register("onnx.Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@register("onnx.Concat")
def concat(*part: Tensor, axis: int) -> Tensor:
    return torch.cat(part, axis)


@register("onnx.Split")
def split(
    x: Tensor, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 1
) -> tuple[Tensor, ...]:
    return torch.split(x, split or math.ceil(x.shape[axis] / num_outputs), axis)


def slices(
    starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Iterator[tuple[int, slice]]:
    """Each axis that a Slice cuts, and how."""
    parts = map(slice, starts, ends, [1] * len(starts) if steps is None else steps, strict=True)
    return zip(range(len(starts)) if axes is None else axes, parts, strict=True)


@register("onnx.Slice")
def slice_(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    for axis, part in slices(starts, ends, axes, steps):
        if part.step > 0:
            x = torch.ops.aten.slice(x, axis, part.start, part.stop, part.step)
        else:  # PyTorch has no negative steps.
            x = x.index_select(axis, torch.arange(*part.indices(x.shape[axis]), device=x.device))
    return x


@register("onnx.Gather")
def gather(weight: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= weight.ndim
    indices = _from_zero(indices, weight.shape[axis])
    if axis == 0 and weight.ndim == 2:
        return F.embedding(indices, weight)
    picked = weight.index_select(axis, indices.reshape(-1))
    return picked.reshape([*weight.shape[:axis], *indices.shape, *weight.shape[axis + 1 :]])


@register("onnx.GatherElements")
def gather_elements(table: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return table.gather(axis, _from_zero(indices, table.shape[axis]).long())


@register("onnx.GatherND")
def gather_nd(table: Tensor, indices: Tensor, *, batch_dims: Literal[0] = 0) -> Tensor:
    return table[indices.unbind(-1)]


@register("onnx.ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Literal["none"] = "none") -> Tensor:
    return x.index_put(indices.unbind(-1), updates)


def _from_zero(indices: Tensor, length: int) -> Tensor:
    return torch.where(indices < 0, indices + length, indices)


@register("onnx.Trilu")
def trilu(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


@register("onnx.Pad")
def pad(
    x: Tensor,
    pads: list[int],
    value: float | list[float] | None = None,
    axes: list[int] | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    padded = [axis % x.ndim for axis in axes or range(x.ndim)]
    sides = dict(zip(padded, zip(pads, pads[len(padded) :], strict=False), strict=True))
    first = min(2, *(axis for axis, pair in sides.items() if any(pair)), x.ndim - 1)
    amounts = [side for axis in reversed(range(first, x.ndim)) for side in sides.get(axis, (0, 0))]
    if mode == "constant":
        return F.pad(x, amounts, value=value[0] if isinstance(value, list) else value)
    return F.pad(x, amounts, {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode])


@register("onnx.DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        x = torch.unflatten(x, 1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)
