"""A protected tensor: its stored words, and the numbers that they read as."""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from outlast.errors import InputError
from outlast.faults.sites import CHECK_BITS
from outlast.faults.words import as_words
from outlast.hardening import ranges
from outlast.hardening.cyclic import Code
from outlast.hardening.stepping import track
from outlast.hardening.syndromes import find_errors
from outlast.modules import is_traced

# The kinds of site that a network learns, and for which 0 is a harmless guess.
LEARNT = ("weight", "bias", "gain")
_FEW_WAYS = 8


class Store:
    """One site, held at `places` (several if it is tied), under a `code`, a `limit` or both.

    Sound words are the numbers themselves, so the tensor keeps its name, shape, type and meaning.

    Args:
        places: Each module that holds it, with the attribute's name there.
        kind: As a `Site` has it.
        part: Its name within that attribute, if that is a wrapper.
        suffix: What the site's name adds to the attribute's.
    """

    # For pickles that were written before a store had these.
    kind: str = "weight"
    part: str | None = None
    suffix: str = ""
    floor: float | None = None
    is_rewritten: bool = False

    def __init__(self, places: list[tuple[nn.Module, str]], kind: str, part: str | None, suffix: str) -> None:
        self.places, self.kind, self.part, self.suffix = places, kind, part, suffix
        self.code: Code | None = None
        self.limit: float | None = None
        self.floor = None  # The least number that is allowed, if that is not minus the limit.
        self.scrub_every: float | None = None
        self.sealed = True
        self.is_rewritten = False  # Whether a pass in evaluation mode was seen to write to a buffer.
        self.__setstate__({"_words": self.words})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_words": self.words}  # Its module may be restored later than the store is.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.readers: set[int | None] = set()  # The threads that are in a pass.
        self.read_only_modes: set[bool] = set()  # Of `training`: those in which a pass wrote nothing.
        self._writes = writes_to(vars(self).pop("_words", None))
        track(self)

    @property
    def words(self) -> Tensor:
        """The tensor. It is looked up each time, since export and `functional_call` swap it."""
        return self.part_of(self._held(""))

    @property
    def checks(self) -> Tensor:
        """The tensor that holds the check bits."""
        assert self.code is not None
        return self.words if self.code.inline else self._held(self.check_suffix)

    @property
    def check_suffix(self) -> str:
        """What the name of the check bits adds to the attribute's."""
        return self.suffix.replace(".", "_") + CHECK_BITS

    def part_of(self, whole: Tensor) -> Tensor:
        """The words within a value of the attribute."""
        return reduce(getattr, self.part.split("."), whole) if self.part else whole

    def use(self, code: Code) -> None:
        """Adopt a code and make room for its check bits. `seal` fills them in."""
        self.code = code
        module, name = self.places[0]
        if not (code.inline or hasattr(module, name + self.check_suffix)):
            self._add_checks(code)

    def read(self) -> Tensor:
        """The numbers, from the words as they are now. Gradients pass straight to the words."""
        words = self.words
        stored = words.detach()
        numbers = self._guarded(self._decoded(stored))
        if numbers is stored:
            return words
        if words.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_exporting():
            finite = words.nan_to_num(0, 0, 0)
            return numbers + (finite - finite.detach())
        return numbers

    def repair(self) -> None:
        """Write the numbers that the words read as over the words."""
        with torch.no_grad():
            if (numbers := self.read()) is not self.words:
                self.write(numbers)
                self.seal()

    def write(self, numbers: Tensor) -> None:
        """Overwrite the words. In a pass autograd is not told, as it may hold a batch norm's statistics."""
        (self.words.data if self.readers else self.words.detach()).copy_(numbers.detach())

    def seal(self) -> None:
        """Take the words for new numbers: square them with the limit, and give them their check bits."""
        self.read_only_modes.clear()  # A layer's constraint may bite on the new weights.
        code, stored = self.code if self.sealed else None, self.words.detach()
        numbers = stored
        if self.limit is not None and self.kind in LEARNT:
            numbers = ranges.clamped(stored, self.limit)
        elif self.limit is not None and not ranges.all_inside(stored, *self._bounds()):
            self.floor, self.limit = ranges.around(stored) or (self.floor, self.limit)
        numbers = code.embed(numbers) if code and code.inline else numbers
        if numbers is not stored:
            self.write(numbers)  # At once, so that a pass in another thread meets no word that is half done.
        if code and not code.inline:
            self._renew_checks(code, stored)
        self.note_writes()

    def errors(self) -> tuple[int, int]:
        """How many blocks have errors that can be corrected, and how many are past that."""
        assert self.code is not None
        stored = self.words.detach()
        blocks = self._unsound(stored)
        _, numbers, lost = self._corrected(stored, blocks)
        if self.limit is not None:  # A guard shows up a wrong repair.
            lost |= ~ranges.inside(numbers, *self._bounds())
        count = int(self.code.blocks(lost).any(1).sum())
        return len(blocks) - count, count

    def syndromes(self) -> Tensor:
        """Each block's syndrome, in a vector."""
        assert self.code is not None
        return self.code.syndromes(self.words.detach(), self.checks)

    def was_written(self) -> bool:
        """Whether PyTorch has counted a write since `note_writes`. It counts no fault."""
        return not is_traced() and writes_to(self.words) != self._writes

    def note_writes(self) -> None:
        """Accept the writes so far."""
        if not is_traced():
            self._writes = writes_to(self.words)

    def require_code(self) -> None:
        """Refuse words that decoding would destroy, since they were converted or overwritten."""
        if self.code is None or not self.sealed:
            return
        if (words := self.words).dtype != self.code.dtype:
            raise InputError(
                f"These weights were coded as {self.code.dtype}, and converting them to {words.dtype} "
                "destroyed the code. Convert the model first, then harden it."
            )
        if self.kind in LEARNT and self.was_written() and _is_real(words):
            syndromes = self.syndromes()
            if 2 * syndromes.count_nonzero() > as_words(words).count_nonzero() and is_varied(syndromes):
                module, name = self.places[0]
                raise InputError(
                    f"The coded {name} of a {type(module).__name__} was overwritten, as by AveragedModel, "
                    "and no longer fits its check bits. Write inside `with outlast.unsealed(model):`."
                )
            self.note_writes()

    def can_inspect(self) -> bool:
        """Whether the words can be looked at, to spare decoding and copying those that have no error.

        They cannot while tracing, nor where that would stall a device.
        """
        return not is_traced() and (words := self.words).is_cpu and _is_real(words)

    def _decoded(self, stored: Tensor) -> Tensor:
        if self.code is None or not self.sealed:
            return stored
        if torch.compiler.is_exporting():
            from outlast.hardening.to_onnx import require_decoder  # It loads the compiler.

            require_decoder()
        self.require_code()
        if not self.can_inspect():
            return self._replaced(*self.code.correct(stored, self.checks))
        if not len(blocks := find_errors(self.code, stored, self.checks)):
            return stored
        index, corrected, lost = self._corrected(stored, torch.from_numpy(blocks))
        numbers = _scattered(stored, index, corrected)
        if not lost.any():
            return numbers
        return self._replaced(numbers, _scattered(torch.zeros_like(stored, dtype=torch.bool), index, lost))

    def _replaced(self, numbers: Tensor, lost: Tensor) -> Tensor:
        """Two wrong bits cost a block of integer weights, or a mask, no more than any guess would."""
        assert self.code is not None
        is_codes = self.code.lanes > 1 and self.kind == "weight" and not numbers.is_floating_point()
        if is_codes or numbers.dtype == torch.bool:
            return numbers
        return ranges.replaced(numbers, lost, by_mean=self.kind not in LEARNT)

    def _guarded(self, numbers: Tensor) -> Tensor:
        if self.limit is None or (self.can_inspect() and ranges.all_inside(numbers, *self._bounds())):
            return numbers
        outside = ~ranges.inside(numbers, *self._bounds())
        return ranges.replaced(numbers, outside, by_mean=self.kind not in LEARNT)

    def _bounds(self) -> tuple[float, float]:
        assert self.limit is not None
        reach = self.limit * (1 + self.code.rounding) if self.code else self.limit
        return -reach if self.floor is None else self.floor, reach

    def _unsound(self, stored: Tensor) -> Tensor:
        assert self.code is not None
        if self.can_inspect():
            return torch.from_numpy(find_errors(self.code, stored, self.checks))
        return self.syndromes().nonzero()[:, 0]

    def _corrected(self, stored: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The places of the words in some blocks, what they correct to, and which are past that."""
        assert self.code is not None
        index = self.code.members(blocks, stored.numel())
        return index, *self.code.correct(_taken(stored, index), _taken(self.checks, blocks))

    def _add_checks(self, code: Code) -> None:
        checks = self.words.new_zeros(_check_shape(code, self.words), dtype=code.check_dtype)
        parameter = nn.Parameter(checks, requires_grad=False)
        for module, name in self.places:
            if name in module._parameters:
                module.register_parameter(name + self.check_suffix, parameter)
            else:
                is_saved = name not in module._non_persistent_buffers_set
                module.register_buffer(name + self.check_suffix, checks, is_saved)

    def _renew_checks(self, code: Code, stored: Tensor) -> None:
        if self.checks.shape != _check_shape(code, stored):  # A buffer may grow, as a cache does.
            self._add_checks(code)
        if (checks := self.checks.detach()).is_contiguous() and self.can_inspect():
            blocks = self._unsound(stored)
            struck = _taken(stored, code.members(blocks, stored.numel()))
            checks.view(-1).scatter_(0, blocks, code.remainder(struck).to(code.check_dtype))
        else:
            checks.copy_(code.remainder(stored))

    def _held(self, suffix: str) -> Tensor:
        module, name = self.places[0]
        tensor = (module._parameters if name in module._parameters else module._buffers)[name + suffix]
        assert tensor is not None
        return tensor


def writes_to(tensor: Tensor | None) -> int:
    """How many writes to a tensor PyTorch has counted."""
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def is_varied(syndromes: Tensor) -> bool:
    """Faults can reach most words of a tensor, if it is tiny or a bit line fails, but in few ways."""
    return len(syndromes.unique()) > _FEW_WAYS


def _is_real(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and torch.func.debug_unwrap(tensor) is tensor


def _check_shape(code: Code, words: Tensor) -> tuple[int, ...]:
    return words.shape if code.lanes == 1 else (math.ceil(words.numel() / code.lanes),)


def _taken(values: Tensor, index: Tensor) -> Tensor:
    return as_words(values).take(index).view(values.dtype)


def _scattered(values: Tensor, index: Tensor, new: Tensor) -> Tensor:
    return as_words(values).flatten().scatter(0, index, as_words(new)).view(values.dtype).view(values.shape)
