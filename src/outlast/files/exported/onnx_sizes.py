"""ONNX's arithmetic on shapes, done on Python numbers. In tensors, it would pass for data in a trace."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.files.exported.onnx_tensors import slices
from outlast.files.exported.registry import register

type Array = NDArray[Any]


@register("sizes.Shape")
def shape(x: Any, *, start: int = 0, end: int | None = None) -> list[int]:
    return list(np.shape(x)[start:end])


@register("sizes.Size")
def size(x: Any) -> int:
    return math.prod(np.shape(x))


@register("outlast.tensor")
def tensor(values: Any, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    """Python numbers, for an operator that takes tensors."""
    if isinstance(values, list):
        return torch.tensor(values, dtype=dtype, device=device)
    return torch.full((), values, dtype=dtype, device=device)


@register("outlast.numbers")
def numbers(x: Tensor) -> Any:
    """A tensor, for an operator that takes it as a shape."""
    return x.tolist()


def _slice(x: Array, *inputs: Any, **attributes: Any) -> Array:
    for axis, part in slices(*inputs, **attributes):
        x = x[(slice(None),) * (axis % x.ndim) + (part,)]
    return x


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*values: Any, **attributes: Any) -> Any:
        arrays = (
            None if each is None else np.array(each, np.int64 if each == [] else None) for each in values
        )
        return np.asarray(function(*arrays, **attributes)).tolist()

    return call


_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Cast": lambda x, to, **_: x.astype(bool if to == torch.bool else np.int64),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": lambda shape, value: np.full(shape, value[0]),
    "Div": lambda a, b: (a - np.fmod(a, b)) // b,
    "Equal": np.equal,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Identity": lambda x: x,
    "Max": lambda *parts: np.max(np.broadcast_arrays(*parts), 0),
    "Min": lambda *parts: np.min(np.broadcast_arrays(*parts), 0),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else a % b,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Range": np.arange,
    "Reshape": lambda x, shape, allowzero=0: x.reshape(
        [n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)]
    ),
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Sub": np.subtract,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
    "Where": np.where,
}
# These make something large from a few numbers, so they count as arithmetic only on the way to a shape.
GENERATORS = {"ConstantOfShape", "Expand", "Range"}

for _name, _function in _ON_ARRAYS.items():
    register(f"sizes.{_name}")(_on_arrays(_function))
