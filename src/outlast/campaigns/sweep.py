"""A model's score as more and more of it fails at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from outlast.campaigns.curve import Sweep
from outlast.campaigns.marking import Marker
from outlast.campaigns.outcomes import Prediction
from outlast.campaigns.subject import Subject, require_timeless
from outlast.campaigns.twin import Twin
from outlast.campaigns.watching import evaluating
from outlast.capacity import require_memory
from outlast.errors import require_between, require_count
from outlast.faults.damage import Damage
from outlast.faults.kinds import Fault
from outlast.faults.targets import locate
from outlast.faults.wear import Wear
from outlast.jobs.jobs import Arrays, Jobs
from outlast.stats.rates import Floats

# A failure's columns in a schedule, its hit, and what restores it.
_FAILURE_BYTES = 96


def sweep(
    model: nn.Module,
    x: Any,
    fault: Fault | str = "bitflip",
    *,
    rates: Sequence[float] | None = None,
    runs: int = 32,
    on: str | Sequence[str] = "links",
    match: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    labels: Any = None,
    prediction: Prediction = "class",
    tolerance: float | None = None,
    seed: int = 0,
    jobs: Jobs | None = None,
) -> Sweep:
    """Score a model at each of several `rates`: bit error rates for bit faults, otherwise failed fractions.

    Each run is one device, in which the faults at a rate include those at every lower rate. The score is
    accuracy or R² against `labels`, or else agreement with the healthy model, judged as in `replay`.

    >>> import outlast, torch
    >>> model = torch.nn.Linear(2, 2, bias=False)
    >>> _ = torch.nn.init.eye_(model.weight)
    >>> result = outlast.sweep(model, torch.tensor([[2.0, 1.0], [1.0, 2.0]]), "dead", rates=[0, 1], runs=4)
    >>> result.summary()["mean"].tolist()
    [1.0, 0.5]
    """
    require_count("runs", runs)
    require_count("seed", seed, low=0)
    subject = Subject.checked(model, x, labels, prediction, tolerance)
    wear = Wear(fault, on, match=match, exclude=exclude)
    components, by_bit = wear.components(model), wear.fault.positions(64) is not None
    for rate in () if rates is None else rates:
        require_between("A rate", rate, 0, 1)
    grid = _usual_rates(components, by_bit) if rates is None else np.unique(np.asarray(rates, dtype=float))
    require_count("The number of rates", len(grid))
    needed = int(grid[-1] * components) * _FAILURE_BYTES + subject.weight_bytes
    require_memory(f"a rate of {grid[-1]:g} in {components:,} components", needed)

    with (jobs or Jobs()).start(_Device, (subject, wear), {}, needed, copy=False) as pool:
        device = pool.state
        if rates is None:
            (trial,) = pool.map(_Device.run, [_Run(seed, runs, grid * components)], "Finding the range")
            grid = grid[: _telling(trial["scores"], device.healthy)]
        tasks = [_Run(seed, number, grid * components) for number in range(runs)]
        results = pool.map(_Device.run, tasks, "Sweeping")
    settings = {
        "fault": repr(wear.fault),
        **{name: getattr(wear, name) for name in ("on", "match", "exclude")},
        "rate": "bit error rate" if by_bit else "failed fraction",
        "components": components,
        "inputs": len(subject),
        "score": device.marker.name,
        "changed_if": str(subject.criterion),
        "runs": runs,
        "seed": seed,
    }
    scores = np.stack([result["scores"] for result in results])
    return Sweep(grid, scores, device.healthy, device.marker.lowest, settings)


def _usual_rates(components: int, by_bit: bool) -> Floats:
    """Steps of 1, 2, 5, from about one fault to where any unprotected model has failed."""
    steps = np.array([float(f"{digit}e{power}") for power in range(-13, 1) for digit in (1, 2, 5)])
    if by_bit:
        return steps.compress((steps * components >= 0.5) & (steps <= np.clip(1e6 / components, 1e-4, 0.05)))
    low = steps[(steps >= max(1e-3, 0.5 / components)) & (steps <= 0.2)]
    return np.append(low, [0.3, 0.4, 0.5, 0.7, 0.9])


def _telling(scores: Floats, healthy: float) -> int:
    """How many rates are worth trying, given one device's scores: up to two past where it has hit bottom."""
    above_bottom = np.flatnonzero(scores > scores.min() + 0.02)
    return int(above_bottom.max(initial=0)) + 4 if scores.min() < healthy / 2 else len(scores)


@dataclass(frozen=True)
class _Run:
    """One simulated device, and the failures `expected` at each rate."""

    seed: int
    number: int
    expected: Floats


class _Device:
    """A twin of the model, and how to score it."""

    @evaluating()
    def __init__(self, plan: tuple[Subject, Wear]) -> None:
        subject, self._wear = plan
        self._twin = Twin(subject)
        self._twin.set_apart()
        self._groups = self._wear.groups(self._twin.model)
        self.marker = Marker(self._twin, subject)
        self.healthy = self.marker.healthy

    @evaluating()
    def run(self, run: _Run) -> Arrays:
        """One device's score at each rate."""
        model, state = self._twin.model, self._twin.state
        rng = np.random.default_rng([run.seed, run.number])
        # Rounded at random, so that a rate which expects half a fault gives one in half the runs.
        counts = np.floor(run.expected + rng.random()).astype(int).tolist()
        targets = locate(model, self._wear.draw_in_stages(self._groups, counts, rng), state)
        require_timeless(targets)
        scores = {0: self.healthy}
        with Damage(model, targets, state) as damaged:
            for stage, count in enumerate(counts):
                if count not in scores:
                    damaged.advance(stage)
                    scores[count] = self.marker.score()
        return {"scores": np.array([scores[count] for count in counts])}
