"""The options that describe upsets, and a mission under them."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from outlast.cli import options
from outlast.cli.options import FAILURES, option
from outlast.errors import InputError

if TYPE_CHECKING:
    from outlast.faults.upsets import Upsets

_UPSETS = "Upsets per bit-day in all memory, such as 4e-7; or a preset, such as leo-alsat1-sram."
_EVERY = "The hours between two reloads, scrubs or votes."


@dataclass(frozen=True)
class Radiation:
    """The upsets, how long they go on, and how often memory is repaired."""

    upsets: Annotated[str | None, option(FAILURES, "RATE", _UPSETS)] = None
    burst: options.Burst = None
    interleave: options.Interleave = None
    hours: options.Hours = None
    every: Annotated[float | None, option(FAILURES, "HOURS", _EVERY)] = None

    def described(self, per_inference: float = 0) -> Upsets:
        """The same as `Upsets`. --burst and --interleave take the place of a preset's."""
        if self.upsets is None or self.hours is None:
            raise InputError("Give --upsets and --hours: a rate per bit-day or a preset, and a length.")
        from outlast.cli.patterns import burst_sizes
        from outlast.faults.upsets import Upsets

        try:
            rate = float(self.upsets)
        except ValueError:
            upsets = Upsets.named(self.upsets)
        else:
            upsets = Upsets(rate)
        if self.burst is not None:
            source = upsets.source and f"{upsets.source} The sizes were changed from those."
            upsets = replace(upsets, sizes=burst_sizes(self.burst), source=source)
        interleave = upsets.interleave if self.interleave is None else self.interleave
        return replace(upsets, interleave=interleave, per_inference=per_inference)
