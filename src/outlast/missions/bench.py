"""What a worker does: put a state of damage into a design's model, and see what it answers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.stats import hypergeom
from torch import Tensor

from outlast import batches
from outlast.batches import Batch, Indices
from outlast.campaigns.workload import predicted
from outlast.errors import is_bad_value
from outlast.evaluation.model_copy import ModelCopy
from outlast.evaluation.scorer import Scorer
from outlast.evaluation.sequential import SequentialScores
from outlast.faults.damage import Damage
from outlast.faults.injections import Injections
from outlast.faults.schedule import Schedule
from outlast.faults.targets import locate
from outlast.hardening.memory import stores_of
from outlast.heads import finite_rows
from outlast.jobs.jobs import Arrays
from outlast.missions.design import Design
from outlast.missions.exposure import Look
from outlast.modules import evaluating, seeded
from outlast.tasks.task import Task

_FIRST_LOOK = 16


@dataclass(frozen=True)
class Healthy:
    """A design when new: its `scorer`, its `answers`, and on which rows it raised an alarm.

    A damaged state is first tried on a `glimpse` of so many rows, and is down if it has lost `drop`. If
    `most_rows` leave that unclear, it widens the intervals.
    """

    scorer: Scorer
    answers: Any
    false_alarms: Tensor
    drop: float
    glimpse: int
    most_rows: int

    @classmethod
    @evaluating()
    def of(
        cls,
        design: Design,
        inputs: Batch,
        labels: Batch | None,
        task: Task,
        drop: float,
        glimpse: int,
        most_rows: int,
    ) -> Healthy:
        """From one pass of a member over the inputs."""
        answers: list[Any] = []
        alarmed: list[Tensor] = []

        def predict(batch: Batch) -> Any:
            outputs, rows = design.heard(model_copy.model, partial(predicted, model_copy, task), batch)
            answers.append(task.answers(outputs))
            alarmed.append(rows)
            return outputs

        with seeded(0):
            model_copy = ModelCopy(design.member, inputs, task.run)
            model_copy.set_apart()
            scorer = Scorer(task, predict, inputs, labels, drop)
        glimpse = scorer.rows if scorer.rows <= 2 * glimpse else glimpse
        return cls(scorer, batches.concatenate(answers), torch.cat(alarmed), drop, glimpse, most_rows)

    @property
    def can_screen(self) -> bool:
        """Whether a state can be down only if many rows got worse, so that a glimpse may notice it."""
        return not self.scorer.task.has_metric and self.scorer.worst == 0

    @cached_property
    def heaviest(self) -> float:
        """The most states that one which was found to be down can stand for."""
        if not self.can_screen:
            return 1.0
        return 1 / self.noticed(self.drop / self.scorer.stakes.max())

    def noticed(self, share: float) -> float:
        """The chance that a glimpse holds one of the rows that got worse, if this share did."""
        rows = self.scorer.rows
        return float(hypergeom.sf(0, rows, min(max(math.ceil(share * rows - 1e-9), 1), rows), self.glimpse))


@dataclass(frozen=True)
class States:
    """So many states of a design, as a `look` finds them."""

    design: int
    look: Look
    count: int
    seed: tuple[int, ...]


@dataclass(frozen=True)
class Harms:
    """Upsets that change the unprotected model's answer, each to one of the `rows`."""

    design: int
    upsets: Schedule
    rows: Indices


class Bench:
    """The designs' models, each built when it is first needed."""

    def __init__(self, shared: tuple[Sequence[Design], Sequence[Healthy]]) -> None:
        self._designs, self._healthy = shared
        self._copy = cache(self._build)

    @evaluating()
    def try_states(self, task: States) -> Arrays:
        """For each state its `weight`, and the share of answers that are `wrong` with no alarm.

        `down` has the number of states that it stands for if it is down: as it seems, at least, and at most.
        """
        rng, healthy = np.random.default_rng(task.seed), self._healthy[task.design]
        states, weights = task.look.states(task.count, rng)
        wrong, down = np.ones(task.count), np.ones((task.count, 3))
        for place, state in enumerate(states):
            rows = rng.choice(healthy.scorer.rows, healthy.glimpse, replace=False)
            with self._damaged(task.design, state):
                answers, is_wrong = self._answers(task.design, rows)
                wrong[place] = is_wrong.mean()
                down[place] = self._down(task.design, rows, answers, rng)
        return {"weight": weights, "wrong": wrong, "down": down}

    @evaluating()
    def try_harms(self, task: Harms) -> Arrays:
        """For each upset in a design's first member, whether the answer is still wrong, and `silent`ly."""
        upsets, design, silent = Injections(task.upsets), self._designs[task.design], np.ones(len(task.rows))
        names = [f"members.0.{name}" if design.members > 1 else name for name in task.upsets.names]
        stores = [store for store in stores_of(self._copy(task.design).model) if store.code]
        for place, row in enumerate(task.rows[:, None]):
            with self._damaged(task.design, Schedule(upsets.take(np.array([place])).failures, names)):
                is_reported = design.scrubs and any(store.errors()[1] for store in stores)
                silent[place] = not is_reported and self._answers(task.design, row)[1][0]
        return {"silent": silent}

    def _build(self, design: int) -> ModelCopy:
        scorer = self._healthy[design].scorer
        model_copy = ModelCopy(self._designs[design].model(), scorer.inputs, scorer.task.run)
        model_copy.set_apart()
        return model_copy

    @contextmanager
    def _damaged(self, design: int, state: Schedule) -> Iterator[None]:
        """A block that a damaged number may end, as a wild index does. What it left unset counts as harm."""
        model, sites = self._copy(design).model, self._copy(design).sites
        with Damage(model, locate(model, state, sites), sites):
            try:
                yield
            except (IndexError, RuntimeError) as error:
                if not is_bad_value(error):
                    raise

    def _predict(self, design: int, inputs: Batch) -> Any:
        return predicted(self._copy(design), self._healthy[design].scorer.task, inputs)

    def _answers(self, design: int, rows: Indices) -> tuple[Any, Any]:
        """Those to some rows, and which are wrong with no alarm."""
        healthy, chosen = self._healthy[design], torch.from_numpy(rows)
        task, inputs = healthy.scorer.task, batches.take(healthy.scorer.inputs, chosen)
        outputs, alarmed = self._designs[design].heard(
            self._copy(design).model, partial(self._predict, design), inputs
        )
        answers = task.answers(outputs)
        is_wrong = task.changed(batches.take(healthy.answers, chosen), answers) | ~finite_rows(outputs)
        return answers, (is_wrong.cpu() & ~alarmed).numpy()

    def _down(self, design: int, rows: Indices, answers: Any, rng: np.random.Generator) -> ArrayLike:
        """0 unless the score is down. Only a state that a glimpse notices is scored, and stands for more."""
        healthy, predict = self._healthy[design], partial(self._predict, design)
        scorer, floor = healthy.scorer, healthy.scorer.healthy.score - healthy.drop - 1e-9
        if scorer.task.has_metric:
            return float(scorer.measure(predict).score < floor)
        before = scorer.healthy.errors
        assert before is not None
        errors = (
            scorer.task.errors(answers, batches.take(scorer.targets, torch.from_numpy(rows))).cpu().numpy()
        )
        if len(rows) == scorer.rows:
            return float(not 1 - errors.mean(dtype=float) >= floor)
        if healthy.can_screen and not (errors > before[rows]).any():
            return 0.0
        meter = SequentialScores(scorer, 1, floor, _FIRST_LOOK, rng, healthy.most_rows)
        (score,) = meter.measure(lambda _, inputs: predict(inputs), np.array([0]), np.array([False]))
        worse = (meter.latest(0).errors > before).sum() / meter.rows_scored  # type: ignore[operator]
        weight = min(1 / healthy.noticed(worse), healthy.heaviest) if healthy.can_screen else 1.0
        seems = weight * (score < floor)
        return seems if meter.is_clear else (seems, 0, weight)
