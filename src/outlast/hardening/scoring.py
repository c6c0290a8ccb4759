"""Scoring models side by side, clean and under the same failures."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor, nn

from outlast import calling
from outlast.copying import copied
from outlast.faults.components import Group
from outlast.faults.damage import damage
from outlast.faults.schedule import Schedule
from outlast.faults.wear import Wear
from outlast.hardening.memory import stores_of
from outlast.hardening.method import Mission
from outlast.hardening.rows import Rows, answers
from outlast.hardening.scrubbing import advance
from outlast.jobs.jobs import Arrays, Jobs
from outlast.scores import DISAGREEMENT, DROP, WORST_R2, Scorer
from outlast.stats.estimate import Estimate, mean_of
from outlast.stats.rates import share_of
from outlast.training.layout import fastest_layout

_Z = float(ndtri(0.975))
_LOPSIDED = 0.75
# Each purpose has its own samples of the wear, so that a lucky choice does not flatter the score.
_STREAMS = {"Choosing": 1, "Scoring": 2}


@dataclass(frozen=True)
class Marks:
    """A model's scores on an exam, and the variance that each owes to the choice of rows."""

    scores: NDArray[np.float64]
    variances: NDArray[np.float64]
    rows: float
    is_share: bool

    def estimate(self) -> Estimate:
        """The mean score. Its interval covers both the rows and the failures that happened to be drawn."""
        runs = mean_of(self.scores)
        spread = (runs.high - runs.value) / _Z if len(self.scores) > 1 else 0.0
        value, variance = runs.value, spread**2 + float(self.variances.mean())
        if self.is_share:  # As if from the number of independent rows that would give this variance.
            return share_of(value, value * (1 - value) / variance if 0 < value < 1 else self.rows)
        margin = _Z * variance**0.5
        return Estimate(value, max(value - margin, WORST_R2), min(value + margin, 1.0))


class Outcome(NamedTuple):
    """One model's marks."""

    clean: Marks
    damaged: Marks


@dataclass(frozen=True)
class Exam:
    """Rows that hardening did not train on, and the given model's answers on them."""

    rows: Rows
    healthy: Tensor

    @classmethod
    def of(cls, model: nn.Module, rows: Rows) -> Exam:
        """An exam for this model and its hardened copies."""
        with calling.in_mode(model, training=False):
            inputs = fastest_layout(model, rows.inputs)(rows.inputs)
        exam = cls(replace(rows, inputs=inputs), answers(model, inputs))
        exam.mark(exam.healthy)  # Refuses targets that do not fit.
        return exam

    def balanced(self) -> Exam:
        """The same exam, with all classes weighing alike."""
        return Exam(replace(self.rows, reading=replace(self.rows.reading, balanced=True)), self.healthy)

    def needs_balance(self) -> bool:
        """Whether a plain score would hide the loss of the rarer classes."""
        rows = self.rows
        targets = rows.reading.targets(rows.inputs, self.healthy, rows.targets)
        return Scorer.telling(targets, self.healthy, DISAGREEMENT if rows.targets is None else DROP).balanced

    @property
    def is_lopsided(self) -> bool:
        """Whether one class has most of the answers."""
        return self._scorer.constant > _LOPSIDED

    @property
    def metric(self) -> str:
        """The name of the score."""
        name = self._scorer.name
        return name.replace("accuracy", "agreement") if self.rows.targets is None else name

    def sit(
        self, models: Sequence[nn.Module], mission: Mission, runs: int, jobs: Jobs, purpose: str
    ) -> list[Outcome]:
        """The marks of the given model, which comes first, and of others under its rate per component."""
        seed = [mission.seed, _STREAMS[purpose]]
        setting = _Setting(list(models), self, mission.wear, mission.horizon, seed)
        samples = range(runs if isinstance(mission.wear, Wear) else 1)
        with jobs.start(copy.copy, setting, {}) as pool:
            results = pool.map(_mark, [None, *samples], purpose)
        by_model = np.stack([result["marks"] for result in results], axis=-1)  # The clean mark comes first.
        return [Outcome(self._marks(own[:, :1]), self._marks(own[:, 1:])) for own in by_model]

    def mark(self, outputs: Tensor) -> tuple[float, float]:
        """A score, and the variance that it owes to the choice of rows."""
        score = float(self._scorer(outputs))
        return score, self._scorer.variance(outputs, score)

    @cached_property
    def _scorer(self) -> Scorer:
        return self.rows.reading.scorer(self.rows.inputs, self.healthy, self.rows.targets)

    def _marks(self, table: NDArray[np.float64]) -> Marks:
        scores, variances = table
        return Marks(scores, variances, self._scorer.rows, self._scorer.classifies)


@dataclass(frozen=True)
class _Setting:
    """What a worker needs to mark the models."""

    models: list[nn.Module]
    exam: Exam
    wear: Wear | Schedule
    horizon: float
    seed: list[int]

    def clean(self) -> list[Tensor]:
        return [self.exam.healthy, *map(self._outputs, self.models[1:])]

    def damaged(self, run: int) -> Iterator[Tensor]:
        for model, schedule in zip(self.models, self._schedules(run), strict=True):
            is_written_to = any(store.scrub_every for store in stores_of(model))
            with damage(copied(model) if is_written_to else model, schedule) as damaged:
                advance(damaged, self.horizon)
                outputs = self._outputs(damaged.model)
            yield outputs

    def _outputs(self, model: nn.Module) -> Tensor:
        return calling.predict(model, self.exam.rows.inputs)

    def _schedules(self, run: int) -> list[Schedule]:
        """Each model's failures. Models with the same components share one sample."""
        if isinstance(self.wear, Schedule):
            return [self.wear] * len(self.models)
        seed, distinct = [*self.seed, run], dict(self._wears)
        samples = {groups: wear.draw(groups, self.horizon, seed) for groups, wear in distinct.items()}
        return [samples[groups] for groups, _ in self._wears]

    @cached_property
    def _wears(self) -> list[tuple[tuple[Group, ...], Wear]]:
        wear, given = self.wear, self.models[0]
        assert isinstance(wear, Wear)
        return [(tuple(wear.groups(model)), wear.at_rate_of(given, model)) for model in self.models]


def _mark(setting: _Setting, run: int | None) -> Arrays:
    outputs = setting.clean() if run is None else setting.damaged(run)
    return {"marks": np.array([setting.exam.mark(each) for each in outputs])}
