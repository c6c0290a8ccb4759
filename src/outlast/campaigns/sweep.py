"""A model's score as more and more of it fails at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outlast import calling
from outlast.campaigns.curve import Sweep
from outlast.campaigns.outcomes import CHANGED, Prediction
from outlast.campaigns.subject import Buffers, Subject, require_timeless
from outlast.errors import require_between, require_count
from outlast.faults.damage import Damage
from outlast.faults.kinds import Fault
from outlast.faults.schedule import Schedule
from outlast.faults.targets import locate
from outlast.faults.timing import Exactly
from outlast.faults.wear import Wear
from outlast.jobs.jobs import Arrays, Jobs
from outlast.jobs.memory import require_memory
from outlast.scores import WORST_R2, Scorer

# A failure's row in a schedule, its hit, and what restores it.
_FAILURE_BYTES = 256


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
    needed = int(grid[-1] * components) * _FAILURE_BYTES
    require_memory(f"a rate of {grid[-1]:g} in {components:,} components", needed)

    with (jobs or Jobs()).start(_Device, _Plan(subject, wear), {}, needed) as pool:
        device = pool.state
        if rates is None:
            (trial,) = pool.map(_Device.run, [(seed, runs, grid * components)], "Finding the range")
            grid = grid[: _telling(trial["scores"], device.healthy)]
        results = pool.map(_Device.run, [(seed, run, grid * components) for run in range(runs)], "Sweeping")
    settings = {
        "fault": repr(wear.fault),
        **{name: getattr(wear, name) for name in ("on", "match", "exclude")},
        "rate": "bit error rate" if by_bit else "failed fraction",
        "components": components,
        "inputs": len(subject),
        "score": device.name,
        "changed_if": str(subject.criterion),
        "runs": runs,
        "seed": seed,
    }
    scores = np.stack([result["scores"] for result in results])
    return Sweep(grid, scores, device.healthy, WORST_R2 if device.name == "R²" else 0, settings)


def _usual_rates(components: int, by_bit: bool) -> np.ndarray:
    """Steps of 1, 2, 5, from about one fault to where any unprotected model has failed."""
    steps = np.array([float(f"{digit}e{power}") for power in range(-13, 1) for digit in (1, 2, 5)])
    if by_bit:
        return steps.compress((steps * components >= 0.5) & (steps <= np.clip(1e6 / components, 1e-4, 0.05)))
    return np.append(
        steps[(steps >= max(1e-3, 0.5 / components)) & (steps <= 0.2)], [0.3, 0.4, 0.5, 0.7, 0.9]
    )


def _telling(scores: np.ndarray, healthy: float) -> int:
    """How many rates are worth trying, given one device's scores: up to two past where it has hit bottom."""
    above_bottom = np.flatnonzero(scores > scores.min() + 0.02)
    return int(above_bottom.max(initial=0)) + 4 if scores.min() < healthy / 2 else len(scores)


@dataclass(frozen=True)
class _Plan:
    subject: Subject
    wear: Wear


class _Device:
    """A private copy of the model, and how to score it."""

    def __init__(self, plan: _Plan) -> None:
        self._wear, self._subject, self._model = plan.wear, plan.subject, plan.subject.model.eval()
        self._groups, self._buffers = plan.wear.groups(self._model), Buffers(self._model)
        outputs, labels, criterion = self._outputs(), plan.subject.labels, plan.subject.criterion
        self._scorer = Scorer(labels, outputs) if labels is not None and criterion.picks_highest else None
        if self._scorer is None:
            self._reference = plan.subject.reference(outputs)
        self.name = self._scorer.name if self._scorer else "agreement" if labels is None else "accuracy"
        self.healthy = self._score(outputs)

    def run(self, task: tuple[int, int, np.ndarray]) -> Arrays:
        """One device's scores, given the seed, the run's number and the failures expected at each rate."""
        rng = np.random.default_rng(task[:2])
        # Rounded at random, so that a rate which expects half a fault gives one in half the runs.
        counts = np.floor(task[2] + rng.random()).astype(int)
        schedule = replace(self._wear, when=Exactly(int(counts[-1]))).draw(self._groups, 0, rng)
        schedule = Schedule(schedule.failures.copy(), schedule.names)
        schedule.failures["time"] = np.arange(len(schedule)) + 1
        targets, scores = locate(self._model, schedule), {0: self.healthy}
        require_timeless(targets)
        with Damage(self._model, targets) as damaged:
            for count in sorted(set(counts.tolist()) - {0}):
                damaged.advance(count)
                scores[count] = self._score(self._outputs())
        return {"scores": np.array([scores[count] for count in counts])}

    def _outputs(self) -> Tensor:
        batches = (calling.each(torch.clone, batch) for batch in calling.batches(self._subject.inputs))
        with torch.no_grad(), calling.seeded(0):
            outputs = torch.cat([self._subject.answer(batch) for batch in batches])
            self._buffers.restore()
        return outputs

    def _score(self, outputs: Tensor) -> float:
        if self._scorer:
            return float(self._scorer(outputs))
        if (labels := self._subject.labels) is not None:
            return float(self._subject.criterion.is_right(outputs, labels).double().mean())
        return 1 - float((self._subject.flags(outputs, self._reference) & CHANGED).double().mean())
