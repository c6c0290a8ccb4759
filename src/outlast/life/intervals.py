"""How often a lifetime's strategies reload, scrub or vote."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from outlast.errors import InputError, listing, require_positive
from outlast.faults.timing import FIT
from outlast.faults.upsets import Upsets
from outlast.faults.wear import Wear
from outlast.hardening.scrubbing import Scrub
from outlast.healing.rewriting import Rewriting
from outlast.life.strategies import Strategy

DEFAULT_REPAIRS = 100


def as_wear(wear: Wear | Upsets | str, hours: float | None, every: float | None) -> Wear:
    """What fails, with the mission's hours in its timing, checked against the hours between repairs."""
    if isinstance(wear, Upsets):
        if hours is None:
            raise InputError("Upsets need the length of the mission: pass `hours`, as 43_800 for five years.")
        wear = wear.wear(hours)
    elif hours is not None:
        raise InputError("`hours` goes with Upsets. A Wear has them in its timing: FIT(rate, hours).")
    if not isinstance(wear := Wear(wear) if isinstance(wear, str) else wear, Wear):
        raise InputError(f"Every run needs failures of its own, so pass a Wear; got {type(wear).__name__}.")
    if every is not None:
        require_positive("every", every)
        if not isinstance(wear.when, FIT):
            raise InputError(
                "`every` is in hours, so it needs Upsets or a FIT timing. For an interval in inputs, give a "
                "Strategy Reload(1000), Vote(1000) or Scrub(1000)."
            )
        if every >= wear.when.hours:
            raise InputError(f"No repair would fall within the mission: every {every:g} hours is too seldom.")
    return wear


def needs_interval(strategy: Strategy) -> bool:
    """Whether a strategy repairs by the clock, and does not say how often."""
    return _is_untimed(strategy.repair) or any(map(_is_untimed, strategy.hardening))


def require_intervals(strategies: Sequence[Strategy]) -> None:
    """Refuse strategies that would need an interval to be made up."""
    if names := [strategy.name for strategy in strategies if needs_interval(strategy)]:
        raise InputError(
            f"Say how many hours pass between repairs, for {listing(names)}: every=24, or --every 24."
        )


def timed(strategy: Strategy, inputs: float) -> Strategy:
    """The strategy, with so many inputs between repairs wherever it names no interval of its own."""
    repair = copy.copy(strategy.repair)
    if isinstance(repair, Rewriting) and _is_untimed(repair):
        repair.every = inputs
    hardening = tuple(Scrub(inputs) if _is_untimed(each) else each for each in strategy.hardening)
    return replace(strategy, repair=repair, hardening=hardening) if needs_interval(strategy) else strategy


def _is_untimed(part: object) -> bool:
    return part.every is None if isinstance(part, Rewriting | Scrub) else part == "scrub"
