"""A fingerprint of settings, data and models that is the same in every process.

Pickles will not do: they hold memory addresses and the order of sets, and leave out a model's code.
"""

import dis
import hashlib
import pickle
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = (type(None), bool, int, float, complex, str, range, slice, np.dtype, torch.dtype, PurePath)
_METHODS = (FunctionType, staticmethod, classmethod, property)


def digest(*values: object) -> str:
    """A hexadecimal digest that changes with any value, weight or line of the user's code in `values`."""
    total = hashlib.sha256()
    for piece in _Walk().whole(values):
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
        self._modules: list[ModuleType] = []
        self._names: dict[str, None] = {}

    def whole(self, value: Any) -> Iterator[Any]:
        """The value, and then whatever its code names in the user's modules, however it is handed them."""
        yield from self.pieces(value)
        done: set[tuple[int, str]] = set()
        while found := [
            (place, name)
            for place, module in enumerate(self._modules)
            for name in self._names
            if name in vars(module) and (place, name) not in done
        ]:
            done.update(found)
            yield from self.pieces([(name, vars(self._modules[place])[name]) for place, name in found])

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
            if _is_users_module(value):
                self._modules.append(value)
            elif isinstance(value, CodeType):
                self._names.update(dict.fromkeys(_names([value])))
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
        case torch.fx.Graph():  # Its nodes hold examples of tensors that have no values.
            return str(value), [node.target for node in value.nodes]
        case nn.Module():
            return _module_parts(value)
        case Mapping() if _release(type(value).__module__):
            return list(value.items())
        case Mapping():
            return list(value.items()), type(value), getattr(value, "__dict__", None)
        case MethodType():
            return value.__func__, value.__self__
        case (
            type() | FunctionType() | CodeType() | ModuleType() | staticmethod() | classmethod() | property()
        ):
            return _code_parts(value)
    return _pickled_parts(value)


def _pickled_parts(value: Any) -> Any:
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError, ValueError, RuntimeError, pickle.PickleError:
        # A library's lock or open file decides no result.
        return type(value), None if _release(type(value).__module__) else getattr(value, "__dict__", None)
    if isinstance(reduced, str):  # Only a name, as for a function behind a cache.
        return (reduced, value.__wrapped__) if hasattr(value, "__wrapped__") else reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _module_parts(module: nn.Module) -> Any:
    if "_orig_mod" in module._modules:  # The wrapper of `torch.compile`.
        return "compiled", module._orig_mod
    return type(module), {name: _without_handles(name, part) for name, part in vars(module).items()}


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
        # Whoever holds a module may read any of it.
        return value.__name__, None if _release(value.__name__) else _source(value)
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
    if isinstance(value, type):
        own = {name: part for name, part in vars(value).items() if _is_behaviour(name, part)}
        return value.__qualname__, _release(value.__module__) or (own, value.__bases__, type(value))
    closure = [_held(cell) for cell in value.__closure__ or ()]
    # A wrapper borrows the `__module__` of what it wraps.
    if release := _release(value.__globals__.get("__name__")):
        return value.__qualname__, release, closure
    defaults = value.__defaults__, value.__kwdefaults__
    return value.__code__, defaults, closure, vars(value), _globals_used(value)


def _source(module: ModuleType) -> bytes | None:
    path = Path(vars(module).get("__file__") or "")
    return path.read_bytes() if path.is_file() else None


def _held(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # A variable that was never set.
        return None


def _globals_used(function: FunctionType) -> list[Any]:
    """What a function's names stand for in its own module, and the user's modules that it imports."""
    codes, scope = _codes(function.__code__), function.__globals__
    imported = filter(_is_users_module, _imported(codes, scope.get("__package__")))
    return [*((name, scope[name]) for name in _names(codes) if name in scope), *imported]


def _names(codes: list[CodeType]) -> list[str]:
    names = [name for code in codes for name in code.co_names]
    if {"getattr", "globals", "vars"}.intersection(names):  # These take names as text.
        names += [text for code in codes for text in code.co_consts if isinstance(text, str)]
    return names


def _imported(codes: list[CodeType], package: str | None) -> Iterator[ModuleType | None]:
    """The modules that `import` statements in a function may stand for."""
    for step in (step for code in codes for step in dis.get_instructions(code)):
        if step.opname == "IMPORT_NAME":
            parents = (package or "").split(".")
            for depth in range(len(parents) + 1):  # It may be relative.
                yield sys.modules.get(".".join(filter(None, [*parents[:depth], step.argval])))


def _is_users_module(value: object) -> bool:
    return isinstance(value, ModuleType) and not _release(value.__name__)


def _is_behaviour(name: str, attribute: object) -> bool:
    """Python's own entries in a class are left out: some hold line numbers, and some appear on first use."""
    return not name.startswith("__") or isinstance(attribute, _METHODS)


def _codes(code: CodeType) -> list[CodeType]:
    """A function's code, and that of the functions inside it."""
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _codes(each))]


@cache
def _release(module: str | None) -> str | None:
    """The name and version of a module that is part of a library; None for the user's own code."""
    package = (module or "").partition(".")[0]
    location = getattr(sys.modules.get(package), "__file__", None) or ""
    if package in {"outlast", *sys.stdlib_module_names} or "-packages" in location:
        return f"{module} {getattr(sys.modules.get(package), '__dict__', {}).get('__version__')}"
    return None
