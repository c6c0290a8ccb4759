"""A radiation environment, as one memory sees it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from outlast.errors import require_between, require_choice
from outlast.faults.patterns import Burst
from outlast.faults.timing import FIT
from outlast.faults.wear import Wear

_FIT_DAYS, _MEGABIT, _SECONDS_A_DAY = 1e9 / 24, 2**20, 86_400


@dataclass(frozen=True)
class Upsets:
    """Single-event upsets, at a constant rate in all of a model's memory.

    Args:
        per_bit_day: Events for each stored bit in a day. A burst counts once.
        sizes: How many adjacent bits an event flips, with each number's share of the events.
        interleave: How many consecutive words have their bits laid out in turn, as in `Burst`.
        per_inference: The mean number of transient bit flips in the activations of one inference.
        source: Where the figures come from, for reports.

    >>> import outlast
    >>> print(outlast.Upsets(4e-7, sizes={1: 0.9, 2: 0.1}))
    4e-07 upsets per bit-day, of which 90% flip 1 bit and 10% flip 2 adjacent bits; words are not interleaved
    """

    per_bit_day: float
    sizes: Mapping[int, float] = field(default_factory=lambda: {1: 1.0}, hash=False)
    interleave: int = 1
    per_inference: float = 0
    _: KW_ONLY
    source: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        require_between("per_bit_day", self.per_bit_day, 0)
        require_between("per_inference", self.per_inference, 0)
        vars(self)["sizes"] = dict(self.fault.sizes)

    @staticmethod
    def named(name: str) -> Upsets:
        """What one part met in one orbit, as published. Another part may differ by orders of magnitude.

        Args:
            name: "leo-alsat1-sram", "leo-alsat1-sram-2008" or "lunar-clementine-recorder".
        """
        require_choice("preset", name, PRESETS)
        return replace(PRESETS[name])

    @classmethod
    def from_fit(cls, per_megabit: float, **others: Any) -> Upsets:
        """Upsets from a data sheet's soft error rate.

        Args:
            per_megabit: Events in 10⁹ hours for each 2²⁰ bits.
            others: The other arguments of `Upsets`.
        """
        require_between("per_megabit", per_megabit, 0)
        return cls(per_megabit / _MEGABIT / _FIT_DAYS, **others)

    @classmethod
    def from_cross_section(cls, cm2_per_bit: float, per_cm2_second: float, **others: Any) -> Upsets:
        """Upsets from a beam test and a flux. Both must be of the same particles, at the same energies.

        Args:
            cm2_per_bit: The cross-section of one bit, in cm².
            per_cm2_second: The flux, in particles for each cm² and second.
            others: The other arguments of `Upsets`.
        """
        require_between("cm2_per_bit", cm2_per_bit, 0)
        require_between("per_cm2_second", per_cm2_second, 0)
        return cls(cm2_per_bit * per_cm2_second * _SECONDS_A_DAY, **others)

    @property
    def fault(self) -> Burst:
        """What one event does."""
        return Burst(self.sizes, self.interleave)

    @property
    def fit_per_bit(self) -> float:
        """Events for each stored bit in 10⁹ hours."""
        return self.per_bit_day * _FIT_DAYS

    def wear(self, hours: float) -> Wear:
        """The upsets in memory, for a horizon that stands for a mission. It leaves out `per_inference`.

        Args:
            hours: The length of the mission.
        """
        return Wear(self.fault, on="memory", when=FIT(self.fit_per_bit, hours))

    def __str__(self) -> str:
        flips = {size: "1 bit" if size == 1 else f"{size} adjacent bits" for size in self.sizes}
        *first, last = (f"{100 * share:.4g}% flip {flips[size]}" for size, share in self.sizes.items())
        shares = f"of which {', '.join(first)} and {last}" if first else f"each of {flips[max(flips)]}"
        clauses = [f"{self.per_bit_day:.3g} upsets per bit-day, {shares}"]
        if max(flips) > 1:
            layout = f"interleaved {self.interleave} ways" if self.interleave > 1 else "not interleaved"
            clauses.append(f"words are {layout}")
        if self.per_inference:
            clauses.append(f"{self.per_inference:.3g} bit flips in the activations of each inference")
        return "; ".join(clauses)


PRESETS = {
    "leo-alsat1-sram": Upsets(
        4.04e-7,
        {1: 0.986, 2: 0.0122, 3: 0.0018},
        source='The abstract of "A Review of in-orbit Observations of Radiation-Induced Effects in '
        'Commercial Memories onboard Alsat-1", on eight years in low orbit. Its double-byte errors are taken '
        "for 2 adjacent bits, and its multiple-bit and severe errors for 3.",
    ),
    "leo-alsat1-sram-2008": Upsets(
        1e-6,
        {1: 0.8, 2: 0.2},
        source="The abstract of Bentoutou and Djaifri, 2008, doi:10.1109/NSSMIC.2008.4774882, on Alsat-1 in "
        "low orbit. Its double-bit and multiple-bit errors are all taken for 2 adjacent bits.",
    ),
    "lunar-clementine-recorder": Upsets(
        71 / 2.1e9,
        source='The abstract of "Single Event Upset Effects on the Clementine Solid State Data Recorder": '
        "about 71 flips a day in 2.1 Gbit. It gives no sizes, so each is taken for a single bit.",
    ),
}
