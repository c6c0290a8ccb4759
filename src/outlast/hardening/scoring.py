"""Scoring models side by side, clean and under the same failures."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from torch import nn

from outlast.copying import copied
from outlast.crossbars.layers import unrounded
from outlast.evaluation.loop import Damaged, follow
from outlast.evaluation.scorer import Scorer, rows_variance
from outlast.faults.components import Group
from outlast.faults.damage import damage
from outlast.faults.schedule import Schedule
from outlast.faults.wear import Wear
from outlast.hardening.memory import stores_of
from outlast.hardening.method import Context
from outlast.hardening.rows import Examples
from outlast.hardening.scrubbing import advance
from outlast.jobs.jobs import Arrays, Jobs
from outlast.modules import evaluating, in_mode
from outlast.stats.rates import Floats
from outlast.tasks.task import Task
from outlast.training.train import NO_FAILURES

# Each purpose has its own samples of the wear, so that a lucky choice does not flatter the score.
_STREAMS = {"Choosing": 1, "Scoring": 2}


class RunScores(NamedTuple):
    """A model's score in each run, and the variance that their mean owes to the choice of rows."""

    runs: Floats
    variance: float


def scorer_for(model: nn.Module, task: Task, rows: Examples) -> Scorer:
    """The scorer for a model, which is run itself, and for its hardened copies."""
    model = unrounded(model)
    with evaluating(), in_mode(model, training=False):
        return Scorer(task, partial(task.predict, model), rows.inputs, rows.labels)


def compare(
    models: Sequence[nn.Module], scorer: Scorer, context: Context, runs: int, jobs: Jobs, purpose: str
) -> list[tuple[RunScores, RunScores]]:
    """Each model's clean and damaged scores, at the rate per component of the first: the given model."""
    benchmark = _Benchmark(list(models), scorer, context.wear, context.horizon, context.seed, purpose)
    samples = range(runs if isinstance(context.wear, Wear) else 1)
    with jobs.start(copy.copy, benchmark, {"healthy": scorer.sample}) as pool:
        results = pool.map(_Benchmark.measure, [None, *samples], purpose)
    scores, deviations = (np.stack([each[name] for each in results], 1) for name in ("scores", "deviations"))
    return [
        (RunScores(own[:1], rows_variance(spread[:1])), RunScores(own[1:], rows_variance(spread[1:])))
        for own, spread in zip(scores, deviations, strict=True)
    ]


@dataclass(frozen=True)
class _Benchmark:
    """What a worker needs to score the models."""

    models: list[nn.Module]
    scorer: Scorer
    wear: Wear | Schedule
    horizon: float
    seed: int
    purpose: str

    @evaluating()
    def measure(self, run: int | None) -> Arrays:
        """Each model's score and its deviations: under one sample of the wear, or clean."""
        histories = []
        for given, schedule in zip(self.models, self._schedules(run), strict=True):
            is_written_to = any(store.scrub_every for store in stores_of(given))
            model = copied(given) if is_written_to else given
            with in_mode(model, training=False), damage(model, schedule) as damaged:
                hardware = Damaged(partial(advance, damaged), partial(self.scorer.task.predict, model))
                time = 0 if run is None else self.horizon
                histories.append(follow(self.scorer, hardware, [time], deviations=self.purpose == "Scoring"))
        return {
            "scores": np.array([each.scores.item() for each in histories]),
            "deviations": np.concatenate([each.deviations for each in histories]),
        }

    def _schedules(self, run: int | None) -> list[Schedule]:
        """Each model's failures. Models with the same components share one sample."""
        if run is None:
            return [NO_FAILURES] * len(self.models)
        if isinstance(self.wear, Schedule):
            return [self.wear] * len(self.models)
        seed, distinct = [self.seed, _STREAMS[self.purpose], run], dict(self._wears)
        samples = {groups: wear.draw(groups, self.horizon, seed) for groups, wear in distinct.items()}
        return [samples[groups] for groups, _ in self._wears]

    @cached_property
    def _wears(self) -> list[tuple[tuple[Group, ...], Wear]]:
        wear, given = self.wear, self.models[0]
        assert isinstance(wear, Wear)
        return [(tuple(wear.groups(model)), wear.at_rate_of(given, model)) for model in self.models]
