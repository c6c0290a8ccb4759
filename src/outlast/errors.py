"""The one error that users are meant to read."""

import math
import re
from collections.abc import Iterable
from numbers import Integral

_OUT_OF_MEMORY = ("allocate memory", "out of memory", "bad_alloc")


class InputError(ValueError):
    """Something the caller passed cannot be used. The message names the cause; nothing was changed."""


def require_between(name: str, value: float, low: float, high: float = math.inf) -> None:
    """Refuse a number that is not finite or lies outside [low, high]."""
    if not (low <= value <= high and math.isfinite(value)):
        bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise InputError(f"{name} must be {bounds}, and finite; got {value}.")


def require_positive(name: str, value: float) -> None:
    """Refuse a number that is not finite and above zero."""
    if not 0 < value < math.inf:
        raise InputError(f"{name} must be above 0, and finite; got {value}.")


def require_count(name: str, value: int, low: int = 1, high: float = math.inf) -> None:
    """Refuse anything but a whole number from `low` to `high`."""
    if not isinstance(value, Integral) or not low <= value <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise InputError(f"{name} must be a whole number {bounds}; got {value!r}.")


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a name that is not among `choices`, and list them."""
    known = list(choices)
    if value not in known:
        raise InputError(f"Unknown {name} {value!r}. Choose from: {listing(known)}.")


def listing(names: Iterable[object], most: int = 20) -> str:
    """Names for a message, cut short when there are many."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the machine failed, and not the model. On the CPU, PyTorch raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)


def is_bad_value(error: BaseException) -> bool:
    """Whether one of PyTorch's operators met an index outside its tensor, or had to quantise a NaN."""
    words = "index out of range in self|is out of bounds for dimension|In ChooseQuantizationParams"
    return re.search(words, str(error)) is not None
