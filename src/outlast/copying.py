"""Copying a model so that nothing in the copy still leads to the original."""

import copy
import io
import pickle
from collections import OrderedDict
from functools import partial
from threading import Lock, RLock, Thread
from types import FunctionType, MethodType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from outlast.errors import InputError

Memo = dict[int, Any]
# Loading a class would rewrite the user's own, and a hook may well log to a file.
_SHARED = type, io.IOBase, type(Lock()), type(RLock()), Thread


def copied[Model: nn.Module](model: Model, memo: Memo | None = None) -> Model:
    """`copy.deepcopy`, also for a model that is pruned, or has a wrapped `forward` or a hook."""
    memo = {} if memo is None else memo
    modules = list(model.modules())
    parts = [part for module in modules if not _copies_itself(module) for part in _parts(module)]
    for part in parts:
        if type(part) is OrderedDict and not part:  # Empty tables of hooks are most of `deepcopy`'s work.
            memo.setdefault(id(part), OrderedDict())
        elif isinstance(part, Tensor) and not part.is_leaf:  # As pruning leaves them.
            memo[id(part)] = part.detach().clone()
    try:
        with torch.no_grad():
            if id(model) not in memo and any(map(_is_local_function, filter(callable, parts))):
                memo[id(model)] = _with_its_functions(model, memo)
            twin = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(f"Cannot copy the model, so as to leave yours untouched: {error}") from error
    return twin


def _parts(module: nn.Module) -> list[Any]:
    return [*vars(module).values(), *module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _copies_itself(value: object) -> bool:
    """As tensors do, and exported and parametrised modules."""
    return isinstance(value, Tensor | nn.Module) and hasattr(type(value), "__deepcopy__")


def _is_local_function(value: object) -> bool:
    """`deepcopy` leaves these as they are, so they would go on running the original's weights."""
    if isinstance(value, partial):
        return _is_local_function(value.func)
    if isinstance(value, MethodType):
        of_its_class = getattr(type(value.__self__), getattr(value, "__name__", ""), None)
        return value.__func__ is not of_its_class and _is_local_function(value.__func__)
    if not isinstance(value, FunctionType):
        return hasattr(value, "__wrapped__") and _is_local_function(value.__wrapped__)
    return bool(value.__closure__) or "<" in value.__qualname__ or value.__module__ == "__main__"


def _with_its_functions(model: nn.Module, memo: Memo) -> Any:
    """A copy through cloudpickle, which copies functions with all that they refer to."""
    aside: list[object] = []

    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            is_shared = isinstance(value, _SHARED)
            if not (is_shared or _copies_itself(value)):
                return None
            aside.append(value if is_shared else copy.deepcopy(value, memo))
            return len(aside) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return aside[place]

    Writer(file := io.BytesIO()).dump(model)
    return Reader(io.BytesIO(file.getvalue())).load()
