"""Copying a model so that nothing in the copy still leads to the original."""

import copy
import io
import pickle
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypeVar

import cloudpickle
from torch import Tensor, nn

from outlast.errors import InputError

Model = TypeVar("Model", bound=nn.Module)
Memo = dict[int, Any]


def copied(model: Model, memo: Memo | None = None) -> Model:
    """`copy.deepcopy`, also for a model that is pruned, or has a wrapped `forward` or a hook."""
    memo, modules = {} if memo is None else memo, list(model.modules())
    attributes = [value for module in modules for value in vars(module).values()]
    hooks = [
        hook
        for each in modules
        for hook in (*each._forward_pre_hooks.values(), *each._forward_hooks.values())
    ]
    memo.update({id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor) and not t.is_leaf})
    try:
        if id(model) not in memo and any(map(_is_local_function, attributes + hooks)):
            memo[id(model)] = _with_its_functions(model, memo)
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(f"Cannot copy the model, so as to leave yours untouched: {error}") from error


def _is_local_function(value: object) -> bool:
    """`deepcopy` leaves these as they are, so they would go on running the original's weights."""
    if isinstance(value, partial | MethodType):
        return _is_local_function(value.func if isinstance(value, partial) else value.__func__)
    return isinstance(value, FunctionType) and bool(
        value.__closure__ or "<" in value.__qualname__ or value.__module__ == "__main__"
    )


def _with_its_functions(model: nn.Module, memo: Memo) -> Any:
    aside: list[object] = []

    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, type | Tensor):
                return None
            aside.append(copy.deepcopy(value, memo))
            return len(aside) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return aside[place]

    Writer(file := io.BytesIO()).dump(model)
    return Reader(io.BytesIO(file.getvalue())).load()
