"""A fingerprint of settings, data and models that is the same in every process.

Pickles will not do: they hold memory addresses and the order of sets, and leave out a model's code.
"""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = (type(None), bool, int, float, complex, str, range, slice, np.dtype, torch.dtype, PurePath)


def digest(*values: object) -> str:
    """A hexadecimal digest that changes with any value, weight or line of the user's code in `values`."""
    total = hashlib.sha256()
    for piece in _Walk().pieces(values):
        data = piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece
        total.update(b"%d:" % len(data))
        total.update(data)
    return total.hexdigest()


@cache
def own_source() -> str:
    """A digest of Outlast's code. Two installations from git can differ and still carry one version."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix)
    return digest([file.read_text(encoding="utf-8") for file in files])


class _Walk:
    def __init__(self) -> None:
        # Holding each object keeps its id from being used again.
        self._seen: dict[int, tuple[int, object]] = {}

    def pieces(self, value: Any) -> Iterator[Any]:
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, bytes):
            yield from ("bytes", value)
        elif type(value) in (tuple, list):
            yield f"{len(value)} items"
            for item in value:
                yield from self.pieces(item)
        elif isinstance(value, set | frozenset):
            yield from self.pieces(sorted(map(digest, value)))
        elif id(value) in self._seen:
            yield f"again {self._seen[id(value)][0]}"
        else:
            self._seen[id(value)] = len(self._seen), value
            if isinstance(value, np.ndarray) and not value.dtype.hasobject and not value.dtype.names:
                yield f"{value.dtype.str}{value.shape}"
                yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            else:
                yield from self.pieces(_parts(value))


def _parts(value: Any) -> Any:
    """What an object is made of."""
    match value:
        case Tensor():
            return _tensor_parts(value)
        case np.ndarray():  # The padding between the fields of a record holds anything.
            return [(name, value[name]) for name in value.dtype.names or ()] or value.tolist()
        case nn.Module():
            return type(value), {name: _without_handles(name, part) for name, part in vars(value).items()}
        case Mapping():
            return list(value.items())
        case (
            type() | FunctionType() | CodeType() | ModuleType() | staticmethod() | classmethod() | property()
        ):
            return _code_parts(value)
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:  # A lock or an open file, which decides no result.
        return type(value)
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _without_handles(name: str, attribute: Any) -> Any:
    """Hooks are keyed by a counter that the whole process shares."""
    return list(attribute.values()) if "_hooks" in name and isinstance(attribute, dict) else attribute


def _tensor_parts(tensor: Any) -> Any:
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        return [getattr(tensor, name) for name in names], context
    values = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    as_bytes = values.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return tensor.dtype, tuple(tensor.shape), tensor.device.type, tensor.requires_grad, as_bytes


def _code_parts(value: Any) -> Any:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property):
        return value.fget
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    release = _release(value.__module__)
    if isinstance(value, type):
        own = {name: part for name, part in vars(value).items() if _is_behaviour(name, part)}
        return value.__qualname__, release or (own, value.__bases__)
    closure = [cell.cell_contents for cell in value.__closure__ or ()]
    if release:
        return value.__qualname__, release, closure
    return value.__code__, value.__defaults__, value.__kwdefaults__, closure, _globals_used(value)


def _globals_used(function: FunctionType) -> list[tuple[str, Any]]:
    """What a function's names stand for in its own module, and in the user's modules that it names."""
    names, scopes, used = _names(function.__code__), [function.__globals__], []
    for scope in scopes:
        found = [(name, scope[name]) for name in names if name in scope]
        used += found
        for _, value in found:
            is_users = isinstance(value, ModuleType) and not _release(value.__name__)
            if is_users and not any(vars(value) is known for known in scopes):
                scopes.append(vars(value))
    return used


def _is_behaviour(name: str, attribute: object) -> bool:
    is_constant = isinstance(attribute, (*_PLAIN, tuple)) and not name.startswith("__")
    return is_constant or isinstance(attribute, FunctionType | staticmethod | classmethod | property)


def _names(code: CodeType) -> list[str]:
    inner = [
        name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)
    ]
    return [*code.co_names, *inner]


@cache
def _release(module: str | None) -> str | None:
    """The name and version of a module that is part of a library; None for the user's own code."""
    package = (module or "").partition(".")[0]
    location = getattr(sys.modules.get(package), "__file__", None) or ""
    if package in {"outlast", *sys.stdlib_module_names} or "-packages" in location:
        return f"{module} {getattr(sys.modules.get(package), '__dict__', {}).get('__version__')}"
    return None
