"""Scoring a model on all its inputs, a batch at a time, for a sweep."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from outlast import calling
from outlast.campaigns.outcomes import CHANGED
from outlast.campaigns.pairs import slices
from outlast.campaigns.subject import Subject
from outlast.campaigns.twin import Twin
from outlast.products import fast_products
from outlast.scores import UNLABELLED, WORST_R2, Scorer
from outlast.training.layout import fastest_layout


class Marker:
    """Gives the score called `name`, which is never under `lowest`, to a twin in whatever state it is in.

    Large outputs, such as a language model's, are judged as they come and never held all at once.
    """

    def __init__(self, twin: Twin, subject: Subject) -> None:
        self._twin, self._criterion = twin, subject.criterion
        self._fast_products = fast_products(twin.model)
        self._arranged = fastest_layout(twin.model, subject.inputs)
        rows, size = np.arange(len(subject)), calling.count(next(calling.batches(subject.inputs)))
        self._batches = [subject.take(rows[part]) for part in slices(len(rows), size)]
        self._scorer: Scorer | None = None
        self._answers = len(subject)
        labels = subject.labels
        if labels is not None and self._criterion.picks_highest:
            _, outputs = next(self._outputs())
            has_one_output_each = outputs.is_floating_point() and outputs[0].numel() == labels[0].numel()
            if labels.is_floating_point() or has_one_output_each:
                self._scorer = Scorer(labels, self._all_outputs())
            self._answers = int((labels != UNLABELLED).sum())
        if self._scorer:
            self.name = self._scorer.name
        else:
            self.name = "agreement" if labels is None else "accuracy"
            self._references = [batch.reference(outputs) for batch, outputs in self._outputs()]
        self.lowest = WORST_R2 if self.name == "R²" else 0.0

    def score(self) -> float:
        """The twin's score now."""
        if self._scorer:
            return float(self._scorer(self._all_outputs()))
        right = 0
        for (batch, outputs), reference in zip(self._outputs(), self._references, strict=True):
            if batch.labels is None:
                right += len(batch) - int((batch.flags(outputs, reference) & CHANGED).count_nonzero())
            else:
                right += self._criterion.count_right(outputs, batch.labels)
        return right / self._answers

    def _outputs(self) -> Iterator[tuple[Subject, Tensor]]:
        for batch in self._batches:
            inputs = self._arranged(calling.each(torch.clone, batch.inputs))
            with self._fast_products:
                outputs = self._twin.answer(inputs)
            yield batch, outputs

    def _all_outputs(self) -> Tensor:
        return torch.cat([outputs for _, outputs in self._outputs()])
