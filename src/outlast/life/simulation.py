"""Following some runs of a design until they stop working."""

import copy
import math
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outlast.capacity import require_memory
from outlast.jobs.jobs import Jobs
from outlast.jobs.store import Arrays
from outlast.life.compiled import KernelRig
from outlast.life.design import Design
from outlast.life.lives import Lives
from outlast.life.rigs import FleetRig, PlainRig, Rig
from outlast.life.runs import Runs
from outlast.life.service import Service
from outlast.scores import Scorer

_FINENESS = 80
_FOLLOWED_DROPS = 3  # A run is followed until it has lost this many times the drop that ends its life.


@dataclass(frozen=True)
class Simulation:
    """Life ends when the score first falls more than the service's drop under its reference."""

    designs: list[Design]
    service: Service
    times: NDArray[np.int64]
    scorer: Scorer
    share_at_horizon: float


@dataclass(frozen=True)
class _Task:
    design: int
    rig: type[Rig]
    first: int
    last: int


def simulate(simulation: Simulation, runs: int, jobs: Jobs) -> list[Lives]:
    """The lives of every design."""
    designs, service = simulation.designs, simulation.service
    needs = [design.working_bytes(service.horizon) for design in designs]
    require_memory("one run of the largest strategy", max(needs))
    rigs, widths = zip(*(fastest_rig(design, service) for design in designs), strict=True)
    storage = [design.storage_bytes(service) for design in designs]
    tasks = [
        _Task(place, rigs[place], first, min(first + width, runs))
        for place, width in enumerate(widths)
        for first in range(0, runs, width)
    ]
    # The longest come first, so that no core is left with one at the end.
    tasks.sort(key=lambda task: (not designs[task.design].strategy.feedback, -needs[task.design]))
    with jobs.start(copy.copy, simulation, {}, int(max(np.multiply(needs, widths))), copy=False) as pool:
        results = pool.map(_follow, tasks, "Simulating lives")
    lives = []
    for place, design in enumerate(designs):
        own = [result for task, result in zip(tasks, results, strict=True) if task.design == place]
        arrays = {name: np.concatenate([result[name] for result in own]) for name in own[0]}
        compute = design.size * float(arrays.pop("passes").mean())
        lives.append(
            Lives(
                strategy=design.strategy,
                members=len(design.members),
                hardened_by=design.hardened_by,
                scrub_every=design.scrub_every,
                storage_bytes=storage[place],
                compute=compute,
                **arrays,
            )
        )
    return lives


def checkpoints(horizon: int, failures: float) -> NDArray[np.int64]:
    """When to score: from the first failure on, often enough to resolve both short and long lives."""
    times = [0, math.ceil(horizon / max(failures, _FINENESS))]
    while (time := times[-1]) < horizon:
        times.append(time + math.ceil(min(time / 4, 2 * math.sqrt(time * horizon) / _FINENESS)))
    return np.minimum(times, horizon)


def fastest_rig(design: Design, service: Service) -> tuple[type[Rig], int]:
    """The rig for a design, and the number of runs that it takes at once."""
    rigs: tuple[type[Rig], ...] = KernelRig, FleetRig, PlainRig
    return next((rig, capacity) for rig in rigs if (capacity := rig.capacity(design, service)))


def _follow(simulation: Simulation, task: _Task) -> Arrays:
    design, times = simulation.designs[task.design], simulation.times
    runs = Runs(design, simulation.service, range(task.first, task.last))
    with ExitStack() as cleanup:
        rig = task.rig(runs, cleanup)
        scores = _scores(simulation, rig, len(runs))
    failures, floor = runs.failure_times(), simulation.service.reference - simulation.service.drop
    ends = np.array([end_of_life(times, *run, floor) for run in zip(scores, failures, strict=True)])
    counts = [own.searchsorted([*times, end], "right") for own, end in zip(failures, ends, strict=True)]
    failed = np.array(counts) / design.components
    # Survivors get one bound, so that the luck of how many components failed cannot rank them.
    failed[np.isinf(ends), -1] = simulation.share_at_horizon
    return {
        "scores": scores,
        "failed": failed[:, :-1],
        "shares": failed[:, -1],
        "times": np.minimum(ends, simulation.service.horizon),
        "censored": np.isinf(ends),
        "passes": np.full(len(runs), rig.passes()),
    }


def _scores(simulation: Simulation, rig: Rig, runs: int) -> NDArray[np.float64]:
    scores, followed = np.full((runs, len(simulation.times)), np.nan), np.ones(runs, bool)
    for step, time in enumerate(simulation.times.tolist()):
        if rig.serve_until(time) or not step:
            answers = rig.answers().reshape(runs, *simulation.scorer.shape)
            found = simulation.scorer(answers).cpu().numpy()
        scores[followed, step] = found[followed]
        followed &= found >= simulation.service.reference - _FOLLOWED_DROPS * simulation.service.drop
        if not followed.any():
            break
    return scores


def end_of_life(
    times: NDArray[np.int64], scores: NDArray[np.float64], failures: NDArray[np.float64], floor: float
) -> float:
    """When the score first went under `floor`, interpolated between checkpoints; infinity if it never did."""
    under = np.flatnonzero(scores < floor - 1e-9)
    if not len(under) or not under[0]:
        return 0.0 if len(under) else math.inf
    before, after = under[0] - 1, under[0]
    crossing = float(np.interp(floor, scores[[after, before]], times[[after, before]]))
    between = failures[slice(*np.searchsorted(failures, times[[before, after]], side="right"))]
    return max(crossing, float(between[0])) if len(between) else crossing
