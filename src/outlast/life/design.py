"""A strategy made concrete: its networks, and the wear that each of them suffers."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from outlast import batches
from outlast.cluster.cluster import Cluster
from outlast.cluster.judges import JUDGES
from outlast.copying import copied
from outlast.errors import InputError
from outlast.faults.wear import Wear
from outlast.hardening.description import storage_bytes
from outlast.hardening.detectors import detectors_of
from outlast.hardening.memory import stores_of
from outlast.hardening.methods import Recipe, name_of
from outlast.hardening.scrubbing import Scrub
from outlast.healing.repair import Repair
from outlast.healing.rewriting import Reload, Rewriting
from outlast.jobs.jobs import Jobs
from outlast.life.hardening import hardened_members
from outlast.life.service import Service
from outlast.life.strategies import Strategy
from outlast.modules import learning, set_mode

# One network makes a cluster of copies, on as much hardware as triple redundancy.
COPIES = 3
_BYTES_PER_FAILURE, _BYTES_PER_WEIGHT = 100, {False: 24, True: 48}


@dataclass(frozen=True)
class Design:
    """`size` is the members' parameters before hardening, in units of the single network's."""

    strategy: Strategy
    members: list[nn.Module]
    wears: list[Wear]
    size: float
    hardened_by: str

    @property
    def components(self) -> int:
        """How many components can fail."""
        return sum(wear.components(member) for wear, member in zip(self.wears, self.members, strict=True))

    @property
    def is_first_network(self) -> bool:
        """Whether, when new, it answers just as the first of the given networks does."""
        strategy = self.strategy
        return (
            not strategy.hardening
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
        failures = sum(
            wear.expected(member, horizon) for wear, member in zip(self.wears, self.members, strict=True)
        )
        weights = sum(map(_parameters, self.members))
        return _BYTES_PER_FAILURE * failures + _BYTES_PER_WEIGHT[self.strategy.repair is not None] * weights

    def cluster(self) -> Cluster:
        """Fresh hardware for one run."""
        return set_mode(Cluster(map(copied, self.members), self.strategy.judge), training=False)

    def repair(self, cluster: Cluster, service: Service) -> Repair | None:
        """The strategy's repair at work. All that it is given is the cluster and unlabelled inputs."""
        if (repair := copy.copy(self.strategy.repair)) is not None:
            with learning():
                repair.attach(cluster, service.scorer.task)
                repair.start(service.stream, service.seed)
        return repair

    @property
    def member_bytes(self) -> int:
        """Weights, check bits and buffers."""
        return sum(map(storage_bytes, self.members))

    def safe_bytes(self, service: Service) -> int:
        """What the repair keeps."""
        if (repair := self.repair(self.cluster(), service)) is None:
            return 0
        if not isinstance(repair, Rewriting):  # Adam makes its state in the first step.
            repair.serve(batches.take(service.stream, slice(1)), None)
        return repair.storage_bytes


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
    needed = [(s.hardening, place) for s, places in zip(strategies, chosen, strict=True) for place in places]
    prepared = hardened_members(needed, networks, wear, service, jobs.progress)
    designs = []
    for strategy, places in zip(strategies, chosen, strict=True):
        members = [prepared[strategy.hardening, place].network for place in places]
        recipes = dict.fromkeys(_label(prepared[strategy.hardening, place].recipe) for place in places)
        wears = [wear.at_rate_of(networks[0], member) for member in members]
        size = sum(_parameters(networks[place]) for place in places) / _parameters(networks[0])
        designs.append(Design(strategy, members, wears, size, " or ".join(recipes)))
    return designs


def _label(recipe: Recipe) -> str:
    """A scrub's interval is told apart from this, in the study's own unit."""
    return name_of(tuple(Scrub() if type(method) is Scrub else method for method in recipe))


def _parameters(network: nn.Module) -> int:
    return max(sum(parameter.numel() for parameter in network.parameters()), 1)
