"""The designs that a lifetime compares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from outlast.cluster.judges import JUDGES
from outlast.errors import InputError, listing, require_choice, require_count
from outlast.faults.wear import Wear
from outlast.hardening.cyclic import LAYOUTS
from outlast.hardening.methods import METHODS
from outlast.training.rules import Rule


@dataclass(frozen=True)
class Strategy:
    """What serves the inputs. `Strategy.named("heal", anchors=512)` starts from a built-in one.

    It uses the first `members` of the given networks (None: all), or as many `copies` of the first. They are
    hardened by the methods in `hardening`, and serve in batches of `batch_size`. `feedback`, `anchors` and
    `rule` are the Healer's; with a `teacher` it also gets the true labels.
    """

    name: str
    members: int | None = None
    copies: bool = False
    judge: str = "mean"
    feedback: str | None = None
    teacher: bool = False
    anchors: int = 2048
    rule: Rule | None = None
    batch_size: int = 64
    hardening: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        require_choice("judge", self.judge, JUDGES)
        require_count("batch_size", self.batch_size)
        if self.members is not None:
            require_count("members", self.members)
        if self.feedback is not None:
            require_choice("feedback", self.feedback, ("anchors", "paper"))
        elif self.teacher or self.rule is not None:
            raise InputError(
                f"The strategy {self.name!r} has no feedback, so a teacher or rule would do nothing."
            )

    @staticmethod
    def named(spec: str, /, **changes: Any) -> Strategy:
        """Read a name such as "tmr", "heal-3" (three members) or "secded+scrub+vote" (hardened first)."""
        parts = [part.strip().lower() for part in spec.split("+")]
        hardening = tuple(part for part in parts if part in (*METHODS, SUITABLE_HARDENING))
        bases = [part for part in parts if part not in hardening] or ["single"]
        base, _, size = bases[0].partition("-")
        if len(bases) > 1 or base not in STRATEGIES or not (size.isdecimal() or not size):
            raise InputError(
                f"Unknown strategy {spec!r}. Choose one of {listing(STRATEGIES)}, with or without a number "
                "of members (heal-3), and join any of these to it with +: "
                f"{listing([SUITABLE_HARDENING, *METHODS])}."
            )
        named: dict[str, Any] = {"name": "+".join(parts), "hardening": hardening} | (
            {"members": int(size)} if size else {}
        )
        return replace(STRATEGIES[base], **(named | changes))


SUITABLE_HARDENING = "harden"
STRATEGIES = {
    strategy.name: strategy
    for strategy in [
        Strategy("single", members=1, copies=True),
        Strategy("tmr", members=3, copies=True, judge="median"),
        Strategy("vote"),
        Strategy("paper", feedback="paper"),
        Strategy("heal", feedback="anchors"),
        Strategy("teacher", feedback="anchors", teacher=True),
    ]
}
DEFAULT = ("single", "tmr", "vote", "paper", "heal-1", "heal", "teacher")
_HARDENED = ("heal-3", "harden", "harden+tmr", "harden+heal-1", "harden+heal-3")
_CODED = {
    "guard-weights": "secded",
    "secded": "secded",
    "secded+scrub": "secded",
    "spare-bits+scrub": "spare-bits",
}


def as_strategies(
    strategies: str | Sequence[str | Strategy], wear: Wear, networks: int, types: set[torch.dtype]
) -> list[Strategy]:
    """Checked strategies with distinct names. "all" stands for every design that suits the case."""
    everything = [*DEFAULT, *(name for name in _HARDENED if networks != 2 or not name.endswith("-3"))]
    if wear.fault.positions(64) is not None and wear.on != ("nodes",):
        everything += [name for name, code in _CODED.items() if types <= LAYOUTS[code].keys()]
    given = [strategies] if isinstance(strategies, str) else strategies
    listed = [name for each in given for name in (everything if each == "all" else [each])]
    found = [each if isinstance(each, Strategy) else Strategy.named(each) for each in listed]
    names = [strategy.name for strategy in found]
    require_count("The number of strategies", len(found))
    if len(set(names)) < len(names):
        raise InputError(f"Each strategy needs its own name; got {listing(names)}.")
    return found
