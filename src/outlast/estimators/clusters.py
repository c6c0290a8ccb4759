"""Several networks under a judge, which heal without labels."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import torch
from sklearn.utils.validation import validate_data
from torch import Tensor, nn

from outlast.cluster.cluster import Cluster
from outlast.errors import InputError, require_count
from outlast.estimators.base import FLOATS, Perceptrons
from outlast.estimators.dense import build_in, permanent
from outlast.estimators.tasks import Classifier, Regressor
from outlast.faults.damage import damage
from outlast.healing.anchors import FEWEST
from outlast.healing.healer import Healer

_ANCHORS, _BATCH = 2048, 64


@dataclass(eq=False, repr=False, kw_only=True)
class _Clustered(Perceptrons):
    members: int = 5
    judge: str = "mean"

    def _assemble(self, build: Callable[[], nn.Module]) -> nn.Module:
        require_count("members", self.members)
        self._inputs = torch.empty(0, self.n_features_in_)
        return Cluster([build() for _ in range(self.members)], self.judge).eval()

    def _members(self) -> list[Any]:
        return list(self.network_.members)

    def _after_learning(self, inputs: Tensor) -> None:
        """Record what the cluster now answers, on a sample of these inputs and of earlier ones."""
        self._inputs = self._sample(torch.cat([self._inputs, self._sample(inputs)]))
        task = "classification" if self._loss == "cross_entropy" else "regression"
        enough = len(self._inputs) >= FEWEST
        self.healer_ = Healer(self.network_, self._inputs, task=task, anchors=_ANCHORS) if enough else None

    def _sample(self, rows: Tensor) -> Tensor:
        return rows[self._rng.choice(len(rows), min(len(rows), _ANCHORS), replace=False)]

    def _heal(self, X: Any) -> Self:
        if (healer := getattr(self, "healer_", None)) is None:
            raise InputError(
                f"Healing restores what was learnt, so first fit at least {FEWEST} rows with targets."
            )
        inputs = self._scaled(validate_data(self, X, reset=False, dtype=FLOATS))
        with ExitStack() as stack:
            for member, schedule in zip(self._members(), map(permanent, self.schedules_), strict=True):
                if len(schedule):
                    stack.callback(build_in, member, schedule)
                    stack.enter_context(damage(member, schedule))
            for batch in inputs.split(_BATCH):
                healer(batch)
        return self


class ClusterClassifier(_Clustered, Classifier):
    """Differently initialised `MLPClassifier` networks as the `members` of an `outlast.Cluster`.

    Each member meets its own sample of `wear`. `healer_` keeps up to 2,048 training rows as its anchors.

    Args:
        members: The number of networks.
        judge: How their outputs are combined: "mean", "median" or "weighted".

    The other arguments are those of `MLPClassifier`.
    """

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None) -> Self:
        """One more epoch or, with no `y`, healing of whatever has failed in `network_`."""
        return self._heal(X) if y is None else super().partial_fit(X, y, classes)


class ClusterRegressor(_Clustered, Regressor):
    """`ClusterClassifier` for real targets. It takes the same arguments."""

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """One more epoch or, with no `y`, healing of whatever has failed in `network_`."""
        return self._heal(X) if y is None else super().partial_fit(X, y)
