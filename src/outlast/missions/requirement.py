"""What a mission asks of a design."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from outlast.errors import InputError, require_between, require_positive
from outlast.stats.estimate import Estimate


@dataclass(frozen=True, kw_only=True)
class Requirement:
    """Limits on a mission's figures. A design meets it if each whole interval is on the right side.

    Args:
        wrong_per_million: The most answers in a million that may be wrong with no alarm.
        survival: The least chance that the score is never more than `drop` down.
        availability: The least share of the time that it is not.
        coverage: The least share of harmful upsets that are corrected or raise an alarm.
    """

    wrong_per_million: float | None = None
    survival: float | None = None
    availability: float | None = None
    coverage: float | None = None

    def __post_init__(self) -> None:
        if not self.limits:
            raise InputError("A requirement needs a limit, such as wrong_per_million=100 or survival=0.999.")
        for name, limit in self.limits.items():
            require_positive(name, limit)
            require_between(name, limit, 0, 1e6 if name == "wrong_per_million" else 1)

    @property
    def limits(self) -> dict[str, float]:
        """Those that were given."""
        return {name: limit for name, limit in asdict(self).items() if limit is not None}

    def verdicts(self, figures: Mapping[str, Estimate]) -> dict[str, bool | None]:
        """For each limit, whether its figure keeps it, or None if the interval holds it."""
        found = {}
        for name, limit in self.limits.items():
            sign = -1 if name == "wrong_per_million" else 1
            worst, best = sorted(sign * (end - limit) for end in (figures[name].low, figures[name].high))
            found[name] = True if worst >= 0 else False if best < 0 else None
        return found

    def verdict(self, figures: Mapping[str, Estimate]) -> bool | None:
        """True or False, or None if the intervals leave it open."""
        verdicts = self.verdicts(figures).values()
        return False if False in verdicts else None if None in verdicts else True

    def __str__(self) -> str:
        return " and ".join(
            f"at most {limit:,g} wrong answers per million"
            if name == "wrong_per_million"
            else f"{name} of at least {100 * limit:.10g}%"
            for name, limit in self.limits.items()
        )
