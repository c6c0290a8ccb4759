"""Hardening the members before they go into service. It learns from the stream, and never from labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from outlast import calling
from outlast.faults.timing import Exactly
from outlast.faults.wear import Wear
from outlast.hardening.choosing import choose
from outlast.hardening.method import Mission
from outlast.hardening.methods import applied, as_methods, candidates, mission_for
from outlast.hardening.rows import Rows
from outlast.jobs.jobs import Jobs
from outlast.jobs.progress import progress_bar
from outlast.jobs.worker import one_thread
from outlast.life.horizon import fatal_share
from outlast.life.service import Service
from outlast.life.strategies import SUITABLE_HARDENING
from outlast.scores import Scorer

Order = tuple[tuple[Any, ...], int]  # The methods, and the network to apply them to.

# Training for far more damage than a network can bear only makes it worse while it is young.
_LIVES_TRAINED_FOR = (2, 0.5)
_FATAL_AGREEMENT, _PILOT_ROWS, _PILOT_RUNS = 0.88, 2000, 8


def hardened_networks(
    orders: Sequence[Order], networks: Sequence[nn.Module], wear: Wear, service: Service, progress: bool
) -> dict[Order, nn.Module]:
    """Each order's network."""
    ready = {order: networks[order[1]] for order in orders}
    if pending := [order for order in ready if order[0]]:
        with progress_bar("Hardening", 0, len(pending), shown=progress) as advance, one_thread():
            workshop = _Workshop(networks[0], wear, service)
            for methods, place in pending:
                for method in methods:
                    ready[methods, place] = workshop.harden(
                        ready[methods, place], method, service.seed + place
                    )
                advance()
    return ready


class _Workshop:
    def __init__(self, network: nn.Module, wear: Wear, service: Service) -> None:
        self._service = service
        stride = max(calling.count(service.stream) // _PILOT_ROWS, 1)
        pilot = calling.take(service.stream, slice(None, None, stride))
        scorer = Scorer.of_agreement(calling.predict(network, pilot), service.task)
        components = wear.components(network)
        at_horizon = wear.expected(network, service.horizon) / components
        fatal = fatal_share(wear, service.horizon, network, pilot, scorer, _FATAL_AGREEMENT, at_horizon)
        shares = (max(min(lives * fatal, at_horizon), 1 / components) for lives in _LIVES_TRAINED_FOR)
        self._wears = [replace(wear, when=Exactly(fraction=share)) for share in shares]
        self._pilot = Rows(pilot, None, service.task)

    def harden(self, network: nn.Module, method: Any, seed: int) -> nn.Module:
        """A named method is applied as it is. Outlast's own choice backs off if it spoils the network."""
        if method != SUITABLE_HARDENING:
            return applied(network, as_methods(method), self._mission(network, self._wears[0], seed))
        for wear in self._wears:
            mission, most_lost = self._mission(network, wear, seed), self._service.drop / 2
            recipes = candidates(network, mission)
            choice = choose(network, recipes, mission, self._pilot, _PILOT_RUNS, Jobs(workers=1), most_lost)
            if choice.recipe:
                return choice.model
        return network

    def _mission(self, network: nn.Module, wear: Wear, seed: int) -> Mission:
        service = self._service
        return mission_for(network, wear, service.stream, None, service.horizon, (), seed, service.task)
