"""Scrubbing: writing corrected words back, before more errors pile up in them."""

import math
from dataclasses import dataclass
from typing import Self

from torch import nn

from outlast.errors import InputError, require_positive
from outlast.faults.damage import Damage
from outlast.hardening.memory import protect, stores_of
from outlast.hardening.method import Context, Method
from outlast.hardening.stores import Store

_DEFAULT_SCRUBS = 100
_MOST_SCRUBS = 100_000


@dataclass(frozen=True)
class Scrub(Method):
    """Plan a `scrub` after `every` so many inputs: by default, 100 times over the horizon.

    It follows a code. Simulations keep to the plan; in service, the serving loop calls `scrub`.

    Args:
        every: The inputs between two scrubs.
    """

    every: float | None = None

    name = "scrub"
    reads_rows = False

    def __post_init__(self) -> None:
        if self.every is not None:
            require_positive("every", self.every)

    def apply(self, model: nn.Module, context: Context) -> None:
        coded = [store for store in protect(model, context.sites(model)) if store.code is not None]
        if not coded:
            raise InputError(
                "Scrubbing needs a code to correct with: put spare-bits, secded or dec before it."
            )
        every = self.every or context.horizon / _DEFAULT_SCRUBS
        if not every < context.horizon:
            raise InputError("No scrub would fall within the horizon: pass a longer `horizon`, in inputs.")
        for store in coded:
            store.scrub_every = every


class Scrubbed(int):
    """The number of words that a scrub found errors in: those that it `corrected`, and those `lost`."""

    corrected: int
    lost: int

    def __new__(cls, corrected: int, lost: int = 0) -> Self:
        found = super().__new__(cls, corrected + lost)
        found.corrected, found.lost = corrected, lost
        return found

    def __repr__(self) -> str:
        return f"Scrubbed(corrected={self.corrected}, lost={self.lost})"

    __str__ = int.__repr__


def scrub(model: nn.Module) -> Scrubbed:
    """Correct a coded model's stored words in place, and return the number that had errors.

    That number also has `corrected` and `lost`. A lost word keeps its stand-in, and no later scrub counts it:
    reload the model to get it back. Narrow numbers that share their check bits count as one word.

    Args:
        model: A model that was hardened with spare-bits, secded or dec.
    """
    if not (coded := [store for store in stores_of(model) if store.code is not None]):
        raise InputError("The model has no code to scrub with. Harden it with spare-bits, secded or dec.")
    return Scrubbed(*map(sum, zip(*map(_scrub, coded), strict=True)))


def advance(damaged: Damage, time: float) -> None:
    """`damaged.advance(time)`, with the planned scrubs on the way.

    A scrub that is due at `time` itself waits for the next call, so that a score taken now is not flattered.
    Scrubs are writes, and a wrong repair outlasts the `damage` block: simulate on a copy.
    """
    due: dict[float, list[Store]] = {}
    for store in stores_of(damaged.model):
        if every := store.scrub_every:
            rounds = range(max(math.ceil(damaged.time / every), 1), math.ceil(time / every))
            if len(rounds) > _MOST_SCRUBS:
                raise InputError(f"Cannot simulate {len(rounds):,} scrubs; the limit is {_MOST_SCRUBS:,}.")
            for count in rounds:
                due.setdefault(min(max(count * every, damaged.time), time), []).append(store)
    scrubbed_at: dict[Store, int] = {}
    for moment, stores in sorted(due.items()):
        damaged.advance(moment)
        failed = damaged.failed
        for store in stores:
            if scrubbed_at.get(store) != failed:
                store.repair()
                scrubbed_at[store] = failed
    damaged.advance(time)


def _scrub(store: Store) -> tuple[int, int]:
    store.require_code()
    if any(found := store.errors()):
        store.repair()
    return found
