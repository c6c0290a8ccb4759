"""The calls of a model's modules in one healthy pass: what each gave, and whether that is all it did."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from outlast.campaigns.workload import Workload
from outlast.evaluation.audit import Watcher, written_by
from outlast.evaluation.model_copy import ModelCopy
from outlast.evaluation.tensors import memory_of, tensors_in

type Handler = Callable[[nn.Module, Callable[[], Any], tuple[Any, ...]], Any]


@dataclass(eq=False)
class Call:
    """One call of a module. Those inside it follow it in the pass, up to the place `after`.

    It `uses` some weights itself, and its own output, and `reaches` all that it and those inside it use.
    """

    module: nn.Module | None
    after: int = 0
    uses: set[Any] = field(default_factory=set)
    reaches: set[Any] = field(default_factory=set)
    output: Any = None
    tensors: list[Tensor] = field(default_factory=list)  # Those of the output, if it is kept.
    is_pure: bool = True  # Whether its output is its only effect.

    @property
    def is_kept(self) -> bool:
        """Whether its output can stand in for it."""
        return bool(self.tensors)


class HealthyPass(Watcher):
    """The `calls` of a pass, in the order that they began, and its `outputs`. The first is the task's.

    The outputs that it keeps, up to `memory` bytes, are inference tensors: writing to one raises an error.
    """

    def __init__(self, model_copy: ModelCopy, workload: Workload, memory: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls, self._room = [Call(None)], memory
        self._open: tuple[Call, ...] = (self.calls[0],)
        self._makers: dict[int, tuple[Call, ...]] = {}  # For each memory, the calls open when it was made.
        self._keepers: dict[int, list[Call]] = {}
        self._covered: list[Call] = []
        with model_copy.fresh(), intercepted(model_copy.model, self._called):
            self._weights: dict[int, list[str]] = {}
            for name, site in model_copy.sites.items():
                if site.write_back is None:
                    self._weights.setdefault(memory_of(site.tensor), []).append(name)
            with torch.inference_mode(), self:
                self.outputs = workload.predicted(model_copy.model)

    def see(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # A literal comes from outside the operators, and may lie where another tensor lay.
        given = [] if op is torch.ops.aten.lift_fresh.default else [args, list(kwargs.values())]
        read = set(map(memory_of, tensors_in(given)))
        for memory in read:
            self._note(*self._weights.get(memory, ()))
            for call in self._makers.get(memory, ()):
                if call.after and call not in self._keepers.get(memory, ()):  # As from a hook that collects.
                    self._drop(call)
        for memory in map(memory_of, written_by(op, args, kwargs)):
            makers = self._makers.get(memory, ())
            for call in [*self._keepers.get(memory, ()), *(k for k in self._open if k not in makers)]:
                self._drop(call)
        result = op(*args, **kwargs)
        self._makers |= dict.fromkeys(set(map(memory_of, tensors_in(result))) - read, self._open)
        return result

    def _called(self, module: nn.Module, forward: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        call, first, outer = Call(module), len(self.calls), self._open
        self.calls.append(call)
        self._open = (*outer, call)
        self._note(module)
        try:
            output = forward()
        finally:
            self._open, call.after = outer, len(self.calls)
        if call.is_pure:
            with suppress(TypeError, copy.Error):
                call.output, call.tensors = shared(output)
        for tensor in call.tensors:
            self._room -= tensor.untyped_storage().nbytes() * (memory_of(tensor) not in self._keepers)
            self._keepers.setdefault(memory_of(tensor), []).append(call)
        # An early layer has few weights and a large output, so what lies inside it is the first to go.
        inner = [each for each in self.calls[first + 1 :] if each.is_kept] if call.is_kept else []
        self._covered += inner
        while self._room < 0:
            self._drop(self._covered.pop(0) if self._covered else next(k for k in self.calls if k.is_kept))
        return output

    def _note(self, *used: Any) -> None:
        if used:
            self._open[-1].uses.update(used)
            for call in self._open:
                call.reaches.update(used)

    def _drop(self, call: Call) -> None:
        for tensor in call.tensors:
            (keepers := self._keepers[memory_of(tensor)]).remove(call)
            if not keepers:
                del self._keepers[memory_of(tensor)]
                self._room += tensor.untyped_storage().nbytes()
        call.output, call.tensors, call.is_pure = None, [], False


@contextmanager
def intercepted(model: nn.Module, handler: Handler) -> Iterator[None]:
    """A block in which `handler(module, forward, args)` answers for each module. Its hooks still run."""

    def call(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return handler(module, partial(forward, *args, **kwargs), args)

    modules = [module for module in model.modules() if "forward" not in vars(module)]
    for module in modules:
        vars(module)["forward"] = partial(call, module, module.forward)
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["forward"]


def shared(output: Any) -> tuple[Any, list[Tensor]]:
    """A copy of an output's lists and other containers around the very same tensors, and those."""
    if isinstance(output, Tensor):
        return output, [output]
    with _Sharing() as sharing:
        return copy.deepcopy(output), sharing.tensors


class _Sharing(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.__deepcopy__:
            return function(*args, **(kwargs or {}))
        self.tensors.append(args[0])
        return args[0]
