"""Scoring a model on all its inputs, a batch at a time, for a sweep."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from outlast import calling
from outlast.answers import is_known
from outlast.calling import Inputs
from outlast.campaigns.outcomes import CHANGED
from outlast.campaigns.pairs import slices
from outlast.campaigns.subject import Subject
from outlast.campaigns.twin import Twin
from outlast.hardening.rows import labels_unless_fitted
from outlast.products import fast_products
from outlast.scores import WORST_R2, Reading, Scorer
from outlast.training.layout import fastest_layout


class Marker:
    """Gives the score called `name`, which is never under `lowest`, to a twin in whatever state it is in.

    Large outputs, such as a language model's, are judged as they come and never held all at once.
    """

    def __init__(self, twin: Twin, subject: Subject) -> None:
        self._twin, self._criterion, labels = twin, subject.criterion, subject.labels
        self._fast_products = fast_products(twin.model)
        subject = replace(subject, inputs=fastest_layout(twin.model, subject.inputs)(subject.inputs))
        rows, size = np.arange(len(subject)), calling.count(next(calling.batches(subject.inputs)))
        self._batches = [subject.take(rows[part]) for part in slices(len(rows), size)]
        self._references: list[Tensor] = []
        self._scorer: Scorer | None = None
        self._answers = len(subject)
        first = next(rest := self._outputs())
        healthy: Iterable[Tensor] = chain([first], rest)
        if labels is not None and self._criterion.picks_highest:
            has_one_output_each = first.is_floating_point() and first[0].numel() == labels[0].numel()
            if labels.is_floating_point() or has_one_output_each:
                healthy = list(healthy)
                self._scorer = _scorer(twin.model, subject.inputs, labels, torch.cat(healthy))
            self._answers = int(is_known(labels).sum())
        self.name = self._scorer.name if self._scorer else "agreement" if labels is None else "accuracy"
        self.lowest = WORST_R2 if self.name == "R²" else 0.0
        self.healthy = self._score(healthy)

    def score(self) -> float:
        """The twin's score now."""
        return self._score(self._outputs())

    def _score(self, by_batch: Iterable[Tensor]) -> float:
        if self._scorer:
            return float(self._scorer(torch.cat(list(by_batch))))
        right = 0
        for place, (batch, outputs) in enumerate(zip(self._batches, by_batch, strict=True)):
            if place == len(self._references):  # The first outputs are the healthy ones.
                self._references.append(batch.reference(outputs))
            if batch.labels is None:
                changed = batch.flags(outputs, self._references[place]) & CHANGED
                right += len(batch) - int(changed.count_nonzero())
            else:
                right += self._criterion.count_right(outputs, batch.labels)
        return right / self._answers

    def _outputs(self) -> Iterator[Tensor]:
        for batch in self._batches:
            with self._fast_products:
                outputs = self._twin.answer(calling.each(torch.clone, batch.inputs))
            yield outputs


def _scorer(model: nn.Module, inputs: Inputs, targets: Tensor, healthy: Tensor) -> Scorer:
    if ((targets == 0) | (targets == 1)).all():
        targets = labels_unless_fitted(targets, healthy)
    reading = Reading.of(healthy, targets).with_units(model, inputs, targets, healthy)
    return reading.scorer(inputs, healthy, targets)
