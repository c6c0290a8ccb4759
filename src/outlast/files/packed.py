"""Quantised weights that are no plain tensors, taken apart into plain values and put together again."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from outlast.errors import InputError
from outlast.files.unpickling import import_torchao

_PACKED = {
    "__torch__.torch.classes.rnn.CellParamsBase",
    *(
        f"__torch__.torch.classes.quantized.{layer}PackedParamsBase"
        for layer in ("Conv2d", "Conv3d", "Linear", "Embedding")
    ),
}


@dataclass(frozen=True)
class Form:
    """A kind of value: how to tell it, its parts, and how to build it from those."""

    fits: Callable[[Any], bool]
    parts: Callable[[Any], tuple[Any, ...]]
    build: Callable[..., Any]


def is_packed(value: Any) -> bool:
    """Whether one of the forms here fits a value."""
    return any(form.fits(value) for form in FORMS.values())


def is_torchao_tensor(value: Any) -> bool:
    """Whether it is one of torchao's own tensor subclasses."""
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and _is_torchao(type(value))


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    """The tensors inside a subclass, such as its codes and scales."""
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def _is_torchao(kind: type) -> bool:
    return kind.__module__.startswith("torchao.")


def _class_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _torchao_class(path: str, suits: Callable[[type], bool]) -> Any:
    """Only modules that are loaded are searched, so that a file cannot have another one run."""
    import_torchao()
    module, _, name = path.rpartition(".")
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not (isinstance(kind, type) and _is_torchao(kind) and suits(kind)):
        raise InputError(
            f"The saved model needs {path}, which is not among torchao's classes here. Install torchao, and "
            "import any prototype that the model uses."
        )
    return kind


def _wrapper_parts(tensor: Any) -> tuple[Any, ...]:
    shape = list(tensor.shape), list(tensor.stride())
    learning = isinstance(tensor, nn.Parameter), tensor.requires_grad
    return _class_name(tensor), inner_tensors(tensor), tensor.__tensor_flatten__()[1], *shape, *learning


def _wrapper(
    name: str,
    inner: dict[str, Tensor],
    context: Any,
    size: list[int],
    stride: list[int],
    is_parameter: bool,
    requires_grad: bool,
) -> Tensor:
    kind = _torchao_class(name, lambda kind: issubclass(kind, Tensor))
    tensor: Tensor = kind.__tensor_unflatten__(inner, context, torch.Size(size), tuple(stride))
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def _is_setting(kind: type) -> bool:
    return (
        issubclass(kind, Enum) or is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    )


def _setting_parts(setting: Any) -> tuple[Any, ...]:
    if isinstance(setting, Enum):
        return _class_name(setting), setting.name
    names = (
        [field.name for field in fields(setting) if field.init] if is_dataclass(setting) else setting._fields
    )
    return _class_name(setting), {name: getattr(setting, name) for name in names}


def _setting(name: str, content: Any) -> Any:
    kind = _torchao_class(name, _is_setting)
    return kind[content] if issubclass(kind, Enum) else kind(**content)


def _is_quantised(value: Any) -> bool:
    is_tensor = type(value) is Tensor and value.is_quantized
    return is_tensor and value.dtype in (torch.qint8, torch.quint8, torch.qint32)


def _quantised_parts(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return tensor.int_repr(), scales, zero_points, tensor.q_per_channel_axis()


def _quantised(codes: Tensor, scale: Any, zero_point: Any, axis: int | None = None) -> Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(codes, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(codes, scale, zero_point, axis)


def _is_packed_object(value: Any) -> bool:
    return isinstance(value, torch.ScriptObject) and value._type().qualified_name() in _PACKED


def _packed_object(state: Any, name: str) -> Any:
    """PyTorch packs the weights again, for the engine that is in use."""
    if name not in _PACKED:
        raise ValueError(f"{name} holds no packed weights")
    packed: Any = torch.ScriptObject.__new__(torch.ScriptObject)
    packed.__setstate__((state, name))
    return packed


# Saved models hold these names.
FORMS = {
    "torchao tensor": Form(is_torchao_tensor, _wrapper_parts, _wrapper),
    "torchao setting": Form(
        lambda value: _is_torchao(type(value)) and _is_setting(type(value)), _setting_parts, _setting
    ),
    "quantised tensor": Form(_is_quantised, _quantised_parts, _quantised),
    "packed weights": Form(_is_packed_object, lambda value: value.__getstate__(), _packed_object),
}
