"""ONNX's layers: products, convolutions, pooling, normalisation and resizing."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from outlast.files.exported.registry import register

type AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
type Ints = list[int] | None


@register("onnx.MatMul")
def matmul(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight.t()) if weight.ndim == 2 else x @ weight


@register("onnx.Gemm")
def gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    x, weight = x.t() if transA else x, weight if transB else weight.t()
    if alpha == beta == 1 and (bias is None or bias.shape == weight.shape[:1]):
        return F.linear(x, weight, bias)
    product = alpha * F.linear(x, weight)
    return product if bias is None else product + beta * bias


@register("onnx.Einsum")
def einsum(*weight: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *weight)


@register("onnx.Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: Literal[0] = 0,
) -> Tensor:
    def by_head(x: Tensor, heads: int | None) -> Tensor:
        return x if x.ndim == 4 else torch.unflatten(x, 2, (heads or 1, -1)).transpose(1, 2)

    parts = by_head(query, q_num_heads), by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    if is_causal and mask is not None:  # PyTorch takes only one of the two.
        later = torch.ones(parts[0].shape[2], parts[1].shape[2], dtype=torch.bool, device=mask.device).triu(1)
        mask, is_causal = torch.where(later, False if mask.dtype == torch.bool else -math.inf, mask), 0
    mixed = F.scaled_dot_product_attention(*parts, mask, 0.0, bool(is_causal), scale=scale, enable_gqa=True)
    return mixed if query.ndim == 4 else mixed.transpose(1, 2).flatten(2)


class _Window:
    """A kernel that slides over an input, with the padding `before` and `after` each axis."""

    def __init__(
        self, x: Tensor, kernel: Sequence[int], auto_pad: AutoPad, pads: Ints, strides: Ints, dilations: Ints
    ) -> None:
        self.rank = rank = len(kernel)
        self.strides, self.dilations = strides or [1] * rank, dilations or [1] * rank
        self.spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, self.dilations, strict=True)]
        pads = pads or [0] * 2 * rank
        self.before, self.after = pads[:rank], pads[rank:]
        if auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], self.strides, self.spans, strict=True)
            totals = [max(0, (math.ceil(n / stride) - 1) * stride + span - n) for n, stride, span in axes]
            less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
            self.before, self.after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)

    @property
    def suits_pooling(self) -> bool:
        """Whether PyTorch's pooling can do the padding."""
        are_small = all(2 * pad <= span for pad, span in zip(self.before, self.spans, strict=True))
        return self.before == self.after and are_small and set(self.dilations) == {1}

    def padded(self, x: Tensor, value: float = 0) -> Tensor:
        """The input with its padding."""
        pairs = list(zip(self.before, self.after, strict=True))
        return F.pad(x, [side for pair in reversed(pairs) for side in pair], value=value)

    def trimmed(self, pooled: Tensor, x: Tensor) -> Tensor:
        """Without the windows that start in the padding at the end, which `ceil_mode` can make."""
        axes = zip(x.shape[2:], self.before, self.strides, strict=True)
        return pooled[:, :, *(slice(math.ceil((n + pad) / stride)) for n, pad, stride in axes)]


@register("onnx.Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window(x, weight.shape[2:], auto_pad, pads, strides, dilations)
    x, padding = (
        (x, window.before) if window.before == window.after else (window.padded(x), [0] * window.rank)
    )
    convolve = (F.conv1d, F.conv2d, F.conv3d)[window.rank - 1]
    return convolve(x, weight, bias, window.strides, padding, window.dilations, group)


@register("onnx.ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: Literal["NOTSET", "VALID"] = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window(x, weight.shape[2:], auto_pad, pads, strides, dilations)
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[window.rank - 1]
    whole = convolve(x, weight, bias, window.strides, 0, output_padding or 0, group, window.dilations)
    axes = zip(whole.shape[2:], window.before, window.after, strict=True)
    return whole[:, :, *(slice(before, n - after) for n, before, after in axes)]


@register("onnx.MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Tensor:
    window = _Window(x, kernel_shape, auto_pad, pads, strides, dilations)
    pool: Any = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[window.rank - 1]
    values = x if x.is_floating_point() else x.to(torch.float32)
    pooled: Tensor
    if window.suits_pooling:
        pooled = pool(values, kernel_shape, window.strides, window.before, 1, bool(ceil_mode))
    else:
        values = window.padded(values, -math.inf)
        pooled = pool(values, kernel_shape, window.strides, 0, window.dilations, bool(ceil_mode))
        pooled = window.trimmed(pooled, x)
    return pooled.to(x.dtype)


@register("onnx.AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: list[Literal[1]] | None = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window(x, kernel_shape, auto_pad, pads, strides, None)
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[window.rank - 1]
    if window.suits_pooling:
        return pool(x, kernel_shape, window.strides, window.before, bool(ceil_mode), bool(count_include_pad))

    def mean(values: Tensor) -> Tensor:
        return window.trimmed(
            pool(window.padded(values), kernel_shape, window.strides, 0, bool(ceil_mode)), x
        )

    return mean(x) if count_include_pad else mean(x) / mean(x.new_ones(1, 1, *x.shape[2:]))


@register("onnx.GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@register("onnx.GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


@register("onnx.BatchNormalization")
def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Tensor:
    return F.batch_norm(x, running_mean, running_var, weight, bias, eps=epsilon)


@register("onnx.InstanceNormalization")
def instance_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x, x.shape[1], weight, bias, epsilon)


@register("onnx.GroupNormalization")
def group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.group_norm(x, num_groups, weight, bias, epsilon)


@register("onnx.LayerNormalization")
def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    shape = x.shape[axis:]
    if weight.shape == shape and (bias is None or bias.shape == shape):
        return F.layer_norm(x, shape, weight, bias, epsilon)
    scaled = F.layer_norm(x, shape, eps=epsilon) * weight
    return scaled if bias is None else scaled + bias


@register("onnx.RMSNormalization")
def rms_norm(
    x: Tensor, weight: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * weight


@register("onnx.Dropout")
def dropout(
    x: Tensor, ratio: Any = None, training_mode: Literal[False] | None = None, *, seed: int = 0
) -> Tensor:
    return x


@register("onnx.Resize")
def resize(
    x: Tensor,
    roi: Any = None,
    scales: list[float] | None = None,
    sizes: Ints = None,
    *,
    antialias: Literal[0] = 0,
    coordinate_transformation_mode: Literal[
        "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Literal[0] = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Literal["nearest", "linear"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Tensor:
    for axis, old in enumerate(x.shape):
        scale = sizes[axis] / old if sizes else (scales or [])[axis]
        if scale != 1:
            new = sizes[axis] if sizes else math.floor(old * scale)
            places = _sources(old, new, scale, coordinate_transformation_mode, x.device)
            x = _nearest(x, axis, places, nearest_mode) if mode == "nearest" else _linear(x, axis, places)
    return x


def _sources(old: int, new: int, scale: float, mode: str, device: torch.device) -> Tensor:
    """Where each place along a resized axis lies in the original."""
    places = torch.arange(new, dtype=torch.float32, device=device)
    if mode == "align_corners":
        places = places * (old - 1) / max(new - 1, 1)
    elif mode == "asymmetric" or (mode == "pytorch_half_pixel" and new == 1):
        places = places / scale
    else:
        places = (places + 0.5) / scale - 0.5
    return places.clamp(0, old - 1)


def _nearest(x: Tensor, axis: int, places: Tensor, mode: str) -> Tensor:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
    rounded = (places + shift).ceil() if mode in ("round_prefer_floor", "ceil") else (places + shift).floor()
    return x.index_select(axis, rounded.long())


def _linear(x: Tensor, axis: int, places: Tensor) -> Tensor:
    below, above = (x.index_select(axis, each.long()).float() for each in (places.floor(), places.ceil()))
    return below.lerp(above, places.frac().reshape(-1, *[1] * (x.ndim - 1 - axis))).to(x.dtype)
