"""Hardening the members before they go into service. It learns from the stream, and never from labels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from outlast import batches
from outlast.evaluation.scorer import Scorer
from outlast.faults.schedule import Schedule
from outlast.faults.timing import Exactly
from outlast.faults.wear import Wear
from outlast.hardening.choosing import choose
from outlast.hardening.compensation.compensate import Compensate
from outlast.hardening.learning import Retrain
from outlast.hardening.method import Context
from outlast.hardening.methods import Recipe, applied, as_methods, candidates, checked_context
from outlast.hardening.rows import Examples
from outlast.hardening.scoring import scorer_for
from outlast.jobs.jobs import Jobs
from outlast.jobs.progress import progress_bar
from outlast.jobs.worker import one_thread
from outlast.life.horizon import fatal_share
from outlast.life.service import Service
from outlast.life.strategies import SUITABLE_HARDENING
from outlast.modules import evaluating
from outlast.tasks.task import DISAGREEMENT, DROP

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


def is_for_the_chip(method: object) -> bool:
    """Whether a method, or its name, writes around the faults of one chip."""
    return method == Compensate.name or isinstance(method, Compensate)


def compensated(network: nn.Module, recipe: Recipe, service: Service) -> nn.Module:
    """The network as it is to be written to the service's chip."""
    assert service.chip is not None
    context = Context(service.chip, 0, service.stream, None, service.scorer.task, seed=service.seed)
    with one_thread():
        return applied(network, recipe, context) if Compensate().holders(network, context) else network


class _Workshop:
    def __init__(self, network: nn.Module, wear: Wear, service: Service) -> None:
        self._service = service
        task, rows = service.scorer.task, batches.spread(batches.count(service.stream), _PILOT_ROWS)
        self._task, pilot = task.without_metric(), batches.take(service.stream, rows)
        # A metric of the user's has the say if the stream has labels for it. Else `drop` is in other units.
        if task.has_metric and service.labels is not None:
            labelled = Examples(pilot, batches.take(service.labels, rows))
            self._scorer_for, self._drop = partial(scorer_for, task=task, rows=labelled), service.drop
        else:
            self._scorer_for = partial(scorer_for, task=self._task, rows=Examples(pilot, None))
            self._drop = DROP if task.has_metric else service.drop
        components, scorer = wear.components(network), self._scorer_for(network)
        at_horizon = min(wear.expected(network, service.horizon) / components, 1)  # Upsets can recur.
        drop = service.drop if scorer.task.has_metric else DISAGREEMENT
        fatal = fatal_share(wear, service.horizon, network, scorer, drop, at_horizon)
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
                chip = self._service.chip if isinstance(step[0], Retrain) else None
                network = applied(network, step, self._context(network, chip or self._wears[0], seed))
            recipe += step
        return Member(network, recipe)

    def _suitably_hardened(self, network: nn.Module, seed: int) -> Member:
        """`harden`'s choice, for less wear or none if it would spoil the healthy network."""
        scorer = self._scorer_for(network)
        for wear in self._wears:
            context = self._context(network, wear, seed)
            choice = choose(
                network, candidates(network, context), context, scorer, _PILOT_RUNS, Jobs(workers=1)
            )
            if choice.recipe and _regret(choice.model, network, scorer) <= self._drop / 2:
                return Member(choice.model, choice.recipe)
        return Member(network)

    def _context(self, network: nn.Module, wear: Wear | Schedule, seed: int) -> Context:
        service = self._service
        return checked_context(
            network, Context(wear, service.horizon, service.stream, None, self._task, seed=seed)
        )


@evaluating()
def _regret(tough: nn.Module, network: nn.Module, scorer: Scorer) -> float:
    """The score that hardening is expected to cost the healthy network."""
    task, total = scorer.task, 0.0
    if task.has_metric:
        return scorer.healthy.score - scorer.measure(partial(task.predict, tough)).score
    for batch in batches.split(scorer.inputs):
        healthy = task.predict(network, batch)
        total += float(
            task.regret(task.predict(tough, batch), healthy, task.targets(batch, healthy, None)).sum()
        )
    return total / scorer.rows
