"""Copying a model, here or for another process, so that nothing in the copy still leads to the original."""

import copy
import io
import pickle
import weakref
from threading import Lock, RLock, Thread
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from outlast.errors import InputError

type Memo = dict[int, Any]
# Loading a class would rewrite the user's own, and a hook may well log to a file.
_SHARED = type, ModuleType, io.IOBase, Thread, weakref.ref
_LOCKS = Lock, type(RLock())


def copied[Model: nn.Module](model: Model, memo: Memo | None = None) -> Model:
    """`copy.deepcopy`, also for a model that is pruned, or has a wrapped `forward`, a hook or a lock.

    It goes through cloudpickle, since `deepcopy` would leave a closure running the original's weights.
    """
    memo = {} if memo is None else memo
    modules, file = list(model.modules()), io.BytesIO()
    try:
        with torch.no_grad():
            (writer := _Writer(file, memo)).dump(modules)
            twins: list[Model] = _Reader(file.getvalue(), writer.aside).load()
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(f"Cannot copy the model, so as to leave yours untouched: {error}") from error
    memo.update(zip(map(id, modules), twins, strict=True))
    return twins[0]


class ModelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Cloudpickle's, also for a model that holds a lock or the hooks of transformers."""

    def reducer_override(self, value: object) -> Any:
        kind = type(value)
        if kind in _LOCKS:
            return kind, ()
        # The hooks for `output_hidden_states` report to this global of transformers, so it goes by name.
        if kind.__name__ == "CompileableContextVar":
            return "_active_collector"
        return super().reducer_override(value)


class _Writer(ModelPickler):
    """Sets aside what is shared, and what copies itself, as tensors and exported modules do."""

    def __init__(self, file: io.BytesIO, copies: Memo) -> None:
        super().__init__(file)
        self._copies = copies
        self.aside: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        if id(value) in self._copies:
            value = self._copies[id(value)]
        elif isinstance(value, Tensor) and not value.is_leaf:  # As pruning leaves them.
            value = value.detach().clone()
        elif hasattr(type(value), "__deepcopy__"):
            value = copy.deepcopy(value, self._copies)
        elif not isinstance(value, _SHARED):
            return None
        self.aside.append(value)
        return len(self.aside) - 1


class _Reader(pickle.Unpickler):
    def __init__(self, content: bytes, aside: list[object]) -> None:
        super().__init__(io.BytesIO(content))
        self._aside = aside

    def persistent_load(self, place: int) -> object:
        return self._aside[place]
