"""What a forward pass sees of a protected tensor, and what becomes of the writes that it makes.

What the words read as shadows the tensor among its modules' attributes. Nothing decoded outlives the passes
in progress: a kept copy would sit unprotected in the same failing memory.
"""

from typing import Any

import torch
from torch import Tensor

from outlast.errors import InputError
from outlast.hardening.stores import Store, writes_to
from outlast.modules import is_traced


def pass_over(store: Store, reader: int | None) -> Pass:
    """Read a store for one thread's pass."""
    return (BufferPass if store.kind == "buffer" and not store.part else Pass)(store, reader)


class Pass:
    """A pass over weights. A write would break the code, so a layer that may write gets a copy."""

    def __init__(self, store: Store, reader: int | None) -> None:
        self.store, self._reader, self._words = store, reader, store.words
        self._module, self._name = store.places[0]
        self._is_copy = False
        self.numbers = self._read()

    def begin(self) -> None:
        """Shadow the tensor, until every reader has called `end`."""
        store = self.store
        store.readers.add(self._reader)
        if self.numbers is not self._words:
            for module, name in store.places:
                module.__dict__[name] = _with_part(getattr(module, name), store.part, self.numbers)

    def complete(self) -> None:
        """After a whole pass: if it left its copy alone, the next need none."""
        copy = self.numbers
        was_used = self._is_copy and vars(self._module)[self._name] is copy  # Another thread's may shadow it.
        # A write through `.data` is not counted, and shows only in the values.
        if was_used and not writes_to(copy) and torch.equal(copy, self.store.words):
            self.store.read_only_modes.add(self._module.training)

    def end(self) -> None:
        """However the pass ended."""
        self.store.readers.discard(self._reader)
        if not self.store.readers:
            for module, name in self.store.places:
                module.__dict__.pop(name, None)

    def _read(self) -> Tensor:
        store = self.store
        if store.part and torch.compiler.is_exporting():  # An export cannot rebuild the wrapper.
            if store.sealed:
                raise InputError(
                    "A torchao weight cannot be exported with its code or guard. Export the plain model "
                    "first and harden that, or export inside `with outlast.unsealed(model):`."
                )
            return self._words
        numbers = store.read()
        is_safe = store.code is None or not store.sealed or self._module.training in store.read_only_modes
        self._is_copy = not (is_safe or store.part) and numbers is self._words and store.can_inspect()
        return _counting_writes(numbers) if self._is_copy else numbers


class BufferPass(Pass):
    """A pass over a buffer, whose writes are meant to last, as those to a batch norm's statistics are.

    One that the model is known to write is corrected in place first, and sealed afterwards.
    """

    def begin(self) -> None:
        super().begin()
        # A write between two passes is the user's, such as `reset_running_stats`.
        if self._in_place and not self.store.was_written():
            self.store.repair()

    def end(self) -> None:
        store = self.store
        try:
            if not (self._in_place or is_traced()):
                self._keep_writes()
            if self._in_place or store.is_rewritten:
                store.seal()
        finally:
            super().end()

    def _read(self) -> Tensor:
        store = self.store
        self._in_place = self._module.training or store.is_rewritten
        if self._in_place:
            return self._words
        numbers = store.read()
        if not is_traced():
            store.note_writes()
            numbers = numbers if numbers is self._words else _counting_writes(numbers)
        return numbers

    def _keep_writes(self) -> None:
        store, copy = self.store, self.numbers
        if copy is not self._words and writes_to(copy) and store.words is self._words:
            store.write(copy)
            store.is_rewritten = True
        store.is_rewritten |= store.words is not self._words or store.was_written()


def _counting_writes(numbers: Tensor) -> Tensor:
    """A copy whose writes PyTorch counts, even in inference mode."""
    needs_gradient = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(needs_gradient):
        return numbers.clone()


def _with_part(whole: Any, part: str | None, numbers: Tensor) -> Any:
    """A wrapper like `whole`, with these numbers for one of its tensors."""
    if not part:
        return numbers
    first, _, rest = part.partition(".")
    names, settings = whole.__tensor_flatten__()
    parts = {name: getattr(whole, name) for name in names}
    parts[first] = _with_part(parts[first], rest, numbers)
    return type(whole).__tensor_unflatten__(parts, settings, whole.size(), whole.stride())
