"""Large linear layers by oneDNN. PyTorch gives them to MKL, which leaves AVX-512 unused on AMD processors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_HAS_WIDE_VECTORS = torch._C._has_mkldnn and torch.backends.cpu.get_cpu_capability() == "AVX512"
LARGE_PRODUCT = 2**21  # Multiplications. On fewer, oneDNN's 10 µs a call is more than it saves.
_LARGE_LAYER = 2**14
_NARROW = 32


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, to within rounding."""
    if input.numel() * weight.shape[0] < LARGE_PRODUCT or not _suits(input, weight, bias):
        return F.linear(input, weight, bias)
    multiply: Callable[..., Tensor] = _Linear.apply if torch.is_grad_enabled() else _multiply
    return multiply(input, weight, bias)


def stacked_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Many layers at once: `[layers, rows, fan]` through `[layers, units, fan]`, in any memory layout."""
    layers, units, fan = weight.shape
    rows = input.shape[1]
    is_large = rows * weight.numel() >= LARGE_PRODUCT and min(units, fan) >= _NARROW
    is_large &= not torch.is_grad_enabled()  # The backward pass would lose more to changes of layout.
    if is_large and layers == 1:
        return linear(input[0], weight[0], None if bias is None else bias[0])[None]
    if is_large and input.transpose(0, 1).is_contiguous() and _suits(input, weight[0], None):
        # oneDNN takes a stack as a grouped convolution over an image one pixel wide.
        image = input.transpose(0, 1).view(1, rows, 1, -1).permute(0, 3, 1, 2)
        shifts = None if bias is None else bias.view(-1)
        output = torch.mkldnn_convolution(
            image, weight.view(-1, fan, 1, 1), shifts, (0, 0), (1, 1), (1, 1), layers
        )
        return output.permute(0, 2, 3, 1).view(rows, layers, units).transpose(0, 1)
    # Rows come out innermost, which suits layers with few units.
    return (weight @ input.mT if bias is None else torch.baddbmm(bias[..., None], weight, input.mT)).mT


def fast_products(model: nn.Module) -> AbstractContextManager[Any]:
    """A block in which the model's layers use `linear`, if any is large enough to repay watching for them."""
    modules = list(model.modules())
    # Being watched takes an encoder off its fused path, the only one that sets padded positions to zero.
    if any(vars(each).get("use_nested_tensor") and not each.training for each in modules):
        return nullcontext()
    is_large = any(each.ndim == 2 and each.numel() >= _LARGE_LAYER for each in model.parameters())
    attends = any(isinstance(each, nn.MultiheadAttention) for each in modules)  # It brings many rows.
    return _Redirect() if _HAS_WIDE_VECTORS and (is_large or attends) else nullcontext()


def _suits(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    operands = (input, weight) if bias is None else (input, weight, bias)
    return (
        _HAS_WIDE_VECTORS
        and all(map(_is_plain, operands))
        and weight.shape[1:] == input.shape[-1:]
        and input.ndim >= 2
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and not (torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active())
        # Checkpointing runs a layer again later, and must then see the same operators.
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    )


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested:
        return False
    return tensor.layout == torch.strided and tensor.is_cpu and tensor.dtype == torch.float32


def _multiply(input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(input, weight)
        return _multiply(input, weight, bias).detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (input, weight) = gradients, ctx.saved_tensors
        by_row = gradient.flatten(end_dim=-2)
        of_input, of_weight, of_bias = ctx.needs_input_grad
        return (
            linear(gradient, weight.T) if of_input else None,
            linear(by_row.T, input.flatten(end_dim=-2).T) if of_weight else None,
            by_row.sum(0) if of_bias else None,
        )


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.multi_head_attention_forward:
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs or {})
        return (linear if function is F.linear else function)(*args, **(kwargs or {}))
