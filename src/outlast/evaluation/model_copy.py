"""A stand-in for the user's model, which can be run and damaged and leaves that untouched."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.copying import copied
from outlast.errors import InputError
from outlast.evaluation.audit import Audit
from outlast.evaluation.tensors import alike, memory_of, moved_to
from outlast.faults.packed import is_packed
from outlast.faults.sites import sites_of
from outlast.heads import heads_of
from outlast.modules import evaluating, forward, is_stock, reseed, seeded, set_mode
from outlast.tasks.choice import Request
from outlast.tasks.probe import on_few_rows, runner, settled_task
from outlast.tasks.task import Task

_SMALL_BUFFER = 2**16  # Larger ones are weights or tables.

type Run = Callable[[Any, Batch], Any]
type Namespaces = list[tuple[dict[str, Any], dict[str, Any]]]  # Each with what it held.


def checked_task(
    request: Request, model: nn.Module, inputs: Batch, labels: Batch | None, *, needs_labels: bool = False
) -> Task:
    """The task for a model, once a copy has shown that it does what the original does."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module; got {type(model).__name__}.")
    with evaluating(), seeded(0):
        model_copy = ModelCopy(model, inputs, runner(request))
        model_copy.require_faithful(model)
        with model_copy.fresh():
            return settled_task(request, model_copy.model, inputs, labels, needs_labels=needs_labels)


class ModelCopy:
    """A copy of a model in evaluation mode, which borrows the original's tensors until one must be written.

    Each call starts from the state that the model was given in, or it could carry one fault over to the next.
    `memories` says where each of its `sites` lay when the copy was made. It is tried out by the `outline`
    of `run`, if that has one.
    """

    def __init__(
        self, model: nn.Module, inputs: Batch, run: Run = forward, outline: Run | None = None
    ) -> None:
        self.model, self._borrowed = _borrowing_copy(model)
        self._run = run
        self._tensors = [tensor for sharing in self._borrowed.values() for tensor in sharing]
        # It may merge weights as it changes mode, as LoRA layers do.
        self._merges = any(
            part.training and type(part).train is not nn.Module.train for part in model.modules()
        )
        if self._merges:
            self._own_all()
        set_mode(self.model, training=False)
        self.sites = sites_of(self.model)
        self.memories = {name: memory_of(site.tensor) for name, site in self.sites.items()}
        # Stock layers keep no state in evaluation mode.
        self._is_stock = all(map(is_stock, self.model.modules()))
        self._namespaces = [] if self._is_stock else _saved_namespaces(self.model)
        self._scratch: list[Tensor] = []  # What the model may write to. Each call gets copies.
        self._may_draw = False
        self._probe, self._audit = on_few_rows(
            lambda rows: (rows, self._audited(rows, outline or run)), inputs, batches.fewest(inputs)
        )
        self.row_bytes = self._audit.made_bytes // batches.count(self._probe)  # Computed for one row.
        if not self._audit.objects.isdisjoint(map(id, model.parameters())):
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
        is_unseen = self._audit.wrote or self.sites[name].write_back is not None
        return is_unseen or self.memories[name] in self._audit.memories

    def run(self, inputs: Batch) -> Any:
        """What the model returns. It may write to the inputs."""
        with self.fresh():
            return self._run(self.model, inputs)

    @contextmanager
    def fresh(self) -> Iterator[None]:
        """A block that finds the model in the state that it was given in, apart from any faults."""
        torch.clear_autocast_cache()  # Its casts of the weights would hide a new fault.
        if self._may_draw:
            reseed(0)
        _restore(self._namespaces)
        with _scratched(self._scratch):
            yield

    def own(self, name: str) -> None:
        """Stop borrowing a tensor of the state, so that it can be written to."""
        self._own(self.memories[name])

    def set_apart(self) -> None:
        """Get ready for a model of which little is known: it may write anywhere, or draw random numbers."""
        self._own_all()
        self._scratch = self._scratch or _small_buffers(self.model)
        self._may_draw = not self._is_stock

    def require_faithful(self, original: nn.Module) -> None:
        """Refuse a copy that answers otherwise than the original, which is left as it was."""
        with self.fresh():
            ours = [self._heads(self.model)]
            if self.writes_itself or not _is_as_saved(self._namespaces):  # It may carry that state over.
                ours.append(self._heads(self.model))
        saved = _saved_namespaces(original)
        held = [value for space, _ in saved for value in space.values() if _can_borrow(value)]
        try:
            with _scratched(held if self.writes_itself or self._merges else _small_buffers(original)):
                set_mode(original, training=False)
                theirs = [self._heads(original) for _ in ours]
        finally:
            _restore(saved)
        if len(ours[-1]) != len(theirs[-1]) or not all(map(alike, ours[-1], theirs[-1], strict=True)):
            raise InputError(
                "A copy of the healthy model answers differently from the original, so no fault can be "
                "blamed. Keep its state in its own attributes, and draw its random numbers with PyTorch."
            )

    def _heads(self, model: nn.Module) -> list[Tensor]:
        reseed(0)
        output = self._run(model, batches.each(torch.clone, self._probe))
        return [head.clone() for head in heads_of(output).values() if isinstance(head, Tensor)]

    @torch.inference_mode(False)
    def _own(self, memory: int) -> None:
        if sharing := self._borrowed.pop(memory, None):
            private = sharing[0].untyped_storage().clone()
            _point(sharing, [moved_to(private, tensor) for tensor in sharing])

    def _own_all(self) -> None:
        for memory in list(self._borrowed):
            self._own(memory)

    def _audited(self, inputs: Batch, run: Run) -> Audit:
        held = self._tensors
        contents = [tensor.data for tensor in held]
        audit = Audit(protected=set(map(memory_of, held)))
        with suppress(PermissionError), audit, self.fresh():
            run(self.model, batches.each(torch.clone, inputs))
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


def _small_buffers(model: nn.Module) -> list[Tensor]:
    buffers = (each for part in model.modules() if not is_stock(part) for each in part.buffers(recurse=False))
    return [buffer for buffer in buffers if buffer.numel() <= _SMALL_BUFFER]


def _namespaces(model: nn.Module) -> list[dict[str, Any]]:
    """The dictionaries in which a model's modules keep their attributes and tensors."""
    parts = (part for part in model.modules() if not is_packed(part))  # Their attributes are their weights.
    return [space for part in parts for space in (vars(part), part._parameters, part._buffers)]


def _saved_namespaces(model: nn.Module) -> Namespaces:
    return [(space, dict(space)) for space in _namespaces(model)]


def _is_as_saved(namespaces: Namespaces) -> bool:
    return all(list(map(id, space.values())) == list(map(id, held.values())) for space, held in namespaces)


def _restore(namespaces: Namespaces) -> None:
    for space, held in namespaces:
        space.update(held)
        if len(space) > len(held):
            for name in space.keys() - held.keys():
                del space[name]


@contextmanager
def _scratched(tensors: list[Tensor]) -> Iterator[None]:
    """A block whose writes to these tensors go to copies."""
    kept = [tensor.data for tensor in tensors]
    try:
        _point(tensors, copy.deepcopy(kept) if kept else kept)
        yield
    finally:
        _point(tensors, kept)


def _point(tensors: Iterable[Tensor], contents: Iterable[Tensor]) -> None:
    for tensor, content in zip(tensors, contents, strict=True):
        tensor.data = content
