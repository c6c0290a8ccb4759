"""Which of PyTorch's operators a file may name: those that only compute on their arguments."""

import importlib
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

# Each namespace, and the module that defines its operators.
_NAMESPACES = {
    "aten": "torch",
    "quantized_decomposed": "torchao.quantization.pt2e.quantize_pt2e",
    "torchao": "torchao.quantization.quant_primitives",
}
# These reach files, or memory beyond a tensor. Private operators often skip their checks, so few are allowed.
_BARRED = {"from_file", "set", "set_", "resize", "resize_", "resize_as", "resize_as_"}
_PRIVATE = {
    "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "_assert_tensor_metadata", "_assert_scalar", "_int_mm",
    "_local_scalar_dense", "_log_softmax", "_native_batch_norm_legit_no_training", "_safe_softmax",
    "_scaled_dot_product_flash_attention_for_cpu", "_softmax", "_to_copy", "_weight_norm",
    "_weight_norm_interface",
}  # fmt: skip
_WITHOUT_TENSORS = {"item", "_local_scalar_dense", "sym_size", "sym_numel", "sym_stride"}
CHECKS = {"_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size"}

_ON_NUMBERS = "add sub mul truediv floordiv mod pow neg eq ne lt le gt ge and_ or_ getitem"
# What exported graphs do with sizes.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ON_NUMBERS.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("float", "int", "max", "min", "not")},
}


def find(name: str) -> Any:
    """The operator with a name such as `aten.relu.default`, or None if there is none that may run."""
    if name in ARITHMETIC:
        return ARITHMETIC[name]
    namespace, _, rest = name.partition(".")
    base, _, overload = rest.partition(".")
    is_private = base.startswith("_") and not base.endswith("__") and base not in _PRIVATE
    if namespace not in _NAMESPACES or base in _BARRED or is_private:
        return None
    with suppress(ImportError):
        importlib.import_module(_NAMESPACES[namespace])
    found = getattr(getattr(getattr(torch.ops, namespace), base, None), overload, None)
    if not isinstance(found, torch._ops.OpOverload):
        return None
    gives_tensors = any("Tensor" in str(each.type) for each in found._schema.returns)
    return found if gives_tensors or base in _WITHOUT_TENSORS or base in CHECKS else None


def parameters(function: Any) -> list[str] | None:
    """The names of an operator's arguments, or None for a Python function."""
    schema = getattr(function, "_schema", None)
    return schema and [argument.name for argument in schema.arguments]


def writes(function: Any) -> bool:
    """Whether an operator changes an argument in place."""
    return hasattr(function, "_schema") and function._schema.is_mutable


def aliases(function: Any) -> bool:
    """Whether an operator's output may share memory with its first argument."""
    return hasattr(function, "_schema") and any(each.alias_info for each in function._schema.arguments)
