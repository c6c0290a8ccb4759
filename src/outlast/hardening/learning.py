"""Hardening by training: for failures that are not known yet, and around those of one chip."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from outlast import batches
from outlast.batches import Batch
from outlast.errors import InputError, require_between, require_count, require_positive
from outlast.faults.kinds import as_hits
from outlast.faults.schedule import Schedule
from outlast.faults.targets import locate
from outlast.faults.timing import Timing
from outlast.faults.wear import Wear
from outlast.faults.words import peak
from outlast.hardening.memory import unsealed
from outlast.hardening.method import Context, Method
from outlast.memory_limits import require_memory
from outlast.modules import in_mode
from outlast.training.config import Objective, Replica, TrainingConfig
from outlast.training.resampled import Resampled
from outlast.training.rules import Adam
from outlast.training.scales import scales_of
from outlast.training.train import NO_FAILURES, objective_of, train_replicas

_STEPS, _MOST_EPOCHS = 2000, 200
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class _Training(Method):
    """What both ways of training have in common."""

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

    def _batches(self, context: Context) -> int:
        return math.ceil(batches.count(context.inputs) / self.batch_size)

    def _epochs(self, context: Context) -> int:
        return self.epochs or min(math.ceil(_STEPS / self._batches(context)), _MOST_EPOCHS)

    def _train(
        self,
        model: nn.Module,
        context: Context,
        failing: Resampled | Schedule,
        keeps_peaks: bool = False,
        clip: float | None = None,
    ) -> None:
        if context.task.imitates and not context.task.learns:
            raise InputError(
                f"{context.task} has no `divergence` to train on, so {self.name} cannot harden it."
            )
        chosen = set(context.parameters(model).values())
        if not chosen:
            raise InputError(
                f"{self.name} trains floating-point parameters, and the chosen layers have none. "
                "Harden the model before it is quantised or exported."
            )
        fan_in = max(math.prod(parameter.shape[1:]) for parameter in chosen)
        rate = self.learning_rate or min(1 / fan_in, 0.02)
        units = _units(model) if context.task.has_units else {}
        rule = _ScaledAdam(rate, anneal=True, clip=clip, units=units, keeps_peaks=keeps_peaks)
        lasting, resampled = (failing, None) if isinstance(failing, Schedule) else (NO_FAILURES, failing)
        config = TrainingConfig(rule, self._epochs(context), self.batch_size, resampled)
        targets, objective = _targets_and_objective(model, context)
        # Under fresh failures, a batch's own statistics would hide shifts that service will not hide.
        with _frozen_but_for(model, chosen, adapts_statistics=resampled is None), unsealed(model):
            train_replicas(
                [Replica(model, context.inputs, targets, lasting, context.seed, objective)], config
            )


def _targets_and_objective(model: nn.Module, context: Context) -> tuple[Batch, Objective]:
    """The labels, or else the model's own outputs. Either is weighed as the score weighs it."""
    task, inputs = context.task.without_metric(), context.inputs
    imitates = context.labels is None or context.task.imitates
    with in_mode(model, training=False), torch.no_grad():
        parts = (task.predict(model, batch) for batch in batches.split(inputs))
        outputs = next(parts)
        if imitates:
            row_bytes = sum(each[:1].nbytes for each in batches.tensors(outputs))
            require_memory("the model's outputs, to imitate", 3 * row_bytes * batches.count(inputs))
            outputs = batches.concatenate([outputs, *parts])
    targets = task.targets(inputs, outputs, None if imitates else context.labels)
    task = task.fitted(targets)
    if imitates:
        return outputs, objective_of(task, task.imitation_loss)
    return targets, objective_of(task, task.loss)


def _units(model: nn.Module) -> dict[Tensor, Tensor]:
    """For each weight, about the length that its row of links would have if all were in its unit."""
    units = {}
    for layer in model.modules():
        scales = scales_of(layer)
        if fan_in := max((each[0].numel() for each in scales if each.ndim > 1), default=0):
            for weight, own in scales.items():
                lengths = own.rows * own.columns * fan_in**0.5
                units[weight] = lengths.expand_as(own.as_grid(weight)).reshape(weight.shape)
    return units


@dataclass(frozen=True)
class Resample(_Training):
    """Train with fresh failures at every step.

    Args:
        clip: Hold each tensor's links to this many times their root mean square, which takes the sting out
            of saturated links and noise.
        whole_life: Whether the steps meet the wear at every age, so that the model stays good while it is
            young, or always at the horizon.
        epochs: By default enough for some 2,000 steps.
        learning_rate: Where it starts, to fall to 0: by default 1 / the widest fan-in, and at most 0.02.
        batch_size: Rows in a step.
    """

    clip: float | None = None
    whole_life: bool = True

    name = "resample"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clip is not None:
            require_between("clip", self.clip, 1)

    def apply(self, model: nn.Module, context: Context) -> None:
        if not isinstance(context.wear, Wear):
            raise InputError("resample needs a Wear to draw from. For one chip's Schedule, use retrain.")
        wear = context.wear
        if self.whole_life and wear.when is not None:
            wear = replace(wear, when=_AtAnyAge(wear.when))
        self._train(model, context, Resampled(wear, context.horizon), clip=self.clip)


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

    Args:
        epochs: By default enough for some 2,000 steps.
        learning_rate: Where it starts, to fall to 0: by default 1 / the widest fan-in, and at most 0.02.
        batch_size: Rows in a step.
    """

    name = "retrain"

    def apply(self, model: nn.Module, context: Context) -> None:
        chip = context.chip(model)
        failures = chip.failures.copy()
        if context.horizon:
            pace = self._epochs(context) * self._batches(context) // 2 / context.horizon
            failures["time"] *= pace
            failures["timescale"] *= pace
        self._train(model, context, Schedule(failures, chip.names), as_hits(failures).uses("peaks"))
        with unsealed(model):
            _adopt_stuck_values(model, chip, context.parameters(model))


def _adopt_stuck_values(model: nn.Module, chip: Schedule, chosen: dict[str, nn.Parameter]) -> None:
    """Store in each lost cell what the chip will read there, so that the model is as good before it fails."""
    for target in locate(model, chip):
        if target.site == "weight" and target.name in chosen:
            weights, lost = chosen[target.name].data, target.hits[target.hits["gain"] == 0]
            values = np.where(abs(lost["offset"]) <= peak(weights), lost["offset"], 0)  # As a guard reads it.
            weights.put_(torch.tensor(lost["index"], device=weights.device), weights.new_tensor(values))


@dataclass(frozen=True, kw_only=True)
class _ScaledAdam(Adam):
    units: dict[Tensor, Tensor]
    keeps_peaks: bool

    def optimiser(self, parameters: list[Tensor]) -> Optimizer:
        optimiser = super().optimiser(parameters)
        _step_in_units(
            optimiser, {each: self.units[each].to(each) for each in parameters if each in self.units}
        )
        if self.keeps_peaks:
            _keep_peaks(optimiser, parameters)
        return optimiser


def _step_in_units(optimiser: Optimizer, units: dict[Tensor, Tensor]) -> None:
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


def _keep_peaks(optimiser: Optimizer, parameters: list[Tensor]) -> None:
    """Keep each tensor's largest magnitude as it is, since the chip's saturated cells are pinned to it."""
    tensors = [parameter.data for parameter in parameters if parameter.any()]
    places = [torch.unravel_index(tensor.abs().argmax(), tensor.shape) for tensor in tensors]
    tops = [float(tensor[place]) for tensor, place in zip(tensors, places, strict=True)]

    def hold(*_: object) -> None:
        for tensor, place, top in zip(tensors, places, tops, strict=True):
            tensor.clamp_(-abs(top), abs(top))[place] = top

    optimiser.register_step_post_hook(hold)


@contextmanager
def _frozen_but_for(model: nn.Module, chosen: set[nn.Parameter], adapts_statistics: bool) -> Iterator[None]:
    """Freeze all but the chosen parameters, and all running statistics but those that may adapt with them."""
    with in_mode(model, training=False), ExitStack() as undo:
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
