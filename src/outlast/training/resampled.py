"""Fresh failures for every training step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from outlast.errors import InputError, require_between
from outlast.faults.activations import Run, activations
from outlast.faults.damage import Damage
from outlast.faults.records import Hits, Target
from outlast.faults.sites import sites_of
from outlast.faults.targets import locate
from outlast.faults.transients import Transients
from outlast.faults.wear import Wear
from outlast.kernel.plan import is_affine
from outlast.modules import in_mode

# Drawing failures costs more than a step, so each draw serves this many, rotated to new places every time.
# A uniform choice of components stays uniform when rotated: every step sees the wear's own distribution.
_STEPS_PER_DRAW = 32


@dataclass(frozen=True)
class Resampled:
    """Each step meets its own sample of what `wear` breaks by `horizon`, and leaves none of it behind.

    Args:
        wear: What fails, and at what rate. With `on="activations"`, each input of a step meets its own.
        horizon: The time up to which each sample is drawn.
    """

    wear: Wear
    horizon: float = 0

    def __post_init__(self) -> None:
        if not isinstance(self.wear, Wear):
            raise InputError(f"Only a Wear can be resampled; got {type(self.wear).__name__}.")
        require_between("horizon", self.horizon, 0)
        if self.horizon and self.wear.is_transient:
            raise InputError("Faults in activations last for one input, so they take no horizon.")


def striker(
    model: nn.Module, resampled: Resampled, run: Run, rows: int, seed: int
) -> Callable[[int], AbstractContextManager[None]]:
    """A function of a step's batch size, which puts fresh failures into a model for that step."""
    rng, wear = np.random.default_rng(seed), resampled.wear
    if not wear.is_transient:
        failures = FreshFailures(model, resampled, rng)
        return lambda _: failures.strike()
    with in_mode(model, training=False):
        return Transients(model, wear, activations(model, wear, run, rows).calls, rng).striking


class FreshFailures:
    """Strikes a model anew for each forward and backward pass."""

    def __init__(self, model: nn.Module, resampled: Resampled, rng: np.random.Generator) -> None:
        self._model, self._resampled, self._rng = model, resampled, rng
        self._sites = sites_of(model)
        self._groups = resampled.wear.groups(model)
        self._sizes = {(group.site, group.name): group.size for group in self._groups}
        # What a fault makes of a quantised number depends on which it is, so those faults cannot be moved.
        sites = (self._sites[group.name] for group in self._groups if group.site == "weight")
        self._rotates = all(site.format and site.format.is_native and not site.zeros for site in sites)
        self._is_shaped = resampled.wear.fault.is_pattern  # Moved along, a row would be a row no more.
        self._rotates &= not self._is_shaped
        self._masks: list[_AffineMask] = []
        self._others: list[Target] = []
        self._steps = 0

    @contextmanager
    def strike(self) -> Iterator[None]:
        """One step's failures. Afterwards the weights are clean, and their gradients allow for the faults."""
        if self._steps % _STEPS_PER_DRAW == 0 or not self._rotates:
            self._draw()
        self._steps += 1
        for mask in self._masks:
            mask.apply(self._rng)
        if self._others:
            targets = list(map(self._rotated, self._others)) if self._rotates else self._others
            with Damage(self._model, targets, self._sites) as damaged:
                damaged.advance(self._resampled.horizon)
                yield
        else:
            yield
        for mask in self._masks:
            mask.remove()

    def _draw(self) -> None:
        wear, horizon = self._resampled.wear, self._resampled.horizon
        self._masks, self._others = [], []
        for target in locate(self._model, wear.draw(self._groups, horizon, self._rng), self._sites):
            weight = self._sites[target.name].tensor if target.site == "weight" else None
            if weight is not None and weight.requires_grad and is_affine(target.hits) and not self._is_shaped:
                self._masks.append(_AffineMask(weight, target.hits))
            else:
                require_time_to_drift(target.hits, horizon)
                self._others.append(target)

    def _rotated(self, target: Target) -> Target:
        size, hits = self._sizes[target.site, target.name], target.hits.copy()
        hits["index"] = (hits["index"] + self._rng.integers(size)) % size
        return replace(target, hits=hits)


def require_time_to_drift(hits: Hits, horizon: float) -> None:
    """Refuse drift that would silently do nothing."""
    if not horizon and hits.uses("decay"):
        raise InputError("Drift does nothing in no time: pass a `horizon` above 0.")


class _AffineMask:
    """A gain and an offset for every element of a weight, laid out twice so that a rotation is a view."""

    def __init__(self, weight: Tensor, hits: Hits) -> None:
        self._weight, self._clean = weight, weight.data.new_empty(weight.shape)
        self._window = self._clean.shape, self._clean.stride()
        self._gains = self._spread(hits, "gain", 1)
        self._offsets = self._spread(hits, "offset", 0) if hits.uses("offset") else None

    def apply(self, rng: np.random.Generator) -> None:
        weight = self._weight.data
        start = int(rng.random() * weight.numel())
        self._gain = self._gains.as_strided(*self._window, start)
        self._clean.copy_(weight)
        weight.mul_(self._gain)
        if self._offsets is not None:
            weight.add_(self._offsets.as_strided(*self._window, start))

    def remove(self) -> None:
        self._weight.data.copy_(self._clean)
        if (gradient := self._weight.grad) is not None:
            gradient.mul_(self._gain)

    def _spread(self, hits: Hits, field: str, healthy: float) -> Tensor:
        twice = np.full((2, self._weight.numel()), healthy, np.float32)
        twice[0][hits["index"]] = hits.packed(field)
        twice[1] = twice[0]
        return torch.from_numpy(twice).to(self._clean)
