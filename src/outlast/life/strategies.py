"""The designs that a lifetime compares."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from outlast.cluster.judges import Judge, as_judge
from outlast.errors import InputError, listing, require_count
from outlast.faults.wear import Wear
from outlast.hardening.compensation.compensate import Compensate
from outlast.hardening.cyclic import SPARE_BITS
from outlast.hardening.method import Method
from outlast.hardening.methods import METHODS
from outlast.healing.anchored import Anchored
from outlast.healing.consensus import Consensus
from outlast.healing.frugal import Frugal
from outlast.healing.healer import as_repair
from outlast.healing.readback import Recompensate
from outlast.healing.repair import Repair
from outlast.healing.rewriting import Reload, Rewriting, Vote
from outlast.tasks.task import Task
from outlast.training.rules import Rule

MOST_MEMBERS = 1000


@dataclass(frozen=True, init=False)
class Strategy:
    """A design: members under a judge, hardened before service and repaired in it.

    `Strategy.named("heal", anchors=512)` starts from a built-in one.

    Args:
        name: What the results call it.
        members: How many of the given networks it uses, from the first on; by default all.
        copies: Whether they are all copies of the first.
        judge: "mean", "median", "weighted", or a subclass of `Judge`.
        hardening: The methods, or their names, that each member goes through first.
        repair: What mends the cluster as it serves, if anything.
        teacher: Whether the repair also gets the true labels.
        batch_size: The inputs that it serves at once.
        spare_cells: The spares for each cell, any of which can take the place of one that fails.
        cold_spares: Whole copies that are off until the one before has failed. For either kind, None is as
            many as take the storage of a cluster of all the networks.
        feedback: "anchors" or "paper", which are short for `Anchored(anchors)` and `Consensus(rule)`.
        anchors: How many inputs "anchors" keeps.
        rule: The steps of "paper".
    """

    name: str
    members: int | None
    copies: bool
    judge: str | type[Judge]
    hardening: tuple[Method | str, ...]
    repair: Repair | None
    teacher: bool
    batch_size: int
    spare_cells: int | None
    cold_spares: int | None

    def __init__(
        self,
        name: str,
        members: int | None = None,
        copies: bool = False,
        judge: str | type[Judge] = "mean",
        *,
        hardening: Sequence[Method | str] = (),
        repair: Repair | None = None,
        teacher: bool = False,
        batch_size: int = 64,
        spare_cells: int | None = 0,
        cold_spares: int | None = 0,
        feedback: str | None = None,
        anchors: int | None = None,
        rule: Rule | None = None,
    ) -> None:
        as_judge(judge)
        require_count("batch_size", batch_size)
        if members is not None:
            require_count("members", members, high=MOST_MEMBERS)
        for spares in spare_cells, cold_spares:
            require_count("The number of spares", spares or 0, low=0, high=MOST_MEMBERS)
        if spare_cells != 0 != cold_spares:
            raise InputError(f"The strategy {name!r} can have spare cells or cold spares, but not both.")
        if repair is None and feedback is None and (teacher or rule is not None or anchors is not None):
            raise InputError(
                f"The strategy {name!r} has no feedback, so a teacher, anchors or a rule do nothing."
            )
        vars(self).update(name=name, members=members, copies=copies, judge=judge, hardening=tuple(hardening))
        vars(self).update(
            repair=as_repair(repair, feedback, anchors, rule), teacher=teacher, batch_size=batch_size
        )
        vars(self).update(spare_cells=spare_cells, cold_spares=cold_spares)

    @property
    def learns(self) -> bool:
        """Whether its repair does more than write stored values afresh."""
        return not isinstance(self.repair, Rewriting | None)

    @staticmethod
    def named(spec: str, /, **changes: Any) -> Strategy:
        """Read a name such as "tmr", "heal-3" (three members) or "secded+scrub+vote" (hardened first).

        "reload" adds a `Reload`. "scrub" goes with a code; without one, "scrub+tmr" is a `Vote` among copies.
        "compensate" mends a given chip before service, and adds `Recompensate` if there is no other repair.

        Args:
            spec: The name.
            changes: Arguments of `Strategy`, in the place of that one's.
        """
        parts = [part.strip().lower() for part in spec.split("+")]
        hardening = tuple(part for part in parts if part in (*METHODS, SUITABLE_HARDENING))
        bases = [part for part in parts if part not in (*hardening, "reload")] or ["single"]
        base, size, *_ = *re.split(r"-(\d+)$", bases[0]), ""
        if len(bases) > 1 or base not in STRATEGIES:
            raise InputError(
                f"Unknown strategy {spec!r}. Choose one of {listing(STRATEGIES)}, with or without a number "
                "of members or spares (heal-3), and join any of these to it with +: "
                f"{listing([SUITABLE_HARDENING, *METHODS, 'reload'])}."
            )
        named: dict[str, Any] = STRATEGIES[base] | {"name": "+".join(parts), "hardening": hardening}
        if size:
            named[next((key for key in ("spare_cells", "cold_spares") if key in named), "members")] = int(
                size
            )
        heals = not named.keys().isdisjoint({"feedback", "repair"})
        if "reload" in parts:
            if heals or Compensate.name in parts:
                raise InputError(f"In {spec!r}, a reload would undo all that the rest writes. Choose one.")
            named["repair"] = Reload()
        elif base == "tmr" and "scrub" in parts and _MAY_CODE.isdisjoint(parts):
            named |= {"repair": Vote(), "hardening": tuple(part for part in hardening if part != "scrub")}
        elif Compensate.name in parts and not heals:
            named["repair"] = Recompensate()
        if "repair" in changes:
            named["feedback"] = None
        return Strategy(**(named | changes))


SUITABLE_HARDENING = "harden"
_MAY_CODE = {SUITABLE_HARDENING, "secded", "dec", "spare-bits"}
STRATEGIES: dict[str, dict[str, Any]] = {
    "single": {"members": 1, "copies": True},
    "tmr": {"members": 3, "copies": True, "judge": "median"},
    "vote": {},
    "spare-cells": {"members": 1, "copies": True, "spare_cells": None},
    "cold-spares": {"members": 1, "copies": True, "cold_spares": None},
    "paper": {"feedback": "paper"},
    "heal": {"feedback": "anchors"},
    "frugal": {"repair": Frugal()},
    "teacher": {"feedback": "anchors", "teacher": True},
}
DEFAULT = ("single", "tmr", "vote", "spare-cells", "cold-spares", "paper", "heal-1", "heal", "teacher")
FRUGAL = ("frugal-1", "frugal")
UNDER_UPSETS = ("single", "reload", "secded+scrub", "checksum+reload", "scrub+tmr")
_HARDENED = ("heal-3", "harden", "harden+tmr", "harden+heal-1", "harden+heal-3")
_CODED = ("guard-weights", "secded", "secded+scrub")


def that_can_run(names: Sequence[str], wear: Wear, types: set[torch.dtype]) -> list[str]:
    """Less spares that do not suit the wear, and healers if the weights are codes, which do not learn."""
    learns = all(each.is_floating_point and each.itemsize > 1 for each in types)
    named = map(Strategy.named, names)
    return [each.name for each in named if (learns or not each.learns) and _spares_suit(each, wear)]


def _spares_suit(strategy: Strategy, wear: Wear) -> bool:
    if strategy.spare_cells != 0:
        return not (wear.fault.recurs or wear.fault.is_pattern)
    return strategy.cold_spares == 0 or not wear.fault.recurs


def that_suit(task: Task, chosen: list[Strategy], *, may_drop: bool) -> list[Strategy]:
    """Those that heal need a task that can learn. Unless it `may_drop` them, any other task is refused."""
    healers = [
        each.name for each in chosen if isinstance(each.repair, Anchored | Consensus) and not task.learns
    ]
    if healers and not may_drop:
        raise InputError(f"{task} has no `divergence` to train on, so {listing(healers)} cannot heal it.")
    return [each for each in chosen if each.name not in healers]


def as_strategies(
    strategies: str | Sequence[str | Strategy],
    wear: Wear,
    networks: int,
    types: set[torch.dtype],
    also: Sequence[str] = (),
) -> list[Strategy]:
    """Checked strategies with distinct names. "all" stands for every design that suits the case.

    `types` are those that the weights are stored in. `also` are further names that suit.
    """
    everything = [
        *DEFAULT,
        *FRUGAL,
        *(name for name in _HARDENED if networks != 2 or not name.endswith("-3")),
    ]
    everything = that_can_run(everything, wear, types)
    if wear.fault.positions(64) is not None and wear.on != ("nodes",):
        everything += [*_CODED, *["spare-bits+scrub"] * (types <= SPARE_BITS.keys())]
    everything += [name for name in also if name not in everything]
    given = [strategies] if isinstance(strategies, str) else strategies
    listed = [name for each in given for name in (everything if each == "all" else [each])]
    found = [each if isinstance(each, Strategy) else Strategy.named(each) for each in listed]
    if unfit := [each.name for each in found if not _spares_suit(each, wear)]:
        raise InputError(
            f"{listing(unfit)} would replace what fails for good, and spare cells do so one by one. "
            "Against flips, use reload; against bursts and blocks, cold-spares."
        )
    names = [strategy.name for strategy in found]
    require_count("The number of strategies", len(found))
    if len(set(names)) < len(names):
        raise InputError(f"Each strategy needs its own name; got {listing(names)}.")
    return found
