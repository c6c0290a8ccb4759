"""A description of failures to come, and sampling it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from outlast.batches import Indices
from outlast.errors import InputError, listing, require_between, require_choice, require_count
from outlast.faults.components import NO_BITS_IN_CELLS, PARTS, Group, left_out, select
from outlast.faults.kinds import PRESETS, Fault, as_fault
from outlast.faults.patterns import Pattern
from outlast.faults.records import FailureColumns
from outlast.faults.schedule import Grouped, Schedule, Section
from outlast.faults.timing import Poisson, Timing
from outlast.memory_limits import require_memory

TRANSIENT = ("activations", "cache")
_UPSET_BYTES = 32

type Seed = int | Sequence[int] | np.random.SeedSequence | np.random.Generator


@dataclass(frozen=True, init=False)
class Wear:
    """What breaks, where and when.

    Under a bit fault each bit is a component, so a fraction is a bit error rate. Under a `Burst` or a
    `Block`, counts and rates are those of events.

    Args:
        fault: A `Fault`, or a preset's name such as "dead", "stuck" or "bitflip".
        on: "memory" (all stored bits), "links" (or "weights"), "biases", "gains", "parameters" (those
            three), "buffers", "scales", "cells" (the links on a crossbar), "nodes", or several. By default a
            bit fault strikes memory, and any other links. "activations" and a language model's "cache" are
            transient: `when` then gives the faults that each input meets, in `sweep` or under `Resampled`.
            Only `assess` takes the cache together with what is stored.
        when: A `Timing`. Calls that choose their own rates, such as `sweep`, need none.
        match: Only tensors whose state-dict names fit these patterns, with `*` and `?`. A module's name
            covers all that it holds.
        exclude: No tensors whose names fit these patterns.

    >>> import outlast, torch
    >>> wear = outlast.Wear(outlast.Dead(), on="links", when=outlast.Exactly(fraction=0.5))
    >>> len(wear.sample(torch.nn.Linear(4, 3), horizon=100, seed=0))
    6
    """

    fault: Fault
    on: tuple[str, ...]
    when: Timing | None
    match: tuple[str, ...]
    exclude: tuple[str, ...]

    def __init__(
        self,
        fault: Fault | str,
        on: str | Sequence[str] | None = None,
        when: Timing | None = None,
        *,
        match: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
    ) -> None:
        if not (when is None or isinstance(when, Timing)):
            raise InputError(f"`when` must be Exactly, Poisson, FIT or Weibull; got {when!r}.")
        fault = as_fault(fault)
        if on is None:
            on = "links" if fault.positions(64) is None else "memory"
        vars(self).update(
            fault=fault,
            on=tuple("links" if part == "weights" else part for part in _several(on)),
            when=when,
            match=_several(match),
            exclude=_several(exclude),
        )
        require_count("The number of kinds of component", len(self.on))
        for part in self.on:
            require_choice("kind of component", part, [*PARTS, *TRANSIENT])
        if "activations" in self.on and not self.is_transient:
            raise InputError("Faults in activations are transient, so they cannot share a Wear with others.")

    def __str__(self) -> str:
        named = next((name for name, preset in PRESETS.items() if preset == self.fault), repr(self.fault))
        matching = f" matching {listing(self.match)}" if self.match else ""
        sparing = f" except {listing(self.exclude)}" if self.exclude else ""
        timing = f", failing as {self.when}" if self.when else ""
        return f"{named} {' and '.join(self.on)}{matching}{sparing}{timing}"

    @property
    def is_transient(self) -> bool:
        """Whether it strikes only activations or a cache, anew for each input."""
        return set(self.on) <= set(TRANSIENT)

    def groups(self, model: nn.Module) -> list[Group]:
        """The tensors that this wear can strike."""
        if part := next((part for part in self.on if part in TRANSIENT), None):
            raise InputError(
                f"Faults in {part} are transient, and each input meets its own, so they make no schedule and "
                f"wear nothing out. Use assess or sweep with on={part!r}, or train(Resampled(wear))."
            )
        return self.among(select(model, self.on, self.match, self.exclude))

    def among(self, groups: Sequence[Group]) -> list[Group]:
        """Those of some groups that have bits for this wear to strike."""
        if not (widest := max(group.width for group in groups)) and self.fault.positions(64):
            raise InputError(NO_BITS_IN_CELLS)
        self.fault.positions(widest or 64)  # Refuses a bit that none of them has.
        return [group for group in groups if self.components_in(group)]

    def positions(self, group: Group) -> tuple[int, ...] | None:
        """The bits that are components at each of a group's `places`; None if a place fails whole."""
        bits = group.bits_under(self.fault)
        return self.fault.first_bits(bits) if bits and isinstance(self.fault, Pattern) else bits

    def places(self, group: Group) -> int:
        """How many numbers a group has, or how many blocks."""
        return self.fault.places(group) if isinstance(self.fault, Pattern) else group.size

    def components_in(self, group: Group) -> int:
        """How many of a group's components can fail."""
        bits = self.positions(group)
        return self.places(group) * (1 if bits is None else len(bits))

    def extent(self, groups: Sequence[Group]) -> float:
        """The most rows that an event takes in a schedule, on average over the groups' components."""
        if not isinstance(self.fault, Pattern):
            return 1
        extents, counts = list(map(self.fault.extent, groups)), list(map(self.components_in, groups))
        return float(np.average(extents, weights=counts))

    def spread(self, events: Schedule, groups: Sequence[Group], rng: np.random.Generator) -> Schedule:
        """The failures that some events cause, each of which names a component of these groups."""
        spread = self.fault.spread(events, groups, rng) if isinstance(self.fault, Pattern) else events
        if not any(firsts := [group.first for group in groups]):
            return spread
        failures = spread.failures.copy()
        failures["index"] += np.array(firsts)[failures["tensor"]]
        return Schedule(failures, spread.names)

    def left_out(self, model: nn.Module) -> str:
        """A sentence on the memory that this wear spares, or "" if there is none to speak of.

        Args:
            model: The module whose memory counts.
        """
        return left_out(model, self.groups(model))

    def components(self, model: nn.Module) -> int:
        """How many components of the model can fail.

        Args:
            model: The module whose components count.
        """
        return sum(map(self.components_in, self.groups(model)))

    def expected(self, model: nn.Module, horizon: float = 0) -> float:
        """About how many events a sample would hold.

        Args:
            model: The module whose components count.
            horizon: The length of the service, in inputs served or training steps.
        """
        components = self.components(model)
        return self._upsets(components, horizon) or self._timing().expected(components, horizon)

    def at_rate_of(self, reference: nn.Module, model: nn.Module) -> Wear:
        """The wear that gives `model` the rate per component that this one gives `reference`.

        Args:
            reference: The module that this wear's counts and rates are meant for.
            model: A module of another size.
        """
        ratio = self.components(model) / self.components(reference)
        return self if self.when is None else replace(self, when=self.when.resized(ratio))

    def sample(self, model: nn.Module, horizon: float = 0, seed: Seed = 0) -> Schedule:
        """Draw the failures up to `horizon`, uniformly over components. No weight is read.

        None fails twice, but for bit flips under `Poisson` or `FIT`.

        Args:
            model: The module that fails. It may be on the meta device.
            horizon: The length of the service, in inputs served or training steps.
                At 0, everything fails at once.
            seed: Anything that `numpy.random.default_rng` takes. It fixes the schedule.
        """
        return self.draw(self.groups(model), horizon, seed)

    def draw(self, groups: Sequence[Group], horizon: float, seed: Seed) -> Schedule:
        """`sample`, for a loop that has looked the groups up once."""
        require_between("horizon", horizon, 0)
        rng = np.random.default_rng(seed)
        components = sum(map(self.components_in, groups))
        if upsets := self._upsets(components, horizon):
            require_memory(f"a sample of {upsets:.3g} upsets", int(_UPSET_BYTES * upsets))
            times = horizon * rng.random(rng.poisson(upsets))
        else:
            times = self._timing().times(components, horizon, rng)
        index, spans = self._choose(groups, len(times), rng, replace=bool(upsets))
        for span in spans if horizon else ():
            rng.shuffle(index[span])
            times[span].sort()
        return self._schedule(groups, spans, index, times if horizon else None, rng)

    def draw_in_stages(self, groups: Sequence[Group], counts: Sequence[int], seed: Seed) -> Schedule:
        """A sample in which `counts[k]` components have failed by time k, whatever `when` says."""
        rng = np.random.default_rng(seed)
        index, spans = self._choose(groups, counts[-1], rng)
        rng.shuffle(stages := np.arange(len(counts)).repeat(np.diff(counts, prepend=0)))
        stages = stages.astype(np.min_scalar_type(len(counts)))  # Short keys sort by radix.
        for span in spans:
            order = stages[span].argsort(kind="stable")
            index[span], stages[span] = index[span][order], stages[span][order]
        return self._schedule(groups, spans, index, stages, rng)

    def draw_for_inputs(self, groups: Sequence[Group], counts: Indices, rng: np.random.Generator) -> Schedule:
        """A sample in which input k meets `counts[k]` events of its own, at time k."""
        starts = np.cumsum([0, *map(self.components_in, groups)])
        require_memory("the faults of a batch", _UPSET_BYTES * int(counts.sum()))
        repeats = isinstance(self.when, Poisson)
        chosen = [rng.choice(starts[-1], count, repeats, shuffle=False) for count in counts if count]
        index, inputs = np.concatenate([np.empty(0, int), *chosen]), np.arange(len(counts)).repeat(counts)
        owners = starts.searchsorted(index, "right") - 1
        order = owners.argsort(kind="stable")
        spans = [slice(*ends) for ends in pairwise(owners[order].searchsorted(range(len(starts))).tolist())]
        return self._schedule(groups, spans, (index - starts[owners])[order], inputs[order], rng)

    def _choose(
        self, groups: Sequence[Group], count: int, rng: np.random.Generator, *, replace: bool = False
    ) -> tuple[NDArray[np.int64], list[slice]]:
        """Some components, each numbered within its group, and where each group's stand among them."""
        starts = list(accumulate(map(self.components_in, groups), initial=0))
        # For a large share, NumPy shuffles a list of them all.
        require_memory("sampling these failures", 8 * starts[-1] * (20 * count > starts[-1] and not replace))
        index = np.sort(rng.choice(starts[-1], count, replace=replace, shuffle=False))
        spans = [slice(*ends) for ends in pairwise(index.searchsorted(starts).tolist())]
        for span, start in zip(spans[1:], starts[1:], strict=False):
            index[span] -= start
        return index, spans

    def _schedule(
        self,
        groups: Sequence[Group],
        spans: Sequence[slice],
        index: NDArray[np.int64],
        times: NDArray[Any] | None,
        rng: np.random.Generator,
    ) -> Schedule:
        """The failures of some chosen components, which in each span are in time order."""
        bits = np.full(len(index), -1, np.int8)
        for group, span in zip(groups, spans, strict=True):
            if positions := self.positions(group):
                index[span], bit = np.divmod(index[span], len(positions))
                bits[span] = np.array(positions)[bit]

        columns = FailureColumns(len(index))
        self.fault.draw(columns, rng)
        columns["index"], columns["time"] = index, 0 if times is None else times
        if self.fault.positions(64) is not None:
            columns["bit"] = bits
        sections = [Section(group.site, group.name, span) for group, span in zip(groups, spans, strict=True)]
        events = Grouped(columns, sections, int(rng.random() * 2**53) if times is None else None)
        return self.spread(events, groups, rng)

    def _upsets(self, components: int, horizon: float) -> float | None:
        return self._timing().upsets(components, horizon) if self.fault.recurs else None

    def _timing(self) -> Timing:
        if self.when is None:
            raise InputError("This Wear has no `when`: give it Exactly, Poisson, FIT or Weibull.")
        return self.when


def _several(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
