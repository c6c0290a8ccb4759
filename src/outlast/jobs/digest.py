"""A hash of settings, data, models and functions that is the same in every process.

Pickles will not do: they hold memory addresses and the order of sets, and only name a function.
"""

import hashlib
import pickle
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outlast.jobs.code import parts_of_code

_PLAIN = (type(None), bool, int, float, complex, str, range, slice, np.dtype, torch.dtype, PurePath)


def digest(*values: object) -> str:
    """A hexadecimal SHA-256 of the values and of all that they hold."""
    total = hashlib.sha256()
    for piece in _pieces(values, {}):
        data = piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece
        total.update(b"%d:" % len(data))
        total.update(data)
    return total.hexdigest()


@cache
def own_source() -> str:
    """A digest of Outlast's code. Two installations from git can differ and still carry one version."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix)
    return digest([file.read_text(encoding="utf-8") for file in files])


def _pieces(value: Any, seen: dict[int, tuple[int, object]]) -> Iterator[Any]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, bytes):
        yield from ("bytes", value)
    elif type(value) in (tuple, list):
        yield f"{len(value)} items"
        for item in value:
            yield from _pieces(item, seen)
    elif isinstance(value, set | frozenset):
        yield from _pieces(sorted(map(digest, value)), seen)
    elif id(value) in seen:
        yield f"again {seen[id(value)][0]}"
    else:
        seen[id(value)] = len(seen), value  # Holding the object keeps its id from being used again.
        if isinstance(value, np.ndarray) and not value.dtype.hasobject and not value.dtype.names:
            yield f"{value.dtype.str}{value.shape}"
            yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        else:
            yield from _pieces(_parts(value), seen)


def _parts(value: Any) -> Any:
    """What an object is made of."""
    match value:
        case Tensor():
            return _tensor_parts(value)
        case np.ndarray():  # The padding between the fields of a record holds anything.
            return [(name, value[name]) for name in value.dtype.names or ()] or value.tolist()
        case torch.fx.Graph():  # Its nodes hold examples of tensors that have no values.
            return str(value), [node.target for node in value.nodes]
        case nn.Module():
            return _module_parts(value)
        case Mapping():
            return type(value), list(value.items()), getattr(value, "__dict__", None) or None
        case MethodType() | staticmethod() | classmethod():
            return value.__func__, getattr(value, "__self__", None)
        case property():
            return value.fget, value.fset
        case type() | FunctionType() | CodeType() | ModuleType():
            return parts_of_code(value)
    return _pickled_parts(value)


def _tensor_parts(tensor: Any) -> Any:
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        return [getattr(tensor, name) for name in names], context
    values = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    as_bytes = values.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return tensor.dtype, tuple(tensor.shape), tensor.device.type, tensor.requires_grad, as_bytes


def _module_parts(module: nn.Module) -> Any:
    attributes = nn.Module.__getstate__(module)
    if "get_compiler_config" in attributes:  # The wrapper of `torch.compile`, which holds addresses.
        return "compiled", list(module.children())
    return type(module), [(name, _without_handles(name, part)) for name, part in attributes.items()]


def _without_handles(name: str, attribute: Any) -> Any:
    """Hooks are keyed by a counter that the whole process shares."""
    return list(attribute.values()) if "_hooks" in name and isinstance(attribute, dict) else attribute


def _pickled_parts(value: Any) -> Any:
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError, ValueError, RuntimeError, pickle.PickleError:  # Such as a lock or an open file.
        return type(value), getattr(value, "__dict__", None)
    if isinstance(reduced, str):  # Only a name, as for a function behind a cache.
        return reduced, getattr(value, "__wrapped__", None)
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
