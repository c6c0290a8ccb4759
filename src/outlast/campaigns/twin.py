"""A stand-in for the user's model, which can be run and damaged and leaves that untouched."""

import copy
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from outlast import calling
from outlast.calling import Inputs
from outlast.campaigns.subject import Subject
from outlast.campaigns.tensors import alike, memory_of, moved_to
from outlast.campaigns.watching import Audit
from outlast.copying import copied
from outlast.errors import InputError
from outlast.layers import is_stock

_SMALL_BUFFER = 2**16  # Larger ones are weights or tables.


class Twin:
    """A copy of a model in evaluation mode, which borrows the original's tensors until one must be written.

    Each call starts from the state that the model was given in, or it could carry one fault over to the next.
    `memories` says where each tensor of the `state` lay when the twin was made.
    """

    def __init__(self, subject: Subject) -> None:
        self.model, self._borrowed = _borrowing_copy(subject.model)
        self._tensors = [tensor for sharing in self._borrowed.values() for tensor in sharing]
        if any(part.training for part in self.model.modules()):
            if any(type(part).train is not nn.Module.train for part in self.model.modules()):
                self._own_all()  # It may merge weights as it changes mode, as LoRA layers do.
            calling.set_mode(self.model, training=False)
        self.state: dict[str, Any] = self.model.state_dict(keep_vars=True)
        self.memories = {name: memory_of(t) for name, t in self.state.items() if isinstance(t, Tensor)}
        self._criterion = subject.criterion
        # Stock layers keep no state in evaluation mode.
        self._custom = [part for part in self.model.modules() if not is_stock(part)]
        self._namespaces = [(space, dict(space)) for space in _namespaces(self.model)] if self._custom else []
        self._scratch: list[Tensor] = []  # What the model may write to. Each call gets copies.
        self._may_draw = False
        self._probe, self._audit = self._first_call(subject.inputs)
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
        torch.clear_autocast_cache()  # Its casts of the weights would hide a new fault.
        if self._may_draw:
            calling.reseed(0)
        for namespace, saved in self._namespaces:
            namespace.clear()
            namespace.update(saved)
        kept = [tensor.data for tensor in self._scratch]
        try:
            _point(self._scratch, copy.deepcopy(kept) if kept else kept)
            return self._criterion.answer(self.model, inputs)
        finally:
            _point(self._scratch, kept)

    def own(self, name: str) -> None:
        """Stop borrowing a tensor of the state, so that it can be written to."""
        self._own(self.memories[name])

    def set_apart(self) -> None:
        """Get ready for a model of which little is known: it may write anywhere, or draw random numbers."""
        self._own_all()
        buffers = (buffer for module in self._custom for buffer in module.buffers(recurse=False))
        self._scratch = self._scratch or [buffer for buffer in buffers if buffer.numel() <= _SMALL_BUFFER]
        self._may_draw = True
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

    def _own_all(self) -> None:
        for memory in list(self._borrowed):
            self._own(memory)

    def _first_call(self, inputs: Inputs) -> tuple[Inputs, Audit]:
        """Watch the model on two rows or, if it is built for one size of batch, on all."""
        for probe in (calling.take(inputs, slice(2)), inputs):
            try:
                return probe, self._audited(probe)
            except InputError:
                raise
            except Exception as error:
                failure = error
        raise InputError(f"The model fails on these inputs: {failure!r}") from failure

    def _audited(self, inputs: Inputs) -> Audit:
        held = self._tensors
        contents = [tensor.data for tensor in held]
        audit = Audit(protected=set(map(memory_of, held)))
        with suppress(PermissionError), audit:
            self.answer(calling.each(torch.clone, inputs))
        # Assigning to `.data` is a write that no operator shows.
        audit.wrote |= list(map(memory_of, held)) != list(map(memory_of, contents))
        if audit.wrote:
            _point(held, contents)
            self._scratch = held
        return audit


def _borrowing_copy(model: nn.Module) -> tuple[nn.Module, dict[int, list[Tensor]]]:
    """A deep copy whose plain tensors share the original's memory, and those tensors by their memory."""
    copies: dict[int, Any] = {}
    borrowed = defaultdict(list)
    for value in (value for namespace in _namespaces(model) for value in namespace.values()):
        if id(value) not in copies and _can_borrow(value):
            view = moved_to(value.untyped_storage(), value)  # Unlike `.data`, never an inference tensor.
            is_parameter = isinstance(value, nn.Parameter)
            copies[id(value)] = nn.Parameter(view, value.requires_grad) if is_parameter else view
            borrowed[memory_of(value)].append(copies[id(value)])
    return copied(model, copies), dict(borrowed)


def _can_borrow(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_quantized


def _namespaces(model: nn.Module) -> list[dict[str, Any]]:
    """The dictionaries in which a model's modules keep their attributes and tensors."""
    return [space for part in model.modules() for space in (vars(part), part._parameters, part._buffers)]


def _point(tensors: list[Tensor], contents: list[Tensor]) -> None:
    for tensor, content in zip(tensors, contents, strict=True):
        tensor.data = content
