"""How a detector's alarm reaches the caller, past a model's own outputs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

from outlast.errors import InputError
from outlast.faults.hooks import InertInCopies

_OWN: ContextVar[tuple[Alarms, ...]] = ContextVar("alarms", default=())
_OPEN: list[Alarms] = []  # In any thread. Compiled code can read this, and is compiled again when it changes.
_HOOKS = Lock()
_UNCOMPILED: dict[object, Callable[..., None]] = {}


class Alarms:
    """What a model's detectors made of its last pass in a `with outlast.alarms(model)` block."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._modules = model, set(model.modules())
        self._by: dict[str, Tensor] = {}
        self._quiet: Tensor | None = None
        self._earlier: Tensor | None = None

    @property
    def by(self) -> dict[str, Tensor]:
        """The detectors that fired, by name, each with its own `rows`."""
        if self._quiet is None:
            raise InputError("The model has not run. Call it as model(x), in the block's own thread.")
        return {name: rows for name, rows in self._by.items() if rows.any()}

    @property
    def rows(self) -> Tensor:
        """For each row of the input, whether its answer is not to be trusted."""
        fired = self.by.values()
        assert self._quiet is not None
        return torch.stack([self._quiet, *fired]).any(0)

    @property
    def any(self) -> bool:
        """Whether any row has an alarm."""
        return bool(self.by)

    @property
    def ever(self) -> Tensor:
        """`rows`, over all passes of the block: for an answer that takes several, as generated text does."""
        return self.rows if self._earlier is None else self.rows | self._fitted(self._earlier)

    def __repr__(self) -> str:
        if self._quiet is None:
            return "Alarms(no pass yet)"
        return f"Alarms({int(self.rows.sum())} of {len(self.rows)} rows, by {list(self.by)})"

    def _begin(self, inputs: Any) -> None:
        if self._quiet is not None:
            self._earlier = self.ever
        first = next(_batched(inputs), torch.empty(1))
        self._by, self._quiet = {}, torch.zeros(len(first), dtype=torch.bool, device=first.device)

    def _hear(self, name: str, rows: Tensor) -> None:
        if self._quiet is not None:
            self._by[name] = self._by.get(name, self._quiet) | self._fitted(rows)

    def _fitted(self, rows: Tensor) -> Tensor:
        """An alarm that does not have an entry for each row is for all of them."""
        assert self._quiet is not None
        return (rows if rows.shape == self._quiet.shape else rows.any()).to(self._quiet.device)


@contextmanager
def alarms(model: nn.Module) -> Iterator[Alarms]:
    """Run a model's detectors for the length of a `with` block. Outside one they are idle, and cost nothing.

    A block hears only its own thread, so threads can share a model.

    Args:
        model: Any module. One with no detector never raises an alarm.

    Yields:
        The `Alarms` of the last pass: `rows`, `any` and `by`.

    >>> import outlast, torch
    >>> model = torch.nn.Linear(4, 3)
    >>> with outlast.alarms(model) as alarms:
    ...     y = model(torch.ones(2, 4))
    >>> alarms.rows, alarms.any, alarms.by
    (tensor([False, False]), False, {})
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module to listen to; got {type(model).__name__}.")
    heard = Alarms(model)
    with _HOOKS:
        hook = model.register_forward_pre_hook(InertInCopies(begin_pass), prepend=True, with_kwargs=True)
        _OPEN.append(heard)
    token = _OWN.set((*_OWN.get(), heard))
    try:
        yield heard
    finally:
        with _HOOKS:
            hook.remove()
            _OPEN.remove(heard)
        _OWN.reset(token)


def begin_pass(model: nn.Module, args: Any, kwargs: Any = None) -> None:
    """Tell those who listen to this very module that it starts on new rows."""
    # PyTorch passes no keywords to a hook that another thread is just adding or removing.
    if _OPEN and kwargs is not None:
        _eagerly(_begin, model, (args, kwargs))


def detect(module: nn.Module, name: str, detector: Callable[..., Tensor | None], *args: Any) -> None:
    """Run a module's detector if anyone listens. It gives a bool for each row, one for all, or None."""
    if _OPEN:
        _eagerly(_detect, module, name, detector, args)


def _begin(model: nn.Module, inputs: Any) -> None:
    for each in _OWN.get():
        if each._model is model:
            each._begin(inputs)


def _detect(module: nn.Module, name: str, detector: Callable[..., Tensor | None], args: Any) -> None:
    if listeners := [each for each in _OWN.get() if module in each._modules]:
        with torch.no_grad():
            rows = detector(*args)
        if rows is not None:
            for each in listeners:
                each._hear(name, rows)


def _eagerly(function: Callable[..., None], *args: Any) -> None:
    """Call it outside any compiled graph. An exported one has no way to raise an alarm."""
    if "torch._dynamo" not in sys.modules:  # Importing it would take a second.
        function(*args)
    elif not torch.compiler.is_exporting():
        if function not in _UNCOMPILED:
            _UNCOMPILED[function] = torch.compiler.disable(function)
        _UNCOMPILED[function](*args)


def _batched(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.ndim:
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _batched(item)
