"""Repairs that write stored bits afresh, and learn nothing: from a clean copy, or by vote."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from outlast.alarming import alarms
from outlast.batches import Batch
from outlast.errors import InputError
from outlast.faults.damage import rewrite
from outlast.faults.sites import require_reach, sites_of, stored
from outlast.faults.words import as_words
from outlast.hardening.detectors import detectors_of
from outlast.healing.repair import Repair

type Words = dict[str, Tensor]


class Rewriting(Repair):
    """A repair that `mend`s all memory after `every` so many inputs. Flips go, and stuck bits stay."""

    needs_task, counts_writes = False, True

    def __init__(self, every: float | None = None) -> None:
        if every is not None and not every > 0:
            raise InputError(f"every must be above 0; got {every}.")
        self.every = every

    @abstractmethod
    def mend(self) -> None:
        """Rewrite the members' memory now."""

    @property
    def listens(self) -> bool:
        """Whether an alarm can set it off too."""
        return False

    @property
    def routine_writes(self) -> int:
        """The numbers that it writes in a round, even if nothing has failed."""
        return 0

    def start(self, inputs: Batch, seed: int) -> None:
        if self.every is None and not self.listens:
            raise InputError(
                f"{self!r} would never act. Say after how many inputs it should: {type(self).__name__}(1000)."
            )
        self.state.update(every=self.every, rounds=0)

    def resume(self) -> None:
        self.every = self.state["every"] = self.every or self.state["every"]

    def step(self, inputs: Batch, labels: Any) -> None:
        if (rounds := int(self.work.served // (self.every or math.inf))) != self.state["rounds"]:
            self.state["rounds"] = rounds
            self.mend()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.every or ''})"

    def _words(self) -> list[Words]:
        return list(map(words_of, self.cluster.members))


class Reload(Rewriting):
    """Rewrites all that the members store, check bits included, from a clean copy that never fails.

    If the model has a detector, it also reloads at once after a batch that raised an alarm.

    Args:
        every: The inputs between two reloads. None is for alarms alone, or leaves it to a study.

    >>> import outlast, torch
    >>> model, x = torch.nn.Linear(4, 3), torch.randn(10, 4)
    >>> outlast.Healer(model, x, repair=outlast.Reload(1000)).storage_bytes
    60
    """

    @property
    def listens(self) -> bool:
        return self.cluster.tolerance is not None or bool(detectors_of(self.cluster))

    @property
    def routine_writes(self) -> int:
        return sum(site.size for site in stored(sites_of(self.cluster.members)))

    @property
    def alarms(self) -> int:
        """How many batches have raised an alarm."""
        return int(self.state.get("alarms", 0))

    def serve(self, inputs: Batch, labels: Any, *, is_heard: bool = True) -> Any:
        if not self.listens:
            return super().serve(inputs, labels, is_heard=is_heard)
        with self.on_alarm():
            return super().serve(inputs, labels)

    @contextmanager
    def on_alarm(self) -> Iterator[None]:
        """A block for one pass, after which it reloads if a detector fired."""
        with alarms(self.cluster) as heard:
            yield
        if heard.ever.any():
            self.state["alarms"] = self.alarms + 1
            self.mend()

    def start(self, inputs: Batch, seed: int) -> None:
        super().start(inputs, seed)
        self.state["clean"] = distinct(self._words())

    def mend(self) -> None:
        clean = self.state["clean"]
        for place, member in enumerate(self.cluster.members):
            rewrite(member, clean[place % len(clean)])
        self.work.written += self.routine_writes


class Vote(Rewriting):
    """Rewrites each stored bit of three or more copies as most of them have it. A tie changes nothing.

    Args:
        every: The inputs between two votes. In a `Strategy`, None leaves that to the study.
    """

    def start(self, inputs: Batch, seed: int) -> None:
        super().start(inputs, seed)
        if self.cluster.size < 3 or not _are_copies(self._words()):
            raise InputError(
                "A vote on bits needs three or more copies of one network: "
                'Cluster([copy.deepcopy(model) for _ in range(3)], judge="median").'
            )

    def mend(self) -> None:
        members = self._words()
        voted: list[Words] = [{} for _ in members]
        for name in members[0]:
            copies = [own[name] for own in members]
            if not all(torch.equal(copies[0], each) for each in copies[1:]):
                most, half = _majority(copies)
                for own, words in zip(voted, copies, strict=True):
                    if not torch.equal(new := most | words & half, words):
                        own[name] = new
                        self.work.written += int((new != words).sum())
        for member, own in zip(self.cluster.members, voted, strict=True):
            rewrite(member, own)


def words_of(model: nn.Module) -> Words:
    """All that a model stores, as integers in the same memory."""
    sites = stored(sites_of(model))
    require_reach([site.name for site in sites if site.format is None], "memory")
    return {site.name: as_words(site.tensor.detach()) for site in sites}


def distinct(members: list[Words]) -> list[Words]:
    """A copy of each member's words. Copies of one network share one."""
    kept = members[:1] if _are_copies(members) else members
    return [{name: words.clone() for name, words in own.items()} for own in kept]


def _majority(copies: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The bits that more than half of the copies have set, and those that at least half have."""
    at_least = [torch.full_like(copies[0], -1), *[torch.zeros_like(copies[0])] * (len(copies) // 2 + 1)]
    for words in copies:
        for count in range(len(at_least) - 1, 0, -1):
            at_least[count] = at_least[count] | at_least[count - 1] & words
    return at_least[-1], at_least[(len(copies) + 1) // 2]


def _are_copies(members: list[Words]) -> bool:
    first, *others = members
    return all(
        own.keys() == first.keys() and all(torch.equal(own[name], first[name]) for name in first)
        for own in others
    )
