"""What all four estimators do alike."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
from torch import Tensor, nn

from outlast.errors import require_choice, require_count
from outlast.estimators.dense import ACTIVATIONS, InDouble, build_in, network, permanent
from outlast.faults.schedule import Schedule
from outlast.faults.wear import Wear
from outlast.files.scaling import Scale, standardising
from outlast.training.resampled import Resampled
from outlast.training.rules import Backprop
from outlast.training.train import train

FLOATS = [np.float64, np.float32]
_BYTES_AT_ONCE, _FEWEST_AT_ONCE = 2**20, 256  # Of a layer's activations, which stay in the cache; and rows.
_RATE = 0.015  # For each row in a batch.
# Steps are capped so that no outlier can make training diverge. A cap that still bit at the end would count
# rare classes and large targets for less, so it must be loose unless the rate falls.
_FALLING_STEP, _STEADY_STEP, _LONGEST_STEP = 5, 20, 0.3  # Two in rates, and one in weights.


@dataclass(eq=False, repr=False)
class Perceptrons(BaseEstimator):  # type: ignore[misc]
    """One or several multi-layer perceptrons behind a scaling of the inputs. `tasks` supplies the targets."""

    hidden: int | tuple[int, ...] = (128,)
    _: KW_ONLY
    activation: str = "leaky_relu"
    learning_rate: float | None = None
    momentum: float = 0.0
    weight_decay: float | None = None
    epochs: int | None = None
    batch_size: int = 1
    wear: Wear | Schedule | Resampled | None = None
    random_state: Any = None

    def fit(self, X: Any, y: Any) -> Self:
        """Train from fresh weights, while the learning rate falls in a straight line to 0."""
        return self._start(X, y, None, whole=True)

    def to_torch(self) -> nn.Sequential:
        """A float32 copy that takes raw inputs. It gives a classifier's logits, or a regressor's values."""
        check_is_fitted(self)
        return copy.deepcopy(nn.Sequential(OrderedDict(self._layers()))).float().eval()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    def _targets(self, y: NDArray[Any]) -> Tensor:
        """Checked targets, as the networks learn them."""
        raise NotImplementedError

    def _fit_targets(self, y: NDArray[Any], classes: Any, names: Any) -> int:
        """Note what kind of targets these are, and return the number of outputs that they need."""
        raise NotImplementedError

    def _least_decay_for(self, X: NDArray[Any], y: NDArray[Any]) -> float:
        """The least weight decay that this table calls for, times its rows."""
        return 0.0

    def _assemble(self, build: Callable[[], nn.Module]) -> nn.Module:
        """The module that holds the networks that `build()` makes."""
        return build()

    def _members(self) -> list[Any]:
        return [self.network_]

    def _layers(self) -> dict[str, nn.Module]:
        return {"scale": self._scale, "network": self.network_}

    def _partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        if not self.__sklearn_is_fitted__():
            return self._start(X, y, classes, whole=False)
        X, y = validate_data(self, X, y, reset=False, dtype=FLOATS, multi_output=True)
        lasting = [permanent(schedule) for schedule in self.schedules_]
        self._learn(X, y, self.wear if isinstance(self.wear, Resampled) else lasting, 1, anneal=False)
        return self

    def _start(self, X: Any, y: Any, classes: Any, *, whole: bool) -> Self:
        hidden = np.atleast_1d(self.hidden).tolist()
        for units in hidden:
            require_count("The size of a hidden layer", units)
        require_choice("activation", self.activation, ACTIVATIONS)
        # Fitted on the side, so that an error leaves this estimator as it was.
        new = copy.copy(self)
        names = getattr(y, "columns", None)
        X, y = validate_data(new, X, y, dtype=FLOATS, multi_output=True)
        outputs = new._fit_targets(y, classes, names)
        new._rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        new._scale = Scale(*standardising(torch.tensor(X, dtype=torch.float64)))
        new._sizes = [X.shape[1], *hidden, outputs]
        new.network_ = new._assemble(lambda: network(new._sizes, self.activation, new._rng))
        new.n_iter_ = new._rows_seen = 0
        new._caution = new._least_decay_for(X, y) if self.weight_decay is None else 0.0
        epochs = _enough_epochs(len(X)) if self.epochs is None else self.epochs
        new.schedules_ = new._learn(X, y, self.wear, epochs if whole else 1, anneal=whole)
        self.__dict__ = new.__dict__
        return self

    def _learn(
        self, X: NDArray[Any], y: NDArray[Any], wear: Any, epochs: int, *, anneal: bool
    ) -> list[Schedule]:
        members, inputs = self._members(), self._scaled(X)
        schedules = train(
            members,
            (inputs, self._targets(y)),
            wear,
            epochs=epochs,
            batch_size=self.batch_size,
            rule=self._rule(self._rows_seen + len(X), anneal=anneal),
            seed=int(self._rng.integers(2**63)),
        )
        for member, schedule in zip(members, schedules, strict=True):
            build_in(member, schedule)
        self.n_iter_ += epochs
        self._rows_seen += len(X)
        self._after_learning(inputs)
        return schedules

    def _rule(self, rows: int, *, anneal: bool) -> Backprop:
        require_count("batch_size", self.batch_size)
        damping = 1 - min(self.momentum, 0.99)
        usual, decay = min(_RATE * self.batch_size, 0.3) * damping, self.weight_decay
        rate = usual if self.learning_rate is None else self.learning_rate
        if decay is None:  # A normal prior on each weight. A unit one is too strong for a handful of rows.
            decay = max(1 / max(rows, 300), self._caution / rows)
        longest = max(_LONGEST_STEP * damping, _FALLING_STEP * usual)
        step = min((_FALLING_STEP if anneal else _STEADY_STEP) * rate, longest)
        return Backprop(
            rate, self.momentum, loss=self._loss, anneal=anneal, weight_decay=decay, max_step=step
        )

    def _after_learning(self, inputs: Tensor) -> None:
        pass

    def _scaled(self, X: NDArray[Any]) -> Tensor:
        return self._in_pieces(self._scale, X, torch.empty(X.shape, dtype=torch.float32))

    def _outputs(self, X: Any) -> Tensor:
        """The network's outputs. As in scikit-learn, the arithmetic is in float32 only if the inputs are."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=FLOATS)
        is_single = X.dtype == np.float32
        dtype = torch.float32 if is_single else torch.float64
        outputs = torch.empty(len(X), self._sizes[-1], dtype=dtype)
        with torch.no_grad(), nullcontext() if is_single else InDouble():
            return self._in_pieces(lambda rows: self.network_(self._scale(rows).to(dtype)), X, outputs)

    def _in_pieces(self, function: Callable[[Tensor], Tensor], X: NDArray[Any], out: Tensor) -> Tensor:
        """Fill `out` with a function of the rows, which it gets in float64."""
        step = max(_BYTES_AT_ONCE // (max(self._sizes) * X.itemsize), _FEWEST_AT_ONCE)
        for start in range(0, len(X), step):
            rows = slice(start, start + step)
            out[rows] = function(torch.from_numpy(np.array(X[rows], np.float64)))
        return out


def _enough_epochs(rows: int) -> int:
    """More rows need fewer passes, but more steps."""
    return max(round(800 / math.cbrt(rows)), 10_000 // rows, 3)
