"""A task's score on fixed rows, for any state of a model."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch

from outlast import batches
from outlast.batches import Batch, Indices
from outlast.errors import InputError, is_out_of_memory
from outlast.heads import finite_rows
from outlast.memory_limits import require_memory
from outlast.stats.estimate import Estimate, mean_of
from outlast.stats.rates import Floats, share_of
from outlast.tasks.task import DISAGREEMENT, DROP, Task, UnreadableError

type Predict = Callable[[Batch], Any]  # From inputs to what the task reads.

Z = 1.959964  # Standard errors to either end of a 95% interval.
_RESAMPLES = 20
_STUDENT = 2.085963  # Takes the place of Z for a variance that rests on so few.


@dataclass(frozen=True)
class Measurement:
    """A score and, under the task's own, each row's `errors`.

    The squares of its `deviations()` sum to the variance that it owes to the choice of rows. Those of two
    measurements on the same rows can be subtracted, which pairs them.
    """

    score: float
    deviations: Callable[[], Floats]
    errors: Floats | None = None


class Scorer:
    """Scores against the `labels`, or else by agreement with the model that `predict` runs, which is healthy.

    Its `task` has weighed the classes or outputs for these rows. `constant` is the score of an answer that
    ignores the input, and `worst` that of no usable answer. Runs start from the `initial` measurement.
    """

    def __init__(
        self,
        task: Task,
        predict: Predict,
        inputs: Batch,
        labels: Batch | None,
        drop: float = DROP,
        *,
        may_be_damaged: bool = False,
    ) -> None:
        self.inputs, self.rows = inputs, batches.count(inputs)
        self._batch_size = batches.batch_size(inputs)
        first = next(healthy := self._healthy(predict, may_be_damaged))
        self.sample = batches.take(first[1], slice(2))  # It tells one model from another.
        given = None if labels is None else task.targets(inputs, self.sample, labels)
        found, targets, kept = [], [], []
        for rows, outputs in chain([first], healthy):
            require_shaped_like(self.sample, outputs)
            found.append(task.answers(outputs))
            batch = batches.take(inputs, rows)
            targets.append(task.targets(batch, outputs, None) if given is None else batches.take(given, rows))
            if task.has_metric:
                kept.append(task.kept(outputs, targets[-1]))
            if len(kept) == 1:
                row_bytes = sum(each[:1].nbytes for each in batches.tensors(kept[0]))
                require_memory(f"the model's outputs on {self.rows:,} rows", 4 * row_bytes * self.rows)
        answers, self.targets = batches.concatenate(found), batches.concatenate(targets)
        self.task = task.fitted(self.targets, answers, DISAGREEMENT if labels is None else drop)
        self.name = self.task.score_name(labelled=labels is not None)

        if task.has_metric:
            whole = batches.concatenate(kept)
            self.constant, self.worst = self._chance_and_worst(whole, drop)
            self.healthy = self._kept(self._by_metric(whole))
            if not (may_be_damaged or math.isfinite(self.healthy.score)):
                raise InputError(f"The metric {self.name} is not a finite number for the healthy model.")
        else:
            self.stakes = _array(self.task.stakes(self.targets))
            if not self.stakes.sum() > 0:
                raise InputError("The targets are all missing or all the same, so there is nothing to score.")
            self.constant, self.worst = self.task.constant_score(self.targets), self.task.worst
            self.healthy = self._kept(self.measurement(_array(self.task.errors(answers, self.targets))))
        self.initial = self.healthy

    @property
    def span(self) -> float:
        """About how much of its score the model has to lose. A metric may be in any unit."""
        span = self.healthy.score - self.constant
        return span if self.task.has_metric and 0 < span < math.inf else 1.0

    def starting_from(self, predict: Predict) -> Self:
        """The scorer for runs of another model, such as a hardened one, against the same targets."""
        scorer = copy.copy(self)
        scorer.initial = self._kept(self.measure(predict))
        return scorer

    def measure(self, predict: Predict) -> Measurement:
        """The score on all rows."""
        parts = batches.slices(self.rows, self._batch_size)
        if self.task.has_metric:
            kept = [self.task.kept(self._outputs(predict, k), batches.take(self.targets, k)) for k in parts]
            return self._by_metric(batches.concatenate(kept))
        return self.measurement(np.hstack([self._errors(predict, rows) for rows in parts])[0])

    def errors(self, predict: Predict, rows: Indices, runs: int) -> Floats:
        """What some rows get wrong, as `[runs, rows]`. `predict` gives outputs run after run."""
        parts = batches.slices(len(rows), max(self._batch_size // runs, min(self._batch_size, 256)))
        return np.hstack([self._errors(predict, torch.from_numpy(rows[part]), runs) for part in parts])

    def measurement(self, errors: Floats) -> Measurement:
        """The score that all rows' errors make."""
        if not (score := 1 - float(errors.mean())) > self.worst:
            return Measurement(self.worst, lambda: np.zeros(self.rows), errors)
        # The score is one less a ratio of two sums over the rows, so these are the delta method's terms.
        return Measurement(score, lambda: ((1 - score) * self.stakes - errors) / self.rows, errors)

    def estimate(self, scores: Floats, variance: float) -> Estimate:
        """The mean of some runs' scores. Its interval covers their spread, and the rows' `variance`."""
        runs = mean_of(scores)
        variance += ((runs.high - runs.value) / Z) ** 2 if len(scores) > 1 else 0
        value, margin = runs.value, Z * math.sqrt(variance)
        if self.task.has_metric:
            return Estimate(value, value - margin, value + margin)
        if self.worst < 0:
            return Estimate(value, max(value - margin, self.worst), min(value + margin, 1))
        # As if from the number of independent rows that would give this variance.
        is_sure = not (0 < value < 1 and variance > 0)
        rows = self.rows**2 / (self.stakes @ self.stakes) if is_sure else value * (1 - value) / variance
        return share_of(value, float(rows))

    def _healthy(self, predict: Predict, may_be_damaged: bool) -> Iterator[tuple[slice, Any]]:
        for rows in batches.slices(self.rows, self._batch_size):
            outputs = predict(batches.take(self.inputs, rows))
            if not (may_be_damaged or finite_rows(outputs).all()):
                raise InputError("The healthy model gives NaN or infinity, so no fault can be blamed.")
            yield rows, outputs

    def _outputs(self, predict: Predict, rows: Any) -> Any:
        require_shaped_like(self.sample, outputs := predict(batches.take(self.inputs, rows)))
        return outputs

    def _errors(self, predict: Predict, rows: Any, runs: int = 1) -> Floats:
        answers = self.task.answers(self._outputs(predict, rows))
        targets = batches.concatenate([batches.take(self.targets, rows)] * runs)
        return _array(self.task.errors(answers, targets)).reshape(runs, -1)

    def _chance_and_worst(self, outputs: Any, drop: float) -> tuple[float, float]:
        """The metric when each row gets another's output, and what a row that is not finite counts as."""
        if (known := self.task.chance) is not None:
            return known, known
        rows = finite_rows(outputs).nonzero()[:, 0]
        if not len(rows):
            return -math.inf, -math.inf
        targets = batches.take(self.targets, rows)
        shuffled = rows[torch.from_numpy(np.random.default_rng(0).permutation(len(rows)))]
        own, chance = (
            self._metric(batches.take(outputs, k), targets, -math.inf, strictly=True)
            for k in (rows, shuffled)
        )
        # Whatever the metric's scale, a model that gives only NaN must have lost more than the drop.
        return chance, min(0.0, own - 2 * drop, own if chance == -math.inf else chance)

    def _by_metric(self, outputs: Any) -> Measurement:
        score = self._metric(outputs, self.targets, self.worst)

        def by_bootstrap() -> Floats:
            picks = torch.from_numpy(
                np.random.default_rng(0).integers(self.rows, size=(_RESAMPLES, self.rows))
            )
            # A resample that the metric cannot score, as one with a single class, adds no variance.
            scores = [
                self._metric(batches.take(outputs, k), batches.take(self.targets, k), self.worst, score)
                for k in picks
            ]
            deviations: Floats = np.nan_to_num([each - score for each in scores], posinf=0, neginf=0)
            return deviations * (_STUDENT / Z / math.sqrt(_RESAMPLES))

        return Measurement(score, by_bootstrap)

    @staticmethod
    def _kept(measured: Measurement) -> Measurement:
        """The same, holding its deviations and none of the outputs."""
        return replace(measured, deviations=measured.deviations().copy)

    def _metric(
        self, outputs: Any, targets: Any, worst: float, otherwise: float | None = None, strictly: bool = False
    ) -> float:
        """Rows that are not finite count as the `worst`, as do all if the metric fails, or as `otherwise`."""
        if not (finite := finite_rows(outputs)).all():
            rows, share = finite.nonzero()[:, 0], float(finite.float().mean())
            usable = batches.take(outputs, rows), batches.take(targets, rows)
            return share * self._metric(*usable, worst, otherwise) + (1 - share) * worst if share else worst
        try:
            score = self.task.score(outputs, targets)
        except Exception as error:  # The user's own code, which may raise anything.
            if strictly and not (isinstance(error, InputError) or is_out_of_memory(error)):
                raise InputError(f"The metric {self.name} fails on these outputs: {error!r}") from error
            if strictly or not isinstance(error, ValueError):
                raise
            score = math.nan  # scikit-learn's metrics raise when they overflow.
        return score if math.isfinite(score) else worst if otherwise is None else otherwise


def rows_variance(deviations: Floats) -> float:
    """What the mean of some runs' scores owes to the choice of rows, given `[runs, deviations]`."""
    return float(np.square(deviations.mean(0)).sum())


def require_shaped_like(sample: Batch, outputs: Batch) -> None:
    """Refuse outputs whose rows cannot be compared with those of the healthy `sample`."""
    usual, found = ([each.shape[1:] for each in batches.tensors(batch)] for batch in (sample, outputs))
    if found != usual:
        raise UnreadableError("The outputs vary in shape. Give the task a `read` that pads them all alike.")


def _array(values: torch.Tensor) -> Floats:
    return values.detach().cpu().numpy().astype(np.float64)
