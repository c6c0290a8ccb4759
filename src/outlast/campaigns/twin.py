"""A stand-in for the user's model, which can be run and damaged and leaves that untouched."""

import copy
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from outlast import calling
from outlast.calling import Inputs
from outlast.campaigns.subject import Subject
from outlast.campaigns.tensors import alike, memory_of, moved_to, tensors_in
from outlast.copying import copied
from outlast.errors import InputError

_SMALL_BUFFER = 2**16  # Larger ones are weights or tables.


class Twin:
    """A copy of a model in evaluation mode, which borrows the original's tensors until one must be written.

    Each call starts from the state that the model was given in, or it could carry one fault over to the next.
    """

    def __init__(self, subject: Subject) -> None:
        self.model, self._borrowed = _borrowing_copy(subject.model)
        self.state: dict[str, Any] = self.model.eval().state_dict(keep_vars=True)
        # Where each tensor lay at first.
        self.memories = {name: memory_of(t) for name, t in self.state.items() if isinstance(t, Tensor)}
        self._criterion = subject.criterion
        self._custom = [part for part in self.model.modules() if not _is_stock(part)]
        self._namespaces = [(space, dict(space)) for space in _namespaces(self.model) if self._custom]
        self._scratch: list[Tensor] = []  # What the model may write to. Each call gets copies.
        self._seed: Callable[[int], object] | None = None
        self._probe = calling.take(subject.inputs, slice(2))
        self._audit = _Audit(set(self._borrowed))
        try:
            self._run_audit()
        except Exception as error:
            raise InputError(f"The model fails on the first rows of the inputs: {error!r}") from error
        if not self._audit.objects.isdisjoint(map(id, subject.model.parameters())):
            raise InputError(
                "A copy of the model still runs the original's weights, so no fault would reach them. "
                "Does it use a global variable? Make that an attribute of a module."
            )

    @property
    def writes_itself(self) -> bool:
        """Whether running the model was seen to change its tensors."""
        return self._audit.wrote

    def reads(self, name: str) -> bool:
        """Whether the model was seen to use a tensor of its state, or could not be watched to the end."""
        return self._audit.wrote or self.memories[name] in self._audit.memories

    def answer(self, inputs: Inputs) -> Tensor:
        """The part of the model's output that is judged. The model may write to the inputs."""
        if self._seed:
            self._seed(0)
        kept = [tensor.data for tensor in self._scratch]
        try:
            _point(self._scratch, copy.deepcopy(kept) if kept else kept)
            return self._criterion.answer(self.model, inputs)
        finally:
            _point(self._scratch, kept)
            for namespace, saved in self._namespaces:
                namespace.clear()
                namespace.update(saved)

    def own(self, name: str) -> None:
        """Stop borrowing a tensor of the state, so that it can be written to."""
        self._own(self.memories[name])

    def set_apart(self) -> None:
        """Get ready for a model of which little is known: it may write anywhere, or draw random numbers."""
        for memory in list(self._borrowed):
            self._own(memory)
        buffers = (buffer for module in self._custom for buffer in module.buffers(recurse=False))
        self._scratch = self._scratch or [buffer for buffer in buffers if buffer.numel() <= _SMALL_BUFFER]
        self._seed = (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed
        if not alike(*(self.answer(calling.each(torch.clone, self._probe)) for _ in range(2))):
            raise InputError(
                "The healthy model answers differently from one call to the next, so no fault can be blamed. "
                "Draw its random numbers with PyTorch, and keep its state in buffers or attributes."
            )

    @torch.inference_mode(False)
    def _own(self, memory: int) -> None:
        if sharing := self._borrowed.pop(memory, None):
            private = sharing[0].untyped_storage().clone()
            _point(sharing, [moved_to(private, tensor) for tensor in sharing])

    def _run_audit(self) -> None:
        lent = [tensor for sharing in self._borrowed.values() for tensor in sharing]
        views = [tensor.data for tensor in lent]
        try:
            with self._audit:
                self.answer(calling.each(torch.clone, self._probe))
        except Exception:
            if not self._audit.wrote:
                raise
        # Assigning to `.data` is a write that no operator shows.
        self._audit.wrote |= any(memory_of(a) != memory_of(b) for a, b in zip(lent, views, strict=True))
        if self._audit.wrote:
            _point(lent, views)
            self._scratch = lent


@contextmanager
def evaluating() -> Iterator[None]:
    """A block to run a twin in: no gradients, and no `torch.compile`, whose code would ignore new hooks."""
    is_loaded = "torch._dynamo" in sys.modules  # Importing it would take a second.
    with torch.no_grad(), torch.compiler.set_stance("force_eager") if is_loaded else nullcontext():
        yield


class Watcher(TorchDispatchMode):
    """Sees each operator that runs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it. `evaluating` does that job.


class _Audit(Watcher):
    """Notes the tensors that operators use, and stops short of the first write to `protected` memory."""

    def __init__(self, protected: set[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.objects: set[int] = set()
        self.memories: set[int] = set()
        self.wrote = False
        self._protected = protected

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        used = tensors_in([args, list(kwargs.values())])
        self.objects.update(map(id, used))
        self.memories.update(map(memory_of, used))
        if op._schema.is_mutable:
            formal = op._schema.arguments
            given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
            written = tensors_in([given.get(argument.name) for argument in formal if argument.is_write])
            if not self._protected.isdisjoint(map(memory_of, written)):
                self.wrote = True
                raise PermissionError("The tensor is borrowed.")
        return op(*args, **kwargs)


def _borrowing_copy(model: nn.Module) -> tuple[nn.Module, dict[int, list[Tensor]]]:
    """A deep copy whose plain tensors share the original's memory, and those tensors by their memory."""
    copies: dict[int, Any] = {}
    borrowed = defaultdict(list)
    for value in (value for namespace in _namespaces(model) for value in namespace.values()):
        if type(value) is OrderedDict and not value:  # Empty tables of hooks are most of `deepcopy`'s work.
            copies[id(value)] = OrderedDict()
        elif id(value) not in copies and _can_borrow(value):
            is_parameter = isinstance(value, nn.Parameter)
            copies[id(value)] = nn.Parameter(value.data, value.requires_grad) if is_parameter else value.data
            borrowed[memory_of(value)].append(copies[id(value)])
    return copied(model, copies), dict(borrowed)


def _can_borrow(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_quantized


def _namespaces(model: nn.Module) -> list[dict[str, Any]]:
    """The dictionaries in which a model's modules keep their attributes and tensors."""
    found = (space for part in model.modules() for space in (vars(part), part._parameters, part._buffers))
    return [space for space in found if isinstance(space, dict)]  # TorchScript's are not.


def _is_stock(module: nn.Module) -> bool:
    """Whether a module is one of PyTorch's own layers, which keep no state in evaluation mode."""
    return type(module).__module__.startswith("torch.nn.modules.") and not calling.is_altered(module)


def _point(tensors: list[Tensor], contents: list[Tensor]) -> None:
    for tensor, content in zip(tensors, contents, strict=True):
        tensor.data = content
