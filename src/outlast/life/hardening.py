"""Hardening the members before they go into service. It learns from the stream, and never from labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from outlast import calling
from outlast.cluster.meanings import MEANINGS, meaning_of
from outlast.faults.timing import Exactly
from outlast.faults.wear import Wear
from outlast.faults.words import computable
from outlast.hardening.choosing import choose
from outlast.hardening.method import Mission
from outlast.hardening.methods import Recipe, applied, as_methods, candidates, mission_for
from outlast.hardening.rows import Rows
from outlast.jobs.jobs import Jobs
from outlast.jobs.progress import progress_bar
from outlast.jobs.worker import one_thread
from outlast.life.horizon import fatal_share
from outlast.life.service import Service
from outlast.life.strategies import SUITABLE_HARDENING
from outlast.scores import DISAGREEMENT, shares

Order = tuple[tuple[Any, ...], int]  # The methods, and the network to apply them to.

# Training for far more damage than a network can bear only makes it worse while it is young.
_LIVES_TRAINED_FOR = (2, 0.5)
_PILOT_ROWS, _PILOT_RUNS = 2000, 8


class Member(NamedTuple):
    """A network, and the methods that made it what it is."""

    network: nn.Module
    recipe: Recipe = ()


def hardened_members(
    orders: Sequence[Order], networks: Sequence[nn.Module], wear: Wear, service: Service, progress: bool
) -> dict[Order, Member]:
    """Each order's member."""
    ready = {order: Member(networks[order[1]]) for order in orders}
    if pending := [order for order in ready if order[0]]:
        with progress_bar("Hardening", 0, len(pending), shown=progress) as advance, one_thread():
            workshop = _Workshop(networks[0], wear, service)
            for methods, place in pending:
                ready[methods, place] = workshop.harden(networks[place], methods, service.seed + place)
                advance()
    return ready


class _Workshop:
    def __init__(self, network: nn.Module, wear: Wear, service: Service) -> None:
        self._service = service
        stride = max(calling.count(service.stream) // _PILOT_ROWS, 1)
        self._pilot = pilot = calling.take(service.stream, slice(None, None, stride))
        scorer = service.reading.scorer(pilot, calling.predict(network, pilot))
        components = wear.components(network)
        at_horizon = wear.expected(network, service.horizon) / components
        fatal = fatal_share(wear, service.horizon, network, pilot, scorer, 1 - DISAGREEMENT, at_horizon)
        shares = (max(min(lives * fatal, at_horizon), 1 / components) for lives in _LIVES_TRAINED_FOR)
        self._wears = [replace(wear, when=Exactly(fraction=share)) for share in shares]

    def harden(self, network: nn.Module, methods: tuple[Any, ...], seed: int) -> Member:
        """Apply the methods in order."""
        recipe: Recipe = ()
        for method in methods:
            if method == SUITABLE_HARDENING:
                network, step = self._suitably_hardened(network, seed)
            else:
                step = as_methods(method)
                network = applied(network, step, self._mission(network, self._wears[0], seed))
            recipe += step
        return Member(network, recipe)

    def _suitably_hardened(self, network: nn.Module, seed: int) -> Member:
        """`harden`'s choice, for less wear or none if it would spoil the healthy network."""
        rows = Rows(self._pilot, None, self._service.reading)
        for wear in self._wears:
            mission = self._mission(network, wear, seed)
            choice = choose(
                network, candidates(network, mission), mission, rows, _PILOT_RUNS, Jobs(workers=1)
            )
            if choice.recipe and self._score_lost(choice.model, network) <= self._service.drop / 2:
                return Member(choice.model, choice.recipe)
        return Member(network)

    def _mission(self, network: nn.Module, wear: Wear, seed: int) -> Mission:
        service = self._service
        return mission_for(network, wear, service.stream, None, service.horizon, (), seed, service.reading)

    def _score_lost(self, tough: nn.Module, network: nn.Module) -> float:
        """Less than the disagreement, much of which is on rows where the network itself is in doubt."""
        found, healthy = (computable(calling.predict(each, self._pilot)) for each in (tough, network))
        service, reading = self._service, self._service.reading
        disagreement = 1 - float(reading.scorer(self._pilot, healthy)(found))
        if reading.task == "regression":
            return disagreement
        weights = shares(reading.targets(self._pilot, healthy), reading.balanced)
        found, healthy = (reading.by_answer(each)[weights > 0] for each in (found, healthy))
        losses = MEANINGS[meaning_of("classification", healthy)].score_lost(found, healthy)
        believed = float((losses * weights[weights > 0]).sum())
        if service.task == "classification" or reading.balanced:
            return believed
        # Labels and pixels are often right though in doubt. Credit it with mending half the wrong ones.
        return max(believed, disagreement - (1 - service.reference))
