"""Which of the rows that `harden` is given serve what."""

from dataclasses import dataclass

import numpy as np
import torch

from outlast import batches
from outlast.batches import Batch

MOST_SCORED, _MOST_FOR_CHOOSING = 2000, 1000
_TEST_ROWS_TO_SHARE = 300


@dataclass(frozen=True)
class Examples:
    """Inputs with their labels. With none, a model's own answers stand in for them."""

    inputs: Batch
    labels: Batch | None

    def __len__(self) -> int:
        return batches.count(self.inputs)

    def hold_out(self, one_in: int, most: int, seed: int) -> tuple[Examples, Examples]:
        """The rows that are kept, and a random few that are held out, both in their order."""
        order = torch.from_numpy(np.random.default_rng([seed, len(self)]).permutation(len(self)))
        count = min(len(self) // one_in, most)
        return self._take(order[count:].sort().values), self._take(order[:count].sort().values)

    def _take(self, rows: torch.Tensor) -> Examples:
        labels = None if self.labels is None else batches.take(self.labels, rows)
        return Examples(batches.take(self.inputs, rows), labels)


@dataclass(frozen=True)
class Split:
    """The rows to learn from, to choose the methods on (if there is a choice), and to score on."""

    training: Examples
    validation: Examples | None
    test: Examples

    @classmethod
    def apart(cls, data: Examples, test: Examples | None, chooses: bool, seed: int) -> Split:
        """With no row in common."""
        has_test_rows_to_spare = test is not None and len(test) >= _TEST_ROWS_TO_SHARE
        if test is None:
            data, test = data.hold_out(5, MOST_SCORED, seed)
        if not chooses:
            return cls(data, None, test)
        # The given model has probably learnt `data`, and would look sturdier there than it is.
        if has_test_rows_to_spare:
            test, choosing = test.hold_out(3, _MOST_FOR_CHOOSING, seed)
        else:
            data, choosing = data.hold_out(5, _MOST_FOR_CHOOSING, seed)
        return cls(data, choosing, test)

    @classmethod
    def shared(cls, data: Examples, chooses: bool, seed: int) -> Split:
        """For methods that read no rows, from which none need be kept."""
        _, scored = data.hold_out(1, MOST_SCORED, seed)
        return cls(data, scored.hold_out(1, _MOST_FOR_CHOOSING, seed)[1] if chooses else None, scored)
