"""A model's score as more and more of it fails at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from outlast import batches
from outlast.batches import Batch
from outlast.campaigns.curve import Sweep
from outlast.campaigns.workload import (
    campaign_arguments,
    predicted,
    require_timeless,
    transient_outputs,
    weight_bytes,
)
from outlast.errors import require_between, require_count
from outlast.evaluation.loop import Damaged, follow
from outlast.evaluation.model_copy import ModelCopy
from outlast.evaluation.scorer import Scorer
from outlast.evaluation.subject import data_in_words, model_in_words
from outlast.faults.components import Group
from outlast.faults.damage import Damage
from outlast.faults.kinds import Fault
from outlast.faults.patterns import Burst
from outlast.faults.targets import locate
from outlast.faults.timing import Exactly
from outlast.faults.transients import Transients
from outlast.faults.wear import Wear
from outlast.faults.wording import fault_in_words
from outlast.jobs.jobs import Arrays, Jobs
from outlast.memory_limits import require_memory
from outlast.modules import evaluating, seeded
from outlast.stats.rates import Floats
from outlast.tasks.choice import Prediction, Request, TaskLike
from outlast.tasks.task import DROP

# A failure's columns in a schedule, its hit, and what restores it.
_FAILURE_BYTES = 96
_MOST_RUNS = 1_000_000
_FEWEST_RATES = 4


def sweep(
    model: nn.Module,
    x: Any,
    fault: Fault | str = "bitflip",
    *,
    rates: Sequence[float] | None = None,
    runs: int = 32,
    on: str | Sequence[str] | None = None,
    match: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    labels: Any = None,
    task: TaskLike = None,
    prediction: Prediction | None = None,
    tolerance: float | None = None,
    drop: float = DROP,
    seed: int = 0,
    jobs: Jobs | None = None,
) -> Sweep:
    """Score a model at each of several `rates`: bit error rates for bit faults, otherwise failed fractions.

    Each run is one device, in which the faults at a rate include those at every lower rate. Faults in
    activations are drawn anew for each input. The score is the task's, against `labels` or else against the
    healthy model's answers.

    Args:
        model: It stays as it is, and is run in evaluation mode.
        x: A tensor, a tuple or dict of tensors, or a DataLoader.
        fault: What fails.
        rates: By default from about one fault to just past where a trial device has failed.
        runs: Devices to simulate.
        on: What it strikes, as in a `Wear`: by default all memory for a bit fault, and otherwise links.
        match: Patterns for the names that can be struck; by default all.
        exclude: Patterns for those that cannot.
        labels: The targets of the inputs, which a DataLoader may bring.
        task: What the outputs mean. By default what the model declares, or a plain case.
        prediction: Short for a task: "class", "next-token", "logit", "probability", or a function of the
            healthy and the faulty outputs that returns a bool for each row.
        tolerance: Short for a `Regression` with that tolerance, on each of the model's outputs.
        drop: The loss of score that the conclusion speaks of.
        seed: Fixes the faults.
        jobs: Workers, progress and resuming.

    >>> import outlast, torch
    >>> model = torch.nn.Linear(2, 2, bias=False)
    >>> _ = torch.nn.init.eye_(model.weight)
    >>> result = outlast.sweep(model, torch.tensor([[2.0, 1.0], [1.0, 2.0]]), "dead", rates=[0, 1], runs=4)
    >>> result.summary()["mean"].tolist()
    [1.0, 0.5]
    """
    require_count("runs", runs, high=_MOST_RUNS)
    require_between("drop", drop, 0)
    require_count("seed", seed, low=0)
    inputs, labels, settled = campaign_arguments(model, x, labels, Request.of(task, prediction, tolerance))
    wear = Wear(fault, on, match=match, exclude=exclude)
    if wear.is_transient:
        outputs = transient_outputs(model, inputs, settled, wear)
        groups, left_out, copies = outputs.calls, outputs.left_out, batches.batch_size(inputs)
    else:
        groups, left_out, copies = wear.groups(model), wear.left_out(model), 1
    components = sum(map(wear.components_in, groups))
    cells = components * wear.extent(groups) * min(copies, batches.count(inputs))  # Held at a rate of 1.
    for rate in () if rates is None else rates:
        require_between("A rate", rate, 0, 1)
    grid = (
        _usual_rates(wear, components, cells) if rates is None else np.unique(np.asarray(rates, dtype=float))
    )
    require_count("The number of rates", len(grid))
    needed = int(grid[-1] * cells) * _FAILURE_BYTES + weight_bytes(model)
    require_memory(f"a rate of {grid[-1]:g} in {components:,} components", needed)

    with evaluating(), seeded(0):
        model_copy = ModelCopy(model, inputs, settled.run)
        model_copy.set_apart()
        scorer = Scorer(settled, partial(predicted, model_copy, settled), inputs, labels, drop)
        del model_copy
    with (jobs or Jobs()).start(
        _Simulator, (model, scorer, wear, groups), {"healthy": scorer.sample}, needed, copy=False
    ) as pool:
        if rates is None:
            (trial,) = pool.map(_Simulator.run, [_DeviceRun(seed, runs, grid)], "Finding the range")
            grid = grid[: _rates_worth_trying(trial["scores"], scorer)]
        tasks = [_DeviceRun(seed, number, grid) for number in range(runs)]
        results = pool.map(_Simulator.run, tasks, "Sweeping")
    settings = {
        "model": model_in_words(model),
        "data": data_in_words(inputs),
        "fault": repr(wear.fault),
        "fault_in_words": fault_in_words(wear.fault),
        **{name: getattr(wear, name) for name in ("on", "match", "exclude")},
        "left_out": left_out,
        "rate": _rate_name(wear),
        "components": components,
        "inputs": scorer.rows,
        "task": str(settled),
        "score": scorer.name,
        "changed_if": settled.changed_if,
        "drop": drop,
        "runs": runs,
        "seed": seed,
    }
    scores = np.stack([result["scores"] for result in results])
    healthy = scorer.healthy.score
    # A metric has no known range, so that of its scores stands in.
    bounds = (
        (min(scorer.worst, scores.min()), max(healthy, scores.max()))
        if settled.has_metric
        else (scorer.worst, 1)
    )
    return Sweep(grid, scores, healthy, bounds, settings)


def _rate_name(wear: Wear) -> str:
    if wear.fault.is_pattern:
        return "burst rate" if isinstance(wear.fault, Burst) else "failed fraction"
    return "failed fraction" if wear.fault.positions(64) is None else "bit error rate"


def _usual_rates(wear: Wear, components: int, cells: float) -> Floats:
    """Steps of 1, 2, 5, from about one fault to where any unprotected model has failed."""
    steps = np.array([float(f"{digit}e{power}") for power in range(-13, 1) for digit in (1, 2, 5)])
    if wear.fault.positions(64) is not None:
        # One fault in every input is already many.
        steps = steps.compress((steps * components >= (0.05 if wear.is_transient else 0.5)) & (steps <= 1))
        return steps[: max(np.count_nonzero(steps <= np.clip(1e6 / cells, 1e-4, 0.05)), _FEWEST_RATES)]
    low = steps[(steps >= max(1e-3, 0.5 / components)) & (steps <= 0.2)]
    return np.append(low, [0.3, 0.4, 0.5, 0.7, 0.9])


def _rates_worth_trying(scores: Floats, scorer: Scorer) -> int:
    """How many rates, given one device's scores: up to two past where it has hit bottom, if it has."""
    span = scorer.healthy.score - (0 if not scorer.task.has_metric else scorer.worst)
    above_bottom = np.flatnonzero(scores > scores.min() + 0.02 * span)
    return (
        int(above_bottom.max(initial=0)) + 4
        if scorer.healthy.score - scores.min() > span / 2
        else len(scores)
    )


@dataclass(frozen=True)
class _DeviceRun:
    """One simulated device, and the `rates` that it is tried at."""

    seed: int
    number: int
    rates: Floats


class _Simulator:
    """A copy of the model, and how to score it."""

    @evaluating()
    def __init__(self, plan: tuple[nn.Module, Scorer, Wear, list[Group]]) -> None:
        model, self._scorer, self._wear, self._groups = plan
        self._model_copy = ModelCopy(model, self._scorer.inputs, self._scorer.task.run)
        self._model_copy.set_apart()
        self._predict = partial(predicted, self._model_copy, self._scorer.task)

    @evaluating()
    def run(self, run: _DeviceRun) -> Arrays:
        """One device's score at each rate."""
        rng = np.random.default_rng([run.seed, run.number])
        if self._wear.is_transient:
            return {"scores": np.concatenate([self._under_transients(rate, rng) for rate in run.rates])}
        model, sites = self._model_copy.model, self._model_copy.sites
        expected = run.rates * sum(map(self._wear.components_in, self._groups))
        # Rounded at random, so that a rate which expects half a fault gives one in half the runs.
        counts = np.floor(expected + rng.random()).astype(int).tolist()
        targets = locate(model, self._wear.draw_in_stages(self._groups, counts, rng), sites)
        require_timeless(targets)
        with Damage(model, targets, sites) as damaged:
            return {"scores": self._scores(Damaged(damaged.advance, self._predict), len(counts))}

    def _under_transients(self, rate: float, rng: np.random.Generator) -> Floats:
        wear = replace(self._wear, when=Exactly(fraction=rate))
        transients = Transients(self._model_copy.model, wear, self._groups, rng)

        def predict(inputs: Batch) -> Any:
            with transients.striking(batches.count(inputs)):
                return self._predict(inputs)

        return self._scores(Damaged(lambda _: None, predict), 1)

    def _scores(self, hardware: Damaged, stages: int) -> Floats:
        return np.asarray(follow(self._scorer, hardware, range(stages), deviations=False).scores[0])
