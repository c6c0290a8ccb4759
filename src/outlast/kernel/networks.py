"""Many runs of a dense network, or of a cluster of them, inside the kernel."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import nn

from outlast.errors import InputError, require_choice, require_count, require_positive
from outlast.faults.schedule import Schedule
from outlast.faults.wear import Wear
from outlast.kernel.blocks import Blocks
from outlast.kernel.failures import fresh_strikes, permanent_strikes
from outlast.kernel.patterns import Patterns
from outlast.kernel.plan import (
    CLEAN,
    GAINS,
    SHOWN,
    WEIGHTS,
    DenseNetwork,
    UnsuitableError,
    lanes_for,
    lay_out,
)
from outlast.kernel.settings import FEEDBACKS, JUDGES, LOSSES, Learning, LoopSettings

_NOT_BOTH = "The kernel cannot combine lasting and resampled failures."


class Networks:
    """Copies of `models`, one for each run, that learn pattern by pattern while their components fail.

    A model is an nn.Sequential of Linear layers and activations, or a module that holds several alike as
    its members. Under a cross-entropy `loss` the outputs are the probabilities that its logits stand for.
    Whatever the kernel cannot do raises `UnsuitableError` before anything changes.

    >>> model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1), nn.Sigmoid())
    >>> runs, x = Networks.random(model, runs=20), [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> runs.present(Patterns(x, [[0], [1], [1], [0]]), until=8000, learning=Learning(0.5, 0.5))
    >>> np.median(runs.judged(x), axis=0).round().ravel().tolist()
    [0.0, 1.0, 1.0, 0.0]
    """

    def __init__(self, models: Sequence[nn.Module], *, judge: str = "mean", loss: str = "squared") -> None:
        require_count("The number of runs", len(models))
        require_choice("judge", judge, JUDGES)
        require_choice("loss", loss, LOSSES)
        self.runs = len(models)
        self.judge = judge
        self.loss = loss
        self.time = 0
        self._model = models[0]
        self._dense = dense = DenseNetwork.of(self._model)
        self.inputs, self.units = dense.shape[0][0], dense.shape[-1][1]
        self._layout = lay_out(dense.shape, dense.members, *lanes_for(dense, self.runs))
        self._cells = np.concatenate(self._layout.weight_cells)
        self._blocks = Blocks(self._layout, self.runs)
        self._sites: set[str] = set()
        numbers = {model: own.read() for model, own in self._read(models).items()}
        self._blocks.load(self._cells, np.stack([numbers[model] for model in models]))

    @classmethod
    def random(
        cls, model: nn.Module, runs: int, *, spread: float = 0.5, seed: Any = 0, **settings: str
    ) -> Networks:
        """Runs in the shape of `model`, with every weight and bias drawn uniformly from ±`spread`."""
        require_count("runs", runs)
        require_positive("spread", spread)
        networks = cls([model] * runs, **settings)
        weights = np.random.default_rng(seed).uniform(-spread, spread, (runs, len(networks._cells)))
        networks._blocks.load(networks._cells, weights)
        return networks

    def copy(self) -> Networks:
        """An independent twin, to take down another road."""
        twin = copy.copy(self)
        twin._blocks = self._blocks.copy()
        return twin

    def wear(self, schedules: Sequence[Schedule]) -> None:
        """Give each run a schedule whose times count from now. It replaces failures still to come."""
        self._require_one_each("schedules", len(schedules))
        if self._blocks.fresh is not None:
            raise UnsuitableError(f"{_NOT_BOTH} Call resample(None) first.")
        pending = permanent_strikes(self._model, self._dense, self._layout, schedules, self._plane(WEIGHTS))
        for strikes in pending:
            strikes["time"] += self.time
        self._blocks.pending = pending
        on_weight = np.concatenate([each["on_weight"] for each in pending])
        self._sites = self._sites | {"weight" if each else "node" for each in np.unique(on_weight)}
        self.advance(self.time)

    def resample(self, wear: Wear | None, seeds: Sequence[int] = ()) -> None:
        """From now on, learn each pattern under a fresh sample of `wear`, with a seed for each run."""
        if self._sites and self._blocks.fresh is None:
            raise UnsuitableError(_NOT_BOTH)
        if wear is None:
            self._blocks.fresh, self._sites = None, set()
        else:
            self._require_one_each("seeds", len(seeds))
            self._blocks.fresh, self._sites = fresh_strikes(
                self._model, self._dense, self._layout, wear, seeds
            )

    def present(self, patterns: Patterns, until: int, learning: Learning | None = None) -> None:
        """Present a pattern at each time from now until `until`. Failures due by then are in force."""
        require_count("until", until, low=self.time)
        self._blocks.present(self._settings(learning), self._checked(patterns), self.time, int(until))
        self.time = int(until)

    def advance(self, time: int | None = None) -> None:
        """Put in force what fails by `time`, by default all that is to come, and present nothing."""
        if time is None:
            last = [each["time"][-1] for each in self._blocks.pending if len(each)]
            time = math.ceil(max([self.time, *last]))
        require_count("time", time, low=self.time)
        self._blocks.strike(self._settings(), int(time))
        self.time = int(time)

    def outputs(self, x: ArrayLike) -> NDArray[np.float32]:
        """Every member's outputs as they are now: [runs, members, rows, outputs]. Nothing changes."""
        return self._answers(x, range(1, self._layout.members + 1))

    def judged(self, x: ArrayLike) -> NDArray[np.float32]:
        """The judge's outputs as they are now: [runs, rows, outputs]. Nothing changes."""
        return self._answers(x, range(1))[:, 0]

    def judge_weights(self) -> NDArray[np.float32]:
        """The weight of each member under the "printed" judge: [runs, members]."""
        standing = self._blocks.by_run(self._blocks.records[:, 1])
        return np.asarray(standing / standing.sum(axis=1, keepdims=True))

    def weights(self) -> NDArray[np.float32]:
        """What each run has learnt, without its faults: [runs, parameters], in state-dict order."""
        planes = WEIGHTS, GAINS, CLEAN, SHOWN
        weights, gains, clean, shown = (self._plane(plane)[:, self._cells] for plane in planes)
        with np.errstate(all="ignore"):
            return np.where(gains == 0, clean, clean + (weights - shown) / gains)

    def store(self, models: Sequence[nn.Module]) -> None:
        """Write `weights()` into a model for each run. `damage` can put the faults back."""
        self._require_one_each("models", len(models))
        if len(read := self._read(models)) < len(models):
            raise InputError("A model is listed twice, so one run would overwrite another.")
        for dense, numbers in zip(read.values(), self.weights(), strict=True):
            dense.write(numbers)

    def _read(self, models: Sequence[nn.Module]) -> dict[nn.Module, DenseNetwork]:
        first = self._dense
        read = {
            model: first if model is self._model else DenseNetwork.of(model)
            for model in dict.fromkeys(models)
        }
        if any(own.shape != first.shape or list(own.tensors) != list(first.tensors) for own in read.values()):
            raise UnsuitableError("The kernel takes runs whose networks all have the same shape and names.")
        return read

    def _plane(self, plane: int) -> NDArray[np.float32]:
        return self._blocks.by_run(self._blocks.state[:, plane])

    def _require_one_each(self, what: str, count: int) -> None:
        if count != self.runs:
            raise InputError(f"There are {self.runs} runs but {count} {what}.")

    def _checked(self, patterns: Patterns) -> Patterns:
        if patterns.inputs != self.inputs or patterns.outputs not in (0, self.units):
            raise InputError(
                f"The networks have {self.inputs} inputs and {self.units} outputs, "
                f"but the patterns have {patterns.inputs} and {patterns.outputs}."
            )
        if patterns.runs != 1:
            self._require_one_each("orders", patterns.runs)
        return patterns

    def _settings(self, learning: Learning | None = None) -> LoopSettings:
        require_choice("judge", self.judge, JUDGES)
        settings = LoopSettings(
            members=self._layout.members,
            cells=self._layout.cells,
            units=self._layout.units,
            loss=LOSSES.index(self.loss),
            judge=JUDGES.index(self.judge),
            weights_fail="weight" in self._sites,
            nodes_fail="node" in self._sites,
        )
        if learning is None:
            return settings
        return settings._replace(
            learns=True,
            feedback=FEEDBACKS.index(learning.feedback),
            learning_rate=float(learning.learning_rate),
            annealing=float(1 / (learning.anneal_until or math.inf)),
            momentum=float(learning.momentum),
            weight_decay=float(learning.weight_decay),
            max_norm=float(learning.max_norm or math.inf),
            max_step=float(learning.max_step or math.inf),
        )

    def _answers(self, x: ArrayLike, voices: range) -> NDArray[np.float32]:
        return self._blocks.answer(self._settings(), self._checked(Patterns(x)), voices)
