"""Sending models, data and code to another process."""

import io
from collections import OrderedDict
from contextlib import nullcontext
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.hooks import RemovableHandle

from outlast.copying import ModelPickler
from outlast.errors import InputError
from outlast.jobs.code import LAZY_IMPORT, is_users_code, resolved
from outlast.jobs.digest import digest

_OPERATORS = type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)


def pack(value: object) -> bytes:
    """`value` as bytes, with the means to check that the user's code in it is the same on arrival."""
    code: list[object] = []

    class Pickler(ModelPickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, _Check):  # It comes last, when all the code has been met.
                return _require_same, (list(code), digest(code))
            if is_users_code(part):
                code.append(part)
            return _reduced(part) or super().reducer_override(part)

    # Unlike a plain pickle, `torch.save` keeps tensors that share memory together.
    pickling = SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)
    # On arrival a handle moves the count of hooks on, or a new hook could take the place of one in `value`.
    torch.save(
        (value, RemovableHandle(OrderedDict()), _Check()),
        file := io.BytesIO(),
        pickling,
        cloudpickle.DEFAULT_PROTOCOL,
    )
    return file.getvalue()


def unpack(packed: bytes) -> Any:
    """The value that `pack` was given."""
    return torch.load(io.BytesIO(packed), weights_only=False)[0]


def _reduced(part: Any) -> tuple[Any, ...] | None:
    """How to rebuild what cannot be pickled as it is."""
    if isinstance(part, LAZY_IMPORT):
        return resolved, (resolved(part),)
    match part:
        case fx.GraphModule():  # Its own way is to trace the code again, which an exported one cannot do.
            return _new, (type(part).__base__,), vars(part), None, None, _restore_graph_module
        case fx.Node():  # Its `meta` holds examples of tensors that have no values.
            return _new, (fx.Node,), part.__getstate__() | {"meta": {}}
        case nn.Module() if is_parametrized(part):
            return _new, (type(part),), vars(part)
    if type(part).__name__ == "DynamoConfigPatchProxy":  # A compiler's hint, on an export's input checks.
        return nullcontext, ()
    if isinstance(part, _OPERATORS):
        return _operator, (str(part),)
    return None


def _new(cls: Any) -> Any:
    return cls.__new__(cls)


def _restore_graph_module(module: fx.GraphModule, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)
    module.recompile()


def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)


class _Check:
    """Unpickling this calls `_require_same`."""


def _require_same(code: list[object], expected: str) -> None:
    """A worker imports modules afresh, so it misses what the caller set in them, and sees later edits."""
    if digest(code) != expected:
        raise InputError("A worker's imports of your modules hold other code or values than the caller's.")
