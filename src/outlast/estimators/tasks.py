"""Targets and predictions, for classification and for regression."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor, nn

from outlast.errors import InputError, listing
from outlast.estimators.base import Perceptrons
from outlast.files.scaling import Unscale, standardising

# A small, noisy table needs more weight decay. Its noise is judged on a sample of the rows.
_FEWEST_ROWS, _ROWS_FOR_NOISE, _MOST_ROWS = 30, 200, 1000
_DECAY_FOR_NOISE = 25


class Classifier(ClassifierMixin, Perceptrons):  # type: ignore[misc]
    """Targets are labels, or a column for each class with the row's membership of it, from 0 to 1."""

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """One more epoch. The first call fixes the scaling, and needs `classes` if `y` lacks some."""
        return self._partial_fit(X, y, classes)

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Each class's probability or, after training on memberships, its certainty, each on its own."""
        logits = self._outputs(X).double()
        return (logits.softmax(1) if self._kind == "labels" else logits.sigmoid()).numpy()

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest class. If the memberships were all 0 or 1, a 0 or 1 for every class."""
        logits = self._outputs(X).numpy()
        if np.isnan(logits).any():
            raise InputError("The network's outputs are NaN, and so name no class. Its weights are damaged.")
        if self._kind == "crisp":
            return (logits > 0).astype(self._crisp_type)
        return np.asarray(self.classes_[logits.argmax(1)])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. A row of graded memberships stands for its strongest class."""
        predicted = self.predict(X)
        if self._kind == "graded" and np.ndim(y) == 2:
            y = self.classes_[np.argmax(np.asarray(y), axis=1)]
        return float(accuracy_score(y, predicted, sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _fit_targets(self, y: NDArray[Any], classes: Any, names: Any) -> int:
        if y.ndim == 2 and y.shape[1] > 1:
            memberships = _memberships(y)
            self._kind = "crisp" if ((memberships == 0) | (memberships == 1)).all() else "graded"
            self._loss, self._crisp_type = "binary_cross_entropy", y.dtype
            self.classes_ = np.arange(y.shape[1]) if names is None else np.asarray(names)
        else:
            if y.dtype.kind not in "biuU":
                check_classification_targets(y)
            self._kind, self._loss = "labels", "cross_entropy"
            self.classes_ = np.unique(y if classes is None else classes)
        if len(self.classes_) < 2:
            raise InputError("There is only one class. Give `classes` to `partial_fit` if more are to come.")
        return len(self.classes_)

    def _targets(self, y: NDArray[Any]) -> Tensor:
        if self._kind != "labels":
            return torch.from_numpy(_memberships(y))
        labels = y if y.ndim == 1 else column_or_1d(y, warn=True)
        if not (known := np.isin(labels, self.classes_)).all():
            raise InputError(f"The labels {listing(np.unique(labels[~known]))} are not among the classes.")
        return torch.from_numpy(np.searchsorted(self.classes_, labels))


def _memberships(y: Any) -> NDArray[np.float32]:
    memberships: NDArray[np.float32] = check_array(y, dtype=np.float32, copy=True, input_name="y")
    if memberships.min() < 0 or memberships.max() > 1:
        raise InputError("Targets in several columns are memberships of classes, and must lie from 0 to 1.")
    return memberships


class Regressor(RegressorMixin, Perceptrons):  # type: ignore[misc]
    """Targets are one or several numbers, on any scale."""

    _loss = "squared"

    def partial_fit(self, X: Any, y: Any) -> Self:
        """One more epoch. The first call fixes the scaling of inputs and targets."""
        return self._partial_fit(X, y)

    def predict(self, X: Any) -> NDArray[np.float64]:
        """The values, in the targets' units."""
        outputs = self._outputs(X).double()
        values = self._unscale.forward(outputs).numpy()
        return values[:, 0] if self._flat else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _fit_targets(self, y: NDArray[Any], classes: Any, names: Any) -> int:
        self._flat = y.ndim == 1
        self._unscale = Unscale(*standardising(_columns(y)))
        return len(self._unscale.gain)

    def _targets(self, y: NDArray[Any]) -> Tensor:
        if (columns := _columns(y)).shape[1] != len(self._unscale.gain):
            raise InputError(f"y has {columns.shape[1]} columns, but had {len(self._unscale.gain)} before.")
        return self._unscale.invert(columns).float()

    def _least_decay_for(self, X: NDArray[Any], y: NDArray[Any]) -> float:
        if not _FEWEST_ROWS <= len(X) <= _MOST_ROWS:
            return 0.0
        rows = np.linspace(0, len(X) - 1, min(len(X), _ROWS_FOR_NOISE)).astype(int)
        return _DECAY_FOR_NOISE * _noise(self._scaled(X[rows]).double(), self._targets(y[rows]).double()) ** 2

    def _layers(self) -> dict[str, nn.Module]:
        return super()._layers() | {"unscale": self._unscale}


def _noise(inputs: Tensor, targets: Tensor) -> float:
    """The variance that kernel ridge regression cannot predict: its least leave-one-out error, at most 1."""
    distances, errors = torch.cdist(inputs, inputs).square() / inputs.shape[1], [1.0]
    for sharpness, ridge in ((0.02, 0.05), (0.2, 0.1), (1, 0.03)):
        kernel = (-sharpness * distances).exp() + ridge * torch.eye(len(inputs))
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
        errors.append(float((inverse @ targets / inverse.diagonal()[:, None]).square().mean()))
    return min(errors)


def _columns(y: Any) -> Tensor:
    values = check_array(y, dtype=np.float64, ensure_2d=False, copy=True, input_name="y")
    return torch.from_numpy(values.reshape(len(values), -1))
