"""The tensors in whatever a model returns, by name. What they mean is for a task to say."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from outlast import batches
from outlast.batches import Batch

# The names under which a Hugging Face output holds what is no part of the answer.
_BY_PRODUCTS = (
    "loss",
    "loss_dict",
    "cache",
    "cache_params",
    "past_key_values",
    "hidden_states",
    "attentions",
)


def heads_of(output: Any) -> dict[str, Any]:
    """The parts of an output, under their keys or places, such as "boxes" or "1.0"."""
    found: dict[str, Any] = {}
    map_heads(found.__setitem__, output)
    return found


def map_heads(function: Callable[[str, Any], Any], output: Any, name: str = "") -> Any:
    """An output with `function(name, part)` in the place of each part."""
    if isinstance(output, Tensor):
        return function(name, output)

    def mapped(key: object, part: Any) -> Any:
        return None if part is None else map_heads(function, part, f"{name}.{key}" if name else str(key))

    if is_from_transformers(output):
        by_products = (*_BY_PRODUCTS, "last_hidden_state") if "logits" in output else _BY_PRODUCTS
        return {key: mapped(key, part) for key, part in output.items() if not key.endswith(by_products)}
    if isinstance(output, Mapping):
        return {key: mapped(key, part) for key, part in output.items()}
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return type(output)(*map(mapped, output._fields, output, strict=True))
    if isinstance(output, tuple | list):
        return type(output)(mapped(place, part) for place, part in enumerate(output))
    if is_dataclass(output) or isinstance(output, SimpleNamespace):
        return SimpleNamespace({key: mapped(key, part) for key, part in vars(output).items()})
    return function(name, output)


def is_from_transformers(output: object) -> bool:
    """Whether an output is one of that library's, without importing it."""
    return any(kind.__name__ == "ModelOutput" for kind in type(output).__mro__)


def finite_along(values: Tensor, axis: int = -1) -> Tensor:
    """Whether every number along an axis is finite."""
    return (values * 0).sum(axis) == 0  # Several times as fast as `isfinite().all(axis)`.


def finite_rows(outputs: Batch) -> Tensor:
    """Whether each row is free of NaN and infinity."""
    first, *others = (finite_along(each.reshape(len(each), -1)) for each in batches.tensors(outputs))
    for other in others:
        first = first & other
    return first
