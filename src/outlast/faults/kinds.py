"""What a failure does to a stored number."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from outlast.errors import InputError, require_between, require_choice, require_count, require_positive
from outlast.faults.records import FAILURE, AnyFailures, FailureColumns, Hits


class Fault(ABC):
    """A way to fail. A subclass that sets `name` can appear in schedules under that name."""

    name: ClassVar[str]
    # The schedule columns that this fault reads, and the values that each may hold.
    columns: ClassVar[Mapping[str, tuple[float, float]]] = {}
    is_pattern: ClassVar[bool] = False  # Whether one event strikes several cells: see `patterns`.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" in vars(cls):
            if len(cls.name) > FAILURE["fault"].itemsize or not re.fullmatch("[a-z0-9_-]+", cls.name):
                raise InputError(
                    f"A fault's name is up to 16 small letters, digits or dashes; got {cls.name!r}."
                )
            KINDS[cls.name] = cls

    @property
    def recurs(self) -> bool:
        """Whether it leaves the hardware sound, so that at a rate it can strike the same component again."""
        return False

    def positions(self, width: int) -> tuple[int, ...] | None:
        """The bits of a word that can fail, each a component of its own; None if the word fails whole."""
        return None

    def draw(self, failures: AnyFailures, rng: np.random.Generator) -> None:
        """Fill in the fault's own columns of freshly sampled failures."""
        failures["fault"] = self.name

    @staticmethod
    @abstractmethod
    def effect(failures: AnyFailures) -> Mapping[str, Any]:
        """The fields of `records.Hits` that these failures set.

        Args:
            failures: A table, indexed by column name, with a row for each failure of this kind.
        """


KINDS: dict[str, type[Fault]] = {}
_ANY_NUMBER = (-np.inf, np.inf)


@dataclass(frozen=True)
class Dead(Fault):
    """The component is 0 for good."""

    name = "dead"

    @staticmethod
    def effect(failures: AnyFailures) -> Mapping[str, Any]:
        return {"gain": 0}


@dataclass(frozen=True)
class Stuck(Fault):
    """The component is `value` for good.

    Args:
        value: What it reads. In a quantised tensor, an integer code.
    """

    value: float

    name = "stuck"
    columns: ClassVar = {"value": _ANY_NUMBER}

    def __post_init__(self) -> None:
        if np.isnan(self.value):
            raise InputError("A component cannot be stuck at NaN; use StuckBit on the exponent, or inf.")

    def draw(self, failures: AnyFailures, rng: np.random.Generator) -> None:
        super().draw(failures, rng)
        failures["value"] = self.value

    @staticmethod
    def effect(failures: AnyFailures) -> Mapping[str, Any]:
        return {"gain": 0, "offset": failures["value"], "is_code": 1}


@dataclass(frozen=True)
class Saturated(Fault):
    """The component is stuck at ± its tensor's largest healthy magnitude.

    Args:
        sign: -1, 1, or None for either with equal chance.
    """

    sign: int | None = None

    name = "saturated"
    columns: ClassVar = {"value": (-1, 1)}

    def __post_init__(self) -> None:
        if self.sign not in (None, -1, 1):
            raise InputError(f"sign must be -1, 1 or None (either); got {self.sign}.")

    def draw(self, failures: AnyFailures, rng: np.random.Generator) -> None:
        super().draw(failures, rng)
        failures["value"] = self.sign or rng.integers(2, size=len(failures)) * 2 - 1

    @staticmethod
    def effect(failures: AnyFailures) -> Mapping[str, Any]:
        return {"gain": 0, "peaks": failures["value"]}


@dataclass(frozen=True)
class Weakened(Fault):
    """The component passes only `1 - degree` of its value, for good.

    Args:
        degree: From 0 to 1, or a pair between which each failure draws its own uniformly.
    """

    degree: float | tuple[float, float] = 0.5

    name = "weakened"
    columns: ClassVar = {"value": (0, 1)}

    def __post_init__(self) -> None:
        for bound in np.atleast_1d(self.degree):
            require_between("degree", bound, 0, 1)

    def draw(self, failures: AnyFailures, rng: np.random.Generator) -> None:
        super().draw(failures, rng)
        failures["value"] = rng.uniform(np.min(self.degree), np.max(self.degree), len(failures))

    @staticmethod
    def effect(failures: AnyFailures) -> Mapping[str, Any]:
        return {"gain": 1 - failures["value"]}


@dataclass(frozen=True)
class Noise(Fault):
    """The component moves once, by a normal step of `std` times its tensor's largest healthy magnitude.

    Args:
        std: The step's standard deviation, as a share of that magnitude.
    """

    std: float = 0.1

    name = "noise"
    columns: ClassVar = {"value": _ANY_NUMBER}

    def __post_init__(self) -> None:
        require_positive("std", self.std)

    def draw(self, failures: AnyFailures, rng: np.random.Generator) -> None:
        super().draw(failures, rng)
        failures["value"] = rng.normal(0, self.std, len(failures))

    @staticmethod
    def effect(failures: AnyFailures) -> Mapping[str, Any]:
        return {"peaks": failures["value"]}


@dataclass(frozen=True)
class Drift(Fault):
    """From its failure on, the component fades as `(1 + age / timescale) ** -exponent`.

    Args:
        exponent: The mean exponent.
        spread: The standard deviation of the normal from which each draws its exponent, cut off at 0.
        timescale: The age at which fading sets in, in the horizon's unit.
    """

    exponent: float = 0.06
    spread: float = 0.0
    timescale: float = 1.0

    name = "drift"
    columns: ClassVar = {"value": (0, np.inf), "timescale": (np.finfo(float).tiny, np.inf)}

    def __post_init__(self) -> None:
        require_positive("exponent", self.exponent)
        require_between("spread", self.spread, 0)
        require_positive("timescale", self.timescale)

    def draw(self, failures: AnyFailures, rng: np.random.Generator) -> None:
        super().draw(failures, rng)
        failures["value"] = rng.normal(self.exponent, self.spread, len(failures)).clip(min=0)
        failures["timescale"] = self.timescale

    @staticmethod
    def effect(failures: AnyFailures) -> Mapping[str, Any]:
        return {"decay": failures["value"], "timescale": failures["timescale"]}


class _BitFault(Fault):
    bits: Iterable[int] | None

    def __post_init__(self) -> None:
        if self.bits is not None:
            bits = tuple(sorted(set(self.bits if isinstance(self.bits, Iterable) else [self.bits])))
            require_count("The number of bits", len(bits))
            for bit in bits:
                require_count("A bit", bit, low=0)
            object.__setattr__(self, "bits", bits)

    def positions(self, width: int) -> tuple[int, ...]:
        bits = tuple(range(width) if self.bits is None else self.bits)
        if bits[-1] >= width:
            raise InputError(f"There is no bit {bits[-1]} in a {width}-bit number; the top is {width - 1}.")
        return bits


def _bit_masks(failures: AnyFailures) -> NDArray[np.int64]:
    return np.int64(1) << failures["bit"].astype(np.int64)


@dataclass(frozen=True)
class BitFlip(_BitFault):
    """One stored bit flips; a later write replaces it. Bit 0 is the least significant.

    Args:
        bits: The positions that can fail, or None for all.
    """

    bits: Iterable[int] | None = None

    name = "bitflip"
    columns: ClassVar = {"bit": (0, 63)}

    @property
    def recurs(self) -> bool:
        return True

    @staticmethod
    def effect(failures: AnyFailures) -> Mapping[str, Any]:
        return {"flip": _bit_masks(failures)}


@dataclass(frozen=True)
class StuckBit(_BitFault):
    """One stored bit reads `value` for good. Bit 0 is the least significant.

    Args:
        value: 0, 1, or None for either with equal chance.
        bits: The positions that can fail, or None for all.
    """

    value: int | None = None
    bits: Iterable[int] | None = None

    name = "stuckbit"
    columns: ClassVar = {"bit": (0, 63), "value": (0, 1)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value not in (None, 0, 1):
            raise InputError(f"A bit can be stuck at 0, 1 or None (either); got {self.value}.")

    def draw(self, failures: AnyFailures, rng: np.random.Generator) -> None:
        super().draw(failures, rng)
        failures["value"] = rng.integers(2, size=len(failures)) if self.value is None else self.value

    @staticmethod
    def effect(failures: AnyFailures) -> Mapping[str, Any]:
        masks = _bit_masks(failures)
        return {"hold": masks, "held": masks * (failures["value"] != 0)}


@dataclass(frozen=True, init=False)
class Mixture(Fault):
    """Each failure is one of several faults, drawn in proportion to `shares`.

    Args:
        shares: A positive weight for each fault. All must strike whole numbers, or the same bits.
    """

    shares: tuple[tuple[Fault, float], ...]

    def __init__(self, shares: Mapping[Fault, float]) -> None:
        require_count("The number of faults in a mixture", len(shares))
        for fault, share in shares.items():
            require_positive("A share", share)
            if fault.is_pattern:
                raise InputError(
                    "A mixture cannot hold bursts or blocks. Sample each, and add the schedules."
                )
        total = sum(shares.values())
        object.__setattr__(self, "shares", tuple((f, s / total) for f, s in shares.items()))

    @property
    def recurs(self) -> bool:
        return all(fault.recurs for fault, _ in self.shares)

    def positions(self, width: int) -> tuple[int, ...] | None:
        first, *others = {fault.positions(width) for fault, _ in self.shares}
        if others:
            raise InputError(
                "The faults in a mixture must strike the same components: whole numbers, or the same bits. "
                "Sample a schedule for each and add them."
            )
        return first

    def draw(self, failures: AnyFailures, rng: np.random.Generator) -> None:
        choice = rng.choice(len(self.shares), len(failures), p=[share for _, share in self.shares])
        drawn = FailureColumns(len(failures))
        for place, (fault, _) in enumerate(self.shares):
            rows = np.flatnonzero(choice == place)
            fault.draw(own := FailureColumns(len(rows)), rng)
            drawn.put(rows, own)
        for name in ("fault", "value", "timescale"):
            failures[name] = drawn.packed(name)

    @staticmethod
    def effect(failures: AnyFailures) -> Mapping[str, Any]:
        raise TypeError("A schedule names the parts of a mixture, never the mixture.")


PRESETS: dict[str, Fault] = {
    "dead": Dead(),
    "stuck": Mixture({Dead(): 0.84, Saturated(): 0.16}),
    "saturated": Saturated(),
    "weakened": Weakened(),
    "noise": Noise(),
    "drift": Drift(),
    "bitflip": BitFlip(),
    "stuckbit": StuckBit(),
}


def as_fault(fault: Fault | str) -> Fault:
    """A fault, or the preset of that name."""
    if isinstance(fault, Fault):
        return fault
    require_choice("fault", fault, PRESETS)
    return PRESETS[fault]


def by_kind(failures: AnyFailures) -> Iterator[tuple[type[Fault], NDArray[np.intp] | None]]:
    """Each kind of fault that occurs, with its rows, or with None if it has them all."""
    names = failures["fault"]
    if len(names) and names.strides == (0,):
        yield KINDS[names[0].decode()], None
        return
    pending = np.ones(len(names), bool)
    while pending.any():
        name = names[pending.argmax()]
        alike = names == name
        yield KINDS[name.decode()], None if alike.all() else np.flatnonzero(alike)
        pending &= ~alike


def as_hits(failures: AnyFailures) -> Hits:
    """The arithmetic that each failure stands for."""
    hits = Hits(len(failures))
    for kind, rows in by_kind(failures):
        own = hits if rows is None else Hits(len(rows))
        for field, values in kind.effect(failures if rows is None else failures.take(rows)).items():
            own[field] = values
        if rows is not None:
            hits.put(rows, own)
    hits["time"], hits["index"] = failures["time"], failures["index"]
    return hits
