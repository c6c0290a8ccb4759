"""A strategy made concrete: its networks, and the wear that each of them suffers."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import filterfalse

from torch import nn

from outlast import batches
from outlast.cluster.cluster import Cluster
from outlast.cluster.judges import JUDGES
from outlast.copying import copied
from outlast.errors import InputError
from outlast.faults.sites import sites_of, stored
from outlast.faults.wear import Wear
from outlast.hardening.description import storage_bytes
from outlast.hardening.detectors import detectors_of
from outlast.hardening.memory import stores_of
from outlast.hardening.methods import Recipe, as_methods, name_of
from outlast.hardening.scrubbing import Scrub
from outlast.healing.frugal import Frugal
from outlast.healing.readback import Recompensate
from outlast.healing.repair import Repair
from outlast.healing.rewriting import Reload, Rewriting
from outlast.jobs.jobs import Jobs
from outlast.life.hardening import compensated, hardened_members, is_for_the_chip
from outlast.life.service import Service
from outlast.life.spares import table_bytes
from outlast.life.strategies import Strategy
from outlast.modules import learning, set_mode
from outlast.stats.rates import Floats

# One network makes a cluster of copies, on as much hardware as triple redundancy.
COPIES = 3
_BYTES_PER_FAILURE, _BYTES_PER_WEIGHT = 100, {False: 24, True: 48}


@dataclass(frozen=True)
class Design:
    """`size` is the members' parameters before hardening, in units of the single network's.

    `mended` are the members as they are written to a given chip, if they are compensated for it.
    """

    strategy: Strategy
    members: list[nn.Module]
    wears: list[Wear]
    size: float
    hardened_by: str
    mended: list[nn.Module]
    spare_cells: int
    cold_spares: int

    @property
    def components(self) -> int:
        """How many components can fail."""
        return sum(map(Wear.components, self.wears, self.members, strict=True)) * (1 + self.spare_cells)

    @property
    def numbers(self) -> int:
        """How many it stores."""
        sites = (site for member in self.members for site in stored(sites_of(member)))
        return sum(site.size for site in sites) * (1 + self.spare_cells)

    @property
    def rounds(self) -> bool:
        """Whether its repair rounds the weights to levels."""
        return isinstance(repair := self.strategy.repair, Frugal) and repair.levels is not None

    @property
    def is_first_network(self) -> bool:
        """Whether, when new, it answers just as the first of the given networks does."""
        strategy = self.strategy
        return (
            not (strategy.hardening or self.rounds)
            and strategy.judge in JUDGES
            and (strategy.copies or len(self.members) == 1)
        )

    @property
    def scrub_every(self) -> float | None:
        """How many inputs may pass between scrubs, if any are planned."""
        return min(filter(None, (store.scrub_every for store in stores_of(self.members[0]))), default=None)

    @property
    def listens(self) -> bool:
        """Whether an alarm makes it reload."""
        return isinstance(self.strategy.repair, Reload) and bool(detectors_of(self.members[0]))

    def working_bytes(self, horizon: int) -> float:
        """About the memory that simulating one run takes."""
        failures = (1 + self.spare_cells) * sum(
            wear.expected(member, horizon) for wear, member in zip(self.wears, self.members, strict=True)
        )
        weights = sum(map(_parameters, self.members))
        return _BYTES_PER_FAILURE * failures + _BYTES_PER_WEIGHT[self.strategy.repair is not None] * weights

    def cluster(self, *, mended: bool = False) -> Cluster:
        """Fresh hardware for one run."""
        members = self.mended if mended and self.mended else self.members
        return set_mode(Cluster(map(copied, members), self.strategy.judge), training=False)

    def commissioned(self, service: Service) -> Cluster:
        """The same, as its repair leaves it before anything fails."""
        cluster = self.cluster()
        if self.rounds:
            self.repair(cluster, service)
        return cluster

    def replaced(self, failures: Floats, until: float) -> float:
        """How many numbers are written into spare cells or by scrubs, for failures at these times."""
        failures = failures[failures <= until]
        written = min(len(failures), self.components * self.spare_cells // (1 + self.spare_cells))
        if every := self.scrub_every:
            scrubs = until // every - failures // every
            written += int((scrubs > 0 if self.wears[0].fault.recurs else scrubs).sum())
        return float(written)

    def repair(self, cluster: Cluster, service: Service) -> Repair | None:
        """The strategy's repair at work. All that it is given is the cluster and unlabelled inputs."""
        if (repair := copy.copy(self.strategy.repair)) is not None:
            with learning():
                repair.attach(cluster, service.scorer.task)
                repair.start(service.stream, service.seed)
        return repair

    @property
    def member_bytes(self) -> int:
        """Weights, check bits, buffers and spares."""
        return sum(map(storage_bytes, self.members)) * (1 + self.spare_cells + self.cold_spares)

    def safe_bytes(self, service: Service) -> int:
        """What the repair keeps. Spare cells are filled from a clean copy, and found through a table."""
        spares = self.spare_cells and sum(
            storage_bytes(member) + table_bytes(wear.components(member), self.spare_cells)
            for wear, member in zip(self.wears, self.members, strict=True)
        )
        if (repair := self.repair(self.cluster(), service)) is None:
            return spares
        if not isinstance(repair, Rewriting):  # Adam makes its state in the first step.
            repair.serve(batches.take(service.stream, slice(1)), None)
        return spares + repair.storage_bytes


def networks_for(strategy: Strategy, given: int) -> list[int]:
    """Which of the given networks each of a strategy's members is."""
    if strategy.copies or given == 1:
        return [0] * (strategy.members or (COPIES if given == 1 else given))
    if (strategy.members or 0) > given:
        raise InputError(f"{strategy.name} needs {strategy.members} members, but there are {given}.")
    return list(range(strategy.members or given))


def designs_for(
    strategies: Sequence[Strategy], networks: Sequence[nn.Module], wear: Wear, service: Service, jobs: Jobs
) -> list[Design]:
    """The design for each strategy. Every member gets the first network's failure rate per component."""
    chosen = [networks_for(strategy, len(networks)) for strategy in strategies]
    strategies = [_for_the_chip(strategy, service) for strategy in strategies]
    general = [tuple(filterfalse(is_for_the_chip, strategy.hardening)) for strategy in strategies]
    needed = [(methods, place) for methods, places in zip(general, chosen, strict=True) for place in places]
    prepared = hardened_members(needed, networks, wear, service, jobs.progress)
    usual_spares = (COPIES if len(networks) == 1 else len(networks)) - 1
    designs, mend = [], cache(partial(compensated, service=service))
    for strategy, methods, places in zip(strategies, general, chosen, strict=True):
        members = [prepared[methods, place].network for place in places]
        last = tuple(
            method for each in filter(is_for_the_chip, strategy.hardening) for method in as_methods(each)
        )
        recipes = dict.fromkeys(_label(prepared[methods, place].recipe + last) for place in places)
        wears = [wear.at_rate_of(networks[0], member) for member in members]
        size = sum(_parameters(networks[place]) for place in places) / _parameters(networks[0])
        mended = [mend(member, last) for member in members if last]
        spares = (
            usual_spares if each is None else each for each in (strategy.spare_cells, strategy.cold_spares)
        )
        designs.append(Design(strategy, members, wears, size, " or ".join(recipes), mended, *spares))
    return designs


def _for_the_chip(strategy: Strategy, service: Service) -> Strategy:
    """With no chip, there is nothing to compensate for before service."""
    if not any(map(is_for_the_chip, strategy.hardening)):
        return strategy
    if isinstance(strategy.repair, Frugal) and strategy.repair.levels:
        raise InputError(f"In {strategy.name}, compensate would write between the levels. Use a Crossbar.")
    if service.chip is not None:
        return strategy
    if not isinstance(strategy.repair, Recompensate):
        raise InputError(
            f"{strategy.name} compensates once, before service, so it needs a fault map: `chip`."
        )
    return replace(strategy, hardening=tuple(filterfalse(is_for_the_chip, strategy.hardening)))


def _label(recipe: Recipe) -> str:
    """A scrub's interval is told apart from this, in the study's own unit."""
    return name_of(tuple(Scrub() if type(method) is Scrub else method for method in recipe))


def _parameters(network: nn.Module) -> int:
    return max(sum(parameter.numel() for parameter in network.parameters()), 1)
