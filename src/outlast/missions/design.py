"""A strategy made ready to fly: its model, and what its repairs do to upsets."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor, nn

from outlast import batches
from outlast.alarming import alarms
from outlast.batches import Batch
from outlast.cluster.cluster import Cluster
from outlast.cluster.judges import Median, as_judge
from outlast.copying import copied
from outlast.errors import InputError
from outlast.hardening.checksum import Checksum
from outlast.hardening.codes import Coding
from outlast.hardening.description import describe, storage_bytes
from outlast.hardening.detectors import detectors_of
from outlast.hardening.memory import stores_of
from outlast.hardening.method import Context
from outlast.hardening.methods import Recipe, applied, as_methods
from outlast.hardening.scrubbing import Scrub
from outlast.healing.rewriting import Reload, Vote
from outlast.life.design import networks_for
from outlast.life.strategies import Strategy
from outlast.modules import evaluating, set_mode
from outlast.tasks.task import Task


@dataclass(frozen=True)
class Design:
    """Copies of a `member` that was hardened by a `recipe`. `scrubs` says whether its codes are scrubbed."""

    strategy: Strategy
    member: nn.Module
    recipe: Recipe
    scrubs: bool

    @classmethod
    def of(cls, strategy: Strategy, model: nn.Module, context: Context) -> Design:
        """The model under a strategy whose repair, if it has one, rewrites bits."""
        if not isinstance(strategy.repair, Reload | Vote | None):
            raise InputError(
                f"A mission cannot count what {strategy.name} repairs. Simulate it with `lifetime`."
            )
        if strategy.judge == "weighted" or not isinstance(strategy.judge, str):
            raise InputError(
                f"In a mission the judge must be 'mean' or 'median', unlike that of {strategy.name}."
            )
        methods = as_methods(strategy.hardening) if strategy.hardening else ()
        if any(getattr(part, "every", None) for part in (strategy.repair, *methods)):
            raise InputError(f"A mission's `every` sets all intervals, in hours. Give {strategy.name} none.")
        recipe = tuple(method for method in methods if not isinstance(method, Scrub))
        member = set_mode(applied(model, recipe, context), training=False)
        if (scrubs := recipe != methods) and not any(store.code for store in stores_of(member)):
            raise InputError(f"{strategy.name} has no code to scrub with. Add secded, dec or spare-bits.")
        return cls(strategy, member, recipe, scrubs)

    @property
    def codes(self) -> dict[str, str]:
        """The name of the code on each tensor that has one."""
        return {
            name: own["code"] for name, own in describe(self.member).get("weights", {}).items() if own["code"]
        }

    @property
    def members(self) -> int:
        """How many copies fly."""
        return len(networks_for(self.strategy, 1))

    @property
    def needed(self) -> int:
        """How many members must be damaged before an answer can change."""
        return (self.members + 1) // 2 if as_judge(self.strategy.judge) is Median else 1

    @property
    def repairs(self) -> bool:
        """Whether anything happens at the end of an interval."""
        return self.scrubs or self.strategy.repair is not None

    @property
    def votes(self) -> bool:
        """Whether a repair takes each bit by majority."""
        return isinstance(self.strategy.repair, Vote)

    @property
    def has_checksum(self) -> bool:
        """Whether any upset raises an alarm."""
        return any(isinstance(method, Checksum) for method in self.recipe)

    @cached_property
    def has_detector(self) -> bool:
        """Whether its alarms are heard. A vote among copies alone hides faults, and reports none."""
        return any(detectors_of(self.member))

    @property
    def reloads_at_once(self) -> bool:
        """Whether every upset raises an alarm in the next pass, and is gone before the one after."""
        return isinstance(self.strategy.repair, Reload) and self.has_checksum

    @property
    def answers_as_given(self) -> bool:
        """Whether, when new, it answers just as the user's model does, and raises no alarm."""
        is_rounded = any(store.code and store.code.inline for store in stores_of(self.member))
        return not is_rounded and all(isinstance(method, Coding | Checksum) for method in self.recipe)

    @cached_property
    def storage_bytes(self) -> int:
        """The memory that can fail."""
        return self.members * storage_bytes(self.member)

    @property
    def safe_bytes(self) -> int:
        """The memory that is assumed not to: a clean copy."""
        return isinstance(self.strategy.repair, Reload) * storage_bytes(self.member)

    def model(self) -> nn.Module:
        """Fresh hardware."""
        if self.members == 1:
            return copied(self.member)
        copies = [copied(self.member) for _ in range(self.members)]
        return set_mode(Cluster(copies, self.strategy.judge), training=False)

    def outvoted(self, share: float) -> float:
        """The share of answers that are at risk, if this share of each member's are wrong independently."""
        return float(binom.sf(self.needed - 1, self.members, share))

    def heard(self, model: nn.Module, predict: Callable[[Batch], Any], inputs: Batch) -> tuple[Any, Tensor]:
        """The outputs of its `model`, and the rows that raised an alarm."""
        if not self.has_detector:
            return predict(inputs), torch.zeros(batches.count(inputs), dtype=torch.bool)
        if batches.has_sizes(inputs) and batches.count(inputs) > 1:  # Each image is a pass of its own.
            outputs, rows = zip(
                *(self.heard(model, predict, k) for k in batches.rows_of(inputs)), strict=True
            )
            return batches.concatenate(outputs), torch.cat(rows)
        with alarms(model) as raised:
            return predict(inputs), raised.ever.cpu()

    def seconds(self, task: Task, inputs: Batch) -> float:
        """The time for one answer, with all checks and decoding."""
        model, row = self.model(), batches.take(inputs, slice(1))
        answer = partial(self.heard, model, partial(task.predict, model), row)
        return least_seconds(lambda: batches.each(Tensor.cpu, answer()[0]))


@evaluating()
def least_seconds(work: Callable[[], object]) -> float:
    """The least of a few tries."""
    return min(timeit.repeat(work, number=1, repeat=6))
