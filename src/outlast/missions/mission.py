"""Whether each of several designs meets a requirement under upsets."""

from collections.abc import Sequence
from dataclasses import asdict, astuple
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from outlast import batches
from outlast.batches import Batch
from outlast.campaigns.assess import assess
from outlast.campaigns.workload import Workload, weight_bytes
from outlast.errors import InputError, require_between, require_count, require_positive
from outlast.evaluation.model_copy import ModelCopy, checked_task
from outlast.evaluation.subject import data_in_words, model_in_words
from outlast.examples import as_data, named_task
from outlast.faults.upsets import Upsets
from outlast.faults.wear import TRANSIENT
from outlast.hardening.method import Context
from outlast.healing.rewriting import Reload
from outlast.jobs.jobs import Jobs
from outlast.life.intervals import require_intervals
from outlast.life.strategies import UNDER_UPSETS, Strategy, as_strategies
from outlast.missions.bench import Bench, Healthy
from outlast.missions.budget import Budget, choose_codes
from outlast.missions.design import Design
from outlast.missions.flight import Flight
from outlast.missions.leaks import Leaks
from outlast.missions.parts import SingleUpsets
from outlast.missions.requirement import Requirement
from outlast.missions.result import Mission, Verdict
from outlast.modules import evaluating, seeded
from outlast.stats.estimate import Estimate
from outlast.stats.rates import share_of
from outlast.tasks.choice import Request, TaskLike
from outlast.tasks.generation import Generation
from outlast.tasks.task import DROP, Task

# In floating-point operations: what putting a state in costs, and the most for its score and for a figure.
_GLIMPSE_WORK, _VERDICT_WORK, _LOOK_WORK = 5e8, 1e11, 1e12
_GLIMPSE, _SAMPLES = (8, 256), (32, 4096)
_PAIRS_FOR_A_SAMPLE = 32
_CALIBRATION, _HELD_OUT = slice(0, None, 2), slice(1, None, 2)
_MOST_UPSETS = 2**24  # That a member holds at once.


def mission(
    model: nn.Module,
    data: Any,
    upsets: Upsets | str,
    *,
    hours: float,
    every: float | None = None,
    strategies: str | Sequence[str | Strategy] | None = None,
    require: Requirement | None = None,
    budget: Budget | None = None,
    task: TaskLike = None,
    drop: float = DROP,
    samples: int | None = None,
    seed: int = 0,
    jobs: Jobs | None = None,
) -> Mission:
    """Find how each strategy fares over a mission, and whether it meets a requirement.

    Args:
        model: It stays as it is, and is run in evaluation mode.
        data: `(x, y)`, a DataLoader, or inputs alone, which are scored by agreement with the healthy model.
        upsets: The environment, or a preset's name.
        hours: The length of the mission.
        every: The hours between two scrubs, reloads or votes.
        strategies: The designs to compare, or their names. By default the five that engineers use.
        require: The limits that a design must keep.
        budget: Adds `budget+reload` and `budget+scrub`, whose codes are chosen tensor by tensor to fit it.
        task: What the outputs mean. By default what the model declares, or a plain case.
        drop: The loss of score that counts as being down.
        samples: The most states of damage to try for a figure. By default 32 to 4,096, by the model's cost.
        seed: Fixes the upsets.
        jobs: Workers, progress and resuming.

    >>> import outlast, torch
    >>> model, x = torch.nn.Linear(4, 3), torch.randn(100, 4)
    >>> result = outlast.mission(model, x, outlast.Upsets(1e-6), hours=43_800, every=24, samples=16,
    ...                          strategies="secded+scrub", require=outlast.Requirement(survival=0.999))
    >>> result["secded+scrub"].meets
    True
    """
    upsets = Upsets.named(upsets) if isinstance(upsets, str) else upsets
    is_timed, every = every is not None, hours if every is None else every
    _require_settings(upsets, hours, every, require, budget, drop, samples, seed)
    wear = upsets.wear(hours)
    chosen = as_strategies(UNDER_UPSETS if strategies is None else strategies, wear, 1, set())
    if not is_timed:
        require_intervals([*chosen, *[Strategy.named("reload")] * bool(budget)])
    inputs, labels = as_data(data, model)
    settled = checked_task(Request.of(task).or_else(named_task(data)), model, inputs, labels)
    workload, jobs = Workload.checked(model, inputs, None, settled), jobs or Jobs()
    # What a method learns from one half of the rows is tried for false alarms on the other.
    context = Context(wear, 1, batches.take(inputs, _CALIBRATION), None, settled.without_metric(), seed=seed)
    plain = Design.of(Strategy.named("single"), model, context)
    designs = [Design.of(each, model, context) for each in chosen]
    for design in designs:
        held = wear.expected(design.member, 1) * (min(every / hours, 1) if design.strategy.repair else 1)
        if held > _MOST_UPSETS:
            raise InputError(
                f"{design.strategy.name} would meet {held:.3g} upsets; the limit is {_MOST_UPSETS:,}."
            )

    work = _operations(model, inputs, settled)
    glimpse = int(np.clip(_GLIMPSE_WORK / work, *_GLIMPSE))
    samples = samples or int(np.clip(_LOOK_WORK / work / min(glimpse, len(workload)), *_SAMPLES))
    pairs, most_rows = _PAIRS_FOR_A_SAMPLE * samples, int(max(samples, _SAMPLES[0], _VERDICT_WORK / work))
    if budget:
        pilot = SingleUpsets.tried(workload, upsets, "name", pairs, [seed, 1], jobs)
        codes = choose_codes(budget, plain, context, pilot, upsets.per_bit_day / 24 * min(every, hours))
        designs += [
            Design.of(Strategy("budget+reload", 1, hardening=[codes], repair=Reload()), model, context),
            Design.of(Strategy("budget+scrub", 1, hardening=[codes, "scrub"]), model, context),
        ]
    measured = partial(
        Healthy.of,
        inputs=inputs,
        labels=labels,
        task=settled,
        drop=drop,
        glimpse=glimpse,
        most_rows=most_rows,
    )
    given = cache(lambda: measured(plain))
    healthy = [given() if design.answers_as_given else measured(design) for design in designs]
    singles = SingleUpsets.tried(workload, upsets, "kind", pairs, seed, jobs)
    suspicion = singles.suspicion()
    verdicts, needed = {}, sum(design.storage_bytes for design in designs)
    with jobs.start(
        Bench, (designs, healthy), {"healthy": healthy[0].scorer.sample}, needed, copy=False
    ) as pool:
        for number, (design, own) in enumerate(zip(designs, healthy, strict=True)):
            leaks = Leaks(design.member, upsets.fault, 0, np.random.default_rng([seed, number]))
            parts = singles.under(design, leaks, number, pool)
            transient = _transient(design, workload, upsets, pairs, seed, jobs)
            known = {"coverage": parts["coverage"]["all"], "transient": transient}
            flight = Flight(
                pool, number, design, leaks, own, upsets, hours, require, known, suspicion, samples, seed
            )
            tallies = flight.fly(every, -(-samples // (16 if require else 4)))
            figures = flight.figures(tallies)
            verdicts[design.strategy.name] = Verdict(
                **figures,
                false_alarms=_false_alarms(design, own),
                silent_fit=parts["silent_fit"]["all"],
                parts=parts,
                limits=require.verdicts(figures) if require else {},
                meets=require.verdict(figures) if require else None,
                longest_interval=flight.longest_interval(every, tallies),
                healthy_score=own.scorer.healthy.score,
                states=sum(map(len, tallies)),
                storage_bytes=design.storage_bytes,
                safe_bytes=design.safe_bytes,
                seconds=design.seconds(settled, inputs),
                codes=design.codes,
                model=design.model(),
            )
    settings = {
        "model": model_in_words(model),
        "data": data_in_words(inputs),
        "upsets": asdict(upsets) | {"text": str(upsets)},
        "requirement": require and require.limits,
        "budget": budget and budget.limits,
        "task": str(settled),
        "score": healthy[0].scorer.name,
        "changed_if": settled.changed_if,
        "inputs": len(workload),
        "single_upsets": len(singles.rows),
        "single_upset_inputs": len(np.unique(singles.rows)),
        **{"hours": hours, "every": every, "drop": drop, "samples": samples, "seed": seed},
    }
    return Mission(verdicts, require, budget, plain.storage_bytes, settings)


def _require_settings(
    upsets: Upsets,
    hours: float,
    every: float,
    require: Any,
    budget: Any,
    drop: float,
    samples: int | None,
    seed: int,
) -> None:
    if not isinstance(upsets, Upsets):
        raise InputError(f"Expected outlast.Upsets(per_bit_day=...), or a preset's name; got {upsets!r}.")
    if not isinstance(require, Requirement | None):
        raise InputError(f"`require` must be an outlast.Requirement; got {require!r}.")
    if not isinstance(budget, Budget | None):
        raise InputError(f"`budget` must be an outlast.Budget; got {budget!r}.")
    for name, value in ("hours", hours), ("every", every), ("drop", drop):
        require_positive(name, value)
    require_between("The number of intervals", hours / every, 0, 1e15)
    require_count("samples", 1 if samples is None else samples, high=10**6)
    require_count("seed", seed, low=0)


@evaluating()
def _operations(model: nn.Module, inputs: Batch, task: Task) -> float:
    """About what one answer costs. A count, unlike a time, makes the same choices on every machine."""
    with seeded(0):
        model_copy, rows = ModelCopy(model, inputs, task.run), batches.take(inputs, slice(2))
        with FlopCounterMode(display=False) as counter:
            model_copy.run(batches.each(torch.clone, rows))
    return max(counter.get_total_flops() / batches.count(rows), weight_bytes(model))


def _false_alarms(design: Design, healthy: Healthy) -> Estimate:
    """A checksum never gives one."""
    alarmed = healthy.false_alarms[_HELD_OUT]
    if not (alarmed.any() or (design.has_detector and not design.answers_as_given)):
        return Estimate(0, 0, 0)
    return share_of(float(alarmed.float().mean()), len(alarmed))


def _transient(
    design: Design, workload: Workload, upsets: Upsets, pairs: int, seed: int, jobs: Jobs
) -> Estimate:
    """The share of answers that faults in computation make wrong with no alarm, taken one at a time."""
    if not upsets.per_inference:
        return Estimate(0, 0, 0)
    found = assess(
        design.member,
        workload.inputs,
        on=TRANSIENT if isinstance(workload.task, Generation) else "activations",
        task=workload.task,
        budget=pairs,
        seed=seed,
        jobs=jobs,
    )
    return Estimate(
        *(design.outvoted(-np.expm1(-upsets.per_inference * end)) for end in astuple(found.silent))
    )
