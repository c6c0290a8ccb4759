"""Hardening by training: for failures that are not known yet, and around those of one chip."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from outlast import calling
from outlast.errors import InputError, require_between, require_count, require_positive
from outlast.faults.kinds import as_hits
from outlast.faults.schedule import Schedule
from outlast.faults.targets import locate
from outlast.faults.timing import Timing
from outlast.faults.wear import Wear
from outlast.faults.words import peak
from outlast.hardening.lessons import lesson
from outlast.hardening.memory import unsealed
from outlast.hardening.method import Method, Mission
from outlast.training.optimisers import Lean
from outlast.training.resampled import Resampled
from outlast.training.rules import Adam
from outlast.training.train import train

_STEPS, _MOST_EPOCHS = 2000, 200
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class _Training(Method):
    """By default: some 2,000 steps, at a rate of 1 / the widest fan-in (at most 0.02) that falls to 0."""

    _: KW_ONLY
    epochs: int | None = None
    learning_rate: float | None = None
    batch_size: int = 64

    learns = True

    def __post_init__(self) -> None:
        if self.epochs is not None:
            require_count("epochs", self.epochs)
        if self.learning_rate is not None:
            require_positive("learning_rate", self.learning_rate)
        require_count("batch_size", self.batch_size)

    def _batches(self, mission: Mission) -> int:
        return math.ceil(calling.count(mission.inputs) / self.batch_size)

    def _epochs(self, mission: Mission) -> int:
        return self.epochs or min(math.ceil(_STEPS / self._batches(mission)), _MOST_EPOCHS)

    def _train(
        self,
        model: nn.Module,
        mission: Mission,
        failing: Resampled | Schedule,
        keeps_peaks: bool = False,
        clip: float | None = None,
    ) -> None:
        chosen = set(mission.parameters(model).values())
        fan_in = max(math.prod(parameter.shape[1:]) for parameter in chosen)
        targets, loss, units = lesson(model, mission)
        rule = partial(_FittedAdam, units=units, keeps_peaks=keeps_peaks) if units or keeps_peaks else Adam
        # Under fresh failures, a batch's own statistics would hide shifts that service will not hide.
        with _only_learning(model, chosen, adapts_statistics=isinstance(failing, Schedule)), unsealed(model):
            train(
                model,
                (mission.inputs, targets),
                failing,
                epochs=self._epochs(mission),
                batch_size=self.batch_size,
                rule=rule(self.learning_rate or min(1 / fan_in, 0.02), loss=loss, anneal=True, clip=clip),
                seed=mission.seed,
            )


@dataclass(frozen=True)
class Resample(_Training):
    """Train with fresh failures at every step.

    `clip` holds each tensor's links to that many times their root mean square, which takes the sting out of
    saturated links and noise. With `whole_life` the steps meet the wear at every age, so that the model stays
    good while it is young; without, always at the horizon.
    """

    clip: float | None = None
    whole_life: bool = True

    name = "resample"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clip is not None:
            require_between("clip", self.clip, 1)

    def apply(self, model: nn.Module, mission: Mission) -> None:
        if not isinstance(mission.wear, Wear):
            raise InputError("resample needs a Wear to draw from. For one chip's Schedule, use retrain.")
        wear = mission.wear
        if self.whole_life and wear.when is not None:
            wear = replace(wear, when=_AtAnyAge(wear.when))
        self._train(model, mission, Resampled(wear, mission.horizon), clip=self.clip)


@dataclass(frozen=True)
class _AtAnyAge(Timing):
    """In a third of the draws all of a law's failures, and otherwise those up to a uniform share of them."""

    law: Timing
    draws: Iterator[int] = field(default_factory=itertools.count)

    def times(self, components: int, horizon: float, rng: np.random.Generator) -> NDArray[np.float64]:
        times = self.law.times(components, horizon, rng)
        share = (1 + next(self.draws)) * _GOLDEN_RATIO % 1  # Evenly spread, however few the draws.
        return times[: round(len(times) * 1.5 * share)]

    def expected(self, components: int, horizon: float) -> float:
        return self.law.expected(components, horizon) * 2 / 3


@dataclass(frozen=True)
class Retrain(_Training):
    """Train around one chip's failures, as Ghosh and Tanaka do. It prepares for no others.

    Those at time 0 hold from the start, and later ones arrive in order over the first half of training.
    """

    name = "retrain"

    def apply(self, model: nn.Module, mission: Mission) -> None:
        chip = mission.chip(model)
        failures = chip.failures.copy()
        if mission.horizon:
            pace = self._epochs(mission) * self._batches(mission) // 2 / mission.horizon
            failures["time"] *= pace
            failures["timescale"] *= pace
        self._train(model, mission, Schedule(failures, chip.names), as_hits(failures).uses("peaks"))
        with unsealed(model):
            _adopt_stuck_values(model, chip, mission.parameters(model))


def _adopt_stuck_values(model: nn.Module, chip: Schedule, chosen: dict[str, nn.Parameter]) -> None:
    """Store in each lost cell what the chip will read there, so that the model is as good before it fails."""
    for target in locate(model, chip):
        if target.site == "weight" and target.name in chosen:
            weights, lost = chosen[target.name].data, target.hits[target.hits["gain"] == 0]
            values = np.where(abs(lost["offset"]) <= peak(weights), lost["offset"], 0)  # As a guard reads it.
            weights.put_(torch.tensor(lost["index"], device=weights.device), weights.new_tensor(values))


@dataclass(frozen=True, kw_only=True)
class _FittedAdam(Adam):
    units: dict[Tensor, Tensor]
    keeps_peaks: bool

    def optimiser(self, parameters: list[Tensor]) -> Lean:
        optimiser = super().optimiser(parameters)
        _step_in_units(
            optimiser, {each: self.units[each].to(each) for each in parameters if each in self.units}
        )
        if self.keeps_peaks:
            _keep_peaks(optimiser, parameters)
        return optimiser


def _step_in_units(optimiser: Lean, units: dict[Tensor, Tensor]) -> None:
    """Adam's steps have one size, which would wreck a head that answers in millionths."""

    def divide(*_: object) -> None:
        for parameter, unit in units.items():
            parameter.data.div_(unit)
            if parameter.grad is not None:
                parameter.grad.mul_(unit)

    def multiply(*_: object) -> None:
        for parameter, unit in units.items():
            parameter.data.mul_(unit)

    optimiser.register_step_pre_hook(divide)
    optimiser.register_step_post_hook(multiply)


def _keep_peaks(optimiser: Lean, parameters: list[Tensor]) -> None:
    """Keep each tensor's largest magnitude as it is, since the chip's saturated cells are pinned to it."""
    tensors = [parameter.data for parameter in parameters if parameter.any()]
    places = [torch.unravel_index(tensor.abs().argmax(), tensor.shape) for tensor in tensors]
    tops = [float(tensor[place]) for tensor, place in zip(tensors, places, strict=True)]

    def hold(*_: object) -> None:
        for tensor, place, top in zip(tensors, places, tops, strict=True):
            tensor.clamp_(-abs(top), abs(top))[place] = top

    optimiser.register_step_post_hook(hold)


@contextmanager
def _only_learning(model: nn.Module, chosen: set[nn.Parameter], adapts_statistics: bool) -> Iterator[None]:
    """Freeze all but the chosen parameters, and all running statistics but those that may adapt with them."""
    with calling.in_mode(model, training=False), ExitStack() as undo:
        for parameter in model.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(parameter in chosen)
        for layer in model.modules():
            adapts = adapts_statistics and chosen.issuperset(layer.parameters(recurse=False))
            if hasattr(layer, "running_var") and not adapts:
                undo.enter_context(layer.register_forward_pre_hook(_as_in_service))
        yield


def _as_in_service(layer: nn.Module, _: object) -> None:
    layer.eval()
