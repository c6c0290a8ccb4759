"""Following the runs of each design until they stop working."""

import copy
import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outlast.evaluation.loop import follow
from outlast.evaluation.scorer import Scorer, rows_variance
from outlast.jobs.jobs import Arrays, Jobs
from outlast.life.compiled import KernelServing
from outlast.life.design import Design
from outlast.life.fleet import FleetServing
from outlast.life.lives import Lives
from outlast.life.rewriting import RewritingServing, repairs_due
from outlast.life.runs import Runs
from outlast.life.service import Service
from outlast.life.serving import Serving
from outlast.life.spares import in_turn
from outlast.memory_limits import require_memory
from outlast.modules import evaluating
from outlast.stats.survival import end_of_life

type Backend = type[Serving] | type[KernelServing]

# They differ only in speed.
BACKENDS: tuple[Backend, ...] = RewritingServing, KernelServing, FleetServing, Serving
_FINENESS = 80


@dataclass(frozen=True)
class _Simulation:
    designs: list[Design]
    scorers: list[Scorer]
    service: Service
    times: NDArray[np.int64]
    share_at_horizon: float

    @property
    def floor(self) -> float:
        return self.service.scorer.healthy.score - self.service.drop


@dataclass(frozen=True)
class _SomeRuns:
    design: int
    backend: Backend
    numbers: range


def simulate(
    designs: list[Design], service: Service, times: NDArray[np.int64], share: float, runs: int, jobs: Jobs
) -> list[Lives]:
    """The lives of every design, scored at these `times`. By the last, `share` of the components fail."""
    needs = [design.working_bytes(service.horizon) for design in designs]
    require_memory("one run of the largest strategy", max(needs))
    backends, widths = zip(*(fastest_backend(design, service) for design in designs), strict=True)
    safe = [design.safe_bytes(service) for design in designs]
    simulation = _Simulation(designs, _scorers(designs, service), service, times, share)
    counts = [runs * (1 + design.cold_spares) for design in designs]
    tasks = [
        _SomeRuns(place, backends[place], range(first, min(first + width, count)))
        for place, (width, count) in enumerate(zip(widths, counts, strict=True))
        for first in range(0, count, width)
    ]
    # The longest come first, so that no core is left with one at the end.
    tasks.sort(key=lambda task: -_effort(designs[task.design]))
    settings, worker_bytes = {"healthy": service.scorer.sample}, int(max(np.multiply(needs, widths)))
    with jobs.start(copy.copy, simulation, settings, worker_bytes, copy=False) as pool:
        results = pool.map(_live, tasks, "Simulating lives")
    lives = []
    for place, design in enumerate(designs):
        own = [result for task, result in zip(tasks, results, strict=True) if task.design == place]
        arrays = {name: np.concatenate([result[name] for result in own]) for name in own[0]}
        if design.cold_spares:
            arrays = in_turn(arrays, runs, times, share)
        deviations = arrays.pop("deviations") - service.scorer.healthy.deviations()
        lives.append(
            Lives(
                strategy=design.strategy,
                members=len(design.members),
                spares=design.spare_cells or design.cold_spares,
                hardened_by=design.hardened_by,
                scrub_every=design.scrub_every,
                listens=design.listens,
                storage_bytes=design.member_bytes + safe[place],
                safe_bytes=safe[place],
                compute=design.size * float(arrays.pop("passes").mean()),
                writes=float(arrays.pop("writes").mean()),
                checkpoints=times,
                floor=simulation.floor,
                shared_error=rows_variance(deviations) ** 0.5,
                own_error=float(np.square(deviations).sum(1).mean()) ** 0.5,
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


def fastest_backend(design: Design, service: Service) -> tuple[Backend, int]:
    """The backend for a design, and the number of runs that it takes at once."""
    return next((each, capacity) for each in BACKENDS if (capacity := each.capacity(design, service)))


def _effort(design: Design) -> float:
    return design.size * (1 if design.strategy.repair is None else 20 + 10 * design.strategy.teacher)


@evaluating()
def _scorers(designs: list[Design], service: Service) -> list[Scorer]:
    """For each design, the scorer that starts from its score when new."""
    scorer = service.scorer
    return [
        scorer
        if design.is_first_network
        else scorer.starting_from(partial(scorer.task.predict, design.commissioned(service)))
        for design in designs
    ]


@evaluating()
def _live(simulation: _Simulation, task: _SomeRuns) -> Arrays:
    design, service, times = simulation.designs[task.design], simulation.service, simulation.times
    runs = Runs(design, service, task.numbers)
    # A repair would hide a dip, so the score is also taken after the last failure before each.
    moments = np.union1d(times, repairs_due(runs)[0])
    with ExitStack() as cleanup:
        hardware = task.backend(runs, cleanup)
        scorer = simulation.scorers[task.design]
        history = follow(scorer, hardware, moments.tolist(), service.drop)
    failures = runs.failure_times()
    ends = np.array(
        [end_of_life(moments, *run, simulation.floor) for run in zip(history.scores, failures, strict=True)]
    )
    counts = [own.searchsorted([*times, end], "right") for own, end in zip(failures, ends, strict=True)]
    failed = np.array(counts) / design.components
    # Survivors get one bound, so that the luck of how many components failed cannot rank them.
    failed[np.isinf(ends), -1] = simulation.share_at_horizon
    until = np.minimum(ends, service.horizon)
    written = [
        hardware.written(end) + design.replaced(own, end) for own, end in zip(failures, until, strict=True)
    ]
    return {
        "writes": np.array(written) / design.numbers,
        "scores": np.fmin.reduceat(history.scores, np.r_[0, moments.searchsorted(times[:-1], "right")], 1),
        "deviations": history.deviations,
        "failed": failed[:, :-1],
        "shares": failed[:, -1],
        "times": until,
        "censored": np.isinf(ends),
        "passes": np.full(len(runs), hardware.passes()),
    }
