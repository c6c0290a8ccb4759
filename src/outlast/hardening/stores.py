"""A protected parameter: its stored words, and the weights that they read as."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from outlast.errors import InputError
from outlast.faults.sites import CHECK_BITS
from outlast.faults.words import within
from outlast.hardening.cyclic import Code
from outlast.hardening.stepping import track
from outlast.hardening.syndromes import find_errors
from outlast.modules import is_traced

_NO_DECODER = (
    "ONNX cannot hold an error code's decoder, so the exported weights are unprotected, and any errors in "
    "them are kept. Export inside `with outlast.unsealed(model):`, which corrects them first."
)


class Store:
    """One parameter, held at `places` (several if it is tied), under a `code`, a `limit` or both.

    Sound words are the weights themselves, so the parameter keeps its name, shape, type and meaning.
    """

    def __init__(self, places: list[tuple[nn.Module, str]]) -> None:
        self.places = places
        self.code: Code | None = None
        self.limit: float | None = None
        self.scrub_every: float | None = None
        self.sealed = True
        self.readers: set[int | None] = set()  # The threads that are in a pass.
        self._read_only_modes: set[bool] = set()  # Of `training`: those in which a pass wrote nothing.
        self._watched_copy: Tensor | None = None
        track(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, readers=set(), _read_only_modes=set(), _watched_copy=None)
        track(self)

    @property
    def words(self) -> Tensor:
        """The parameter. It is looked up each time, since export and `functional_call` swap it."""
        return self._parameter("")

    def use(self, code: Code) -> None:
        """Adopt a code and make room for its check bits. `seal` fills them in."""
        self.code = code
        module, name = self.places[0]
        if not (code.inline or hasattr(module, name + CHECK_BITS)):
            checks = nn.Parameter(torch.zeros_like(self.words, dtype=torch.int8), requires_grad=False)
            for module, name in self.places:
                module.register_parameter(name + CHECK_BITS, checks)

    def read(self) -> Tensor:
        """The weights, from the words as they are now. Gradients pass straight to the words."""
        words = self.words
        stored = words.detach()
        weights = self._guarded(self._decoded(stored))
        if weights is stored:
            return words
        if words.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_exporting():
            finite = words.nan_to_num(0, 0, 0)
            return weights + (finite - finite.detach())
        return weights

    def read_for_pass(self) -> Tensor:
        """`read`, for a pass. A write would break the code, so a layer that may write gets a copy."""
        weights = self.read()
        is_safe = self.code is None or not self.sealed or self.places[0][0].training in self._read_only_modes
        if is_safe or weights is not self.words or not self._can_inspect():
            return weights
        needs_gradient = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(needs_gradient):  # So that it counts writes.
            self._watched_copy = copy = weights.clone()
        return copy

    def note_if_unwritten(self, weights: Tensor) -> None:
        """After a whole pass: if it left its copy alone, the next need none."""
        module, name = self.places[0]
        was_used = weights is self._watched_copy is vars(module)[name]  # Another thread's may shadow it.
        # A write through `.data` is not counted, and shows only in the values.
        if was_used and not weights._version and torch.equal(weights, self.words):
            self._read_only_modes.add(module.training)

    def shadow(self, weights: Tensor, reader: int | None) -> None:
        """Shadow the parameter with what it reads as, until every reader has called `unshadow`."""
        self.readers.add(reader)
        for module, name in self.places:
            module.__dict__[name] = weights

    def unshadow(self, reader: int | None) -> None:
        """End one thread's pass."""
        self.readers.discard(reader)
        if not self.readers:
            self._watched_copy = None
            for module, name in self.places:
                module.__dict__.pop(name, None)

    def repair(self) -> None:
        """Write the weights that the words read as over the words."""
        with torch.no_grad():
            if (weights := self.read()) is not self.words:
                self.words.copy_(weights)
                self.seal()

    def seal(self) -> None:
        """Take the words for new weights: hold them to the limit, and give them their check bits."""
        self._read_only_modes.clear()  # A layer's constraint may bite on the new weights.
        code, words = self.code if self.sealed else None, self.words.detach()
        weights = words if self.limit is None else words.clamp(-self.limit, self.limit)
        # One write, so that a pass in another thread meets no word that is half done.
        words.copy_(code.embed(weights) if code and code.inline else weights)
        if code and not code.inline:
            self._parameter(CHECK_BITS).copy_(code.remainder(words))

    def unsound(self) -> int:
        """The number of words that fail their check."""
        assert self.code is not None
        if not self._can_inspect():
            return int(self.syndromes().count_nonzero())
        stored = self.words.detach()
        return len(find_errors(self.code, stored, self._checks(stored)))

    def syndromes(self) -> Tensor:
        """Each word's syndrome, in a vector."""
        assert self.code is not None
        stored = self.words.detach()
        return self.code.syndromes(stored, self._checks(stored)).flatten()

    def _decoded(self, stored: Tensor) -> Tensor:
        if self.code is None or not self.sealed:
            return stored
        if _exporting_onnx():  # The exporter cannot view a float as bits.
            warnings.warn(_NO_DECODER, stacklevel=1)
            return stored
        if stored.dtype != self.code.dtype:
            raise InputError(
                f"These weights were coded as {self.code.dtype}, and converting them to {stored.dtype} "
                "destroyed the code. Convert the model first, then harden it."
            )
        checks = self._checks(stored)
        if not self._can_inspect():
            return self.code.decode(stored, checks)
        if not len(places := find_errors(self.code, stored, checks)):
            return stored
        index = torch.from_numpy(places)
        corrected = self.code.decode(stored.take(index), checks.take(index))
        return stored.flatten().scatter(0, index, corrected).view_as(stored)

    def _guarded(self, weights: Tensor) -> Tensor:
        if self.limit is None:
            return weights
        reach = self.limit * (1 + self.code.rounding) if self.code else self.limit
        if self._can_inspect() and within(weights, reach):
            return weights
        return torch.where(weights.abs() <= reach, weights, 0)

    def _checks(self, stored: Tensor) -> Tensor:
        return stored if self.code is None or self.code.inline else self._parameter(CHECK_BITS)

    def _can_inspect(self) -> bool:
        """Whether the words can be looked at, to spare decoding and copying those that have no error.

        They cannot while tracing, nor where that would stall a device.
        """
        if is_traced():
            return False
        words = self.words
        return type(words) is nn.Parameter and words.is_cpu

    def _parameter(self, suffix: str) -> Tensor:
        module, name = self.places[0]
        parameter = module._parameters[name + suffix]
        assert parameter is not None
        return parameter


def _exporting_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
