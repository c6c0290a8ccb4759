"""The main call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from outlast.cluster.cluster import Cluster, as_members
from outlast.copying import copied
from outlast.crossbars.layers import tiles_of
from outlast.errors import InputError, require_between, require_count
from outlast.evaluation.model_copy import checked_task
from outlast.evaluation.scorer import Scorer
from outlast.evaluation.subject import data_in_words, model_in_words
from outlast.faults.schedule import Schedule
from outlast.faults.sites import sites_of
from outlast.faults.upsets import Upsets
from outlast.faults.wear import Wear
from outlast.files.dataset import Dataset
from outlast.hardening.compensation.compensate import Compensate
from outlast.hardening.description import storage_bytes
from outlast.healing.consensus import Consensus
from outlast.healing.frugal import Frugal, NoRoomError
from outlast.jobs.jobs import Jobs
from outlast.life.chip import as_chip
from outlast.life.datasets import stream_and_test
from outlast.life.design import Design, designs_for
from outlast.life.horizon import completed
from outlast.life.intervals import DEFAULT_REPAIRS, as_wear, needs_interval, require_intervals, timed
from outlast.life.lives import Conditions
from outlast.life.members import Untrained
from outlast.life.result import Lifetime
from outlast.life.service import Service
from outlast.life.simulation import checkpoints, simulate
from outlast.life.strategies import (
    DEFAULT,
    FRUGAL,
    UNDER_UPSETS,
    Strategy,
    as_strategies,
    that_can_run,
    that_suit,
)
from outlast.memory_limits import require_memory
from outlast.modules import evaluating, learning, set_mode
from outlast.tasks.choice import TASKS, Request, TaskLike
from outlast.tasks.probe import settled_task
from outlast.tasks.task import DROP, Task

_BYTES_PER_RUN = 100_000  # Its rows in the tables, and its share of the bootstrap.
_NEEDS_LABELS = "A teacher, or training the members, needs a stream with labels: pass stream=(x, y)."
_LONGEST, _LONGEST_SERVED = 10**15, 10**9  # Horizons. Only a repair makes each input cost time.


@learning()
def lifetime(
    members: nn.Module | Sequence[nn.Module] | int | Untrained = 5,
    data: Any = "digits",
    wear: Wear | Upsets | str = "dead",
    *,
    task: TaskLike = None,
    strategies: Sequence[str | Strategy] | None = None,
    hours: float | None = None,
    every: float | None = None,
    horizon: int | None = None,
    runs: int = 16,
    seed: int = 0,
    drop: float = DROP,
    stream: Any = None,
    chip: Schedule | None = None,
    safe_memory: int | None = None,
    writes: float | None = None,
    jobs: Jobs | None = None,
) -> Lifetime:
    """Simulate how long each strategy keeps working while its hardware fails.

    Args:
        members: A trained module, a list of them, or the number of dense networks to train.
        data: A pair `(x, y)`, a DataLoader, a file or an embedded set. It is split into a stream to serve and
            rows to score.
        wear: What fails, or `Upsets`. With no rate, one is chosen that tells the strategies apart.
        task: What the outputs mean, and the metric. By default what the model declares, or a plain case.
        strategies: The designs to compare, or their names. By default the usual ones for wear, or for upsets.
        hours: The length of a mission under `Upsets`.
        every: The hours between two reloads, scrubs or votes, for strategies that name no interval.
        horizon: The inputs to serve. By default enough to tell the strategies apart.
        runs: Lives to simulate for each strategy.
        seed: Fixes the split, the training and the failures.
        drop: Life ends when the score is first more than this under the first member's when healthy.
        stream: Inputs to serve in their order. All of `data` is then scored.
        chip: A measured fault map, which every member has from the start. `wear` is what fails after that.
        safe_memory: The most bytes that the recommended strategy may take never to fail.
        writes: The most writes to each stored number that it may make in its life, on average.
        jobs: Workers, progress and resuming.

    >>> import outlast
    >>> life = outlast.lifetime(3, "iris", "dead", strategies=["single", "vote"], runs=8)
    >>> life.summary().index.tolist()
    ['single', 'vote']
    """
    asked, upsets = as_wear(wear, hours, every), wear if isinstance(wear, Upsets) else None
    _check(horizon, runs, seed, drop, safe_memory, writes)
    members, jobs = Untrained(members) if isinstance(members, int) else members, jobs or Jobs()
    trained_here = isinstance(members, Untrained)
    given = [] if isinstance(members, Untrained) else as_members(members)
    types = {site.tensor.dtype for each in given for site in sites_of(each).values() if site.kind == "weight"}
    has_cells = any(map(tiles_of, given))
    is_default = strategies is None or "all" in strategies
    if strategies is None:
        is_limited, is_mendable = (safe_memory, writes) != (None, None), chip is not None or has_cells
        usual = [*DEFAULT, *FRUGAL * is_limited, *[Compensate.name] * is_mendable]
        strategies = UNDER_UPSETS if upsets else that_can_run(usual, asked, types)
    count = members.count if isinstance(members, Untrained) else len(given)
    chosen = as_strategies(strategies, asked, count, types, UNDER_UPSETS if upsets else ())
    chosen = [_within(each, safe_memory) for each in chosen]
    if upsets and every is None:
        require_intervals(chosen)
    require_memory(f"the results of {runs:,} runs", runs * len(chosen) * _BYTES_PER_RUN)
    if any(strategy.repair for strategy in chosen):
        require_count("With a repair, horizon", horizon or 1, high=_LONGEST_SERVED)
    request = Request.of(task)
    served, test = stream_and_test(data, stream, given[0] if given else None, request.kind, seed)
    if served.targets is None and trained_here:
        raise InputError(_NEEDS_LABELS)
    if isinstance(members, Untrained):
        given = members.trained(served, seed, jobs)
    request = request.or_else(test.named_task or (test.task if trained_here else None))
    networks, scorer = _copies_and_scorer(given, request, served, test, drop)
    chosen = that_suit(scorer.task, chosen, may_drop=is_default)
    if served.targets is None and any(strategy.teacher for strategy in chosen):
        raise InputError(_NEEDS_LABELS)
    wear, horizon = completed(asked, horizon, networks[0], scorer, drop)
    failures = wear.expected(networks[0], horizon)
    share = failures / wear.components(networks[0])
    if (chip := as_chip(chip, networks)) is not None:
        share += (1 - min(share, 1)) * min(len(chip.times()) / wear.components(networks[0]), 1)
    settings = Conditions(
        model=model_in_words(networks[0]),
        data=f"{data_in_words(test.inputs)} to score, and {len(served):,} to serve",
        wear=wear,
        upsets=upsets,
        every=every,
        interval_was_chosen=every is None and any(map(needs_interval, chosen)),
        left_out=wear.left_out(networks[0]),
        rate_was_chosen=asked.when is None,
        horizon=horizon,
        share_at_horizon=share,
        runs=runs,
        seed=seed,
        drop=drop,
        task=str(scorer.task),
        healed_as=_as_argument(scorer.task),
        score=scorer.name,
        reference=scorer.healthy.score,
        constant=scorer.constant,
        stream_rows=len(served),
        test_rows=len(test),
        networks=len(networks),
        trained_here=trained_here,
        failed_before=len(chip or ()),
        safe_memory=safe_memory,
        writes=writes,
    )
    service = Service(served.inputs, served.targets, scorer, horizon, seed, drop, chip)
    interval = every / settings.in_units(1) if every else horizon / DEFAULT_REPAIRS
    designs = designs_for([timed(each, interval) for each in chosen], networks, wear, service, jobs)
    if is_default:
        designs = [design for design in designs if _can_serve(design, service)]
    times = checkpoints(horizon, failures)
    lives = simulate(designs, service, times, share, runs, jobs)
    return Lifetime(settings, times, lives, designs)


def _check(
    horizon: int | None, runs: int, seed: int, drop: float, safe_memory: int | None, writes: float | None
) -> None:
    if horizon is not None:
        require_count("horizon", horizon, high=_LONGEST)
    require_count("runs", runs)
    require_count("seed", seed, low=0)
    require_between("drop", drop, 0)
    require_count("safe_memory", safe_memory or 0, low=0)
    require_between("writes", writes or 0, 0)


def _within(strategy: Strategy, safe_memory: int | None) -> Strategy:
    """A frugal healer that names no memory of its own takes all that is allowed."""
    if isinstance(repair := strategy.repair, Frugal) and repair.memory is None and safe_memory:
        return replace(strategy, repair=replace(repair, memory=safe_memory))
    return strategy


def _can_serve(design: Design, service: Service) -> bool:
    """Whether a usual strategy has the memory, and the cells, that its repair needs."""
    if isinstance(design.strategy.repair, Frugal):
        try:
            design.safe_bytes(service)
        except NoRoomError:
            return False
    return not (isinstance(design.strategy.repair, Consensus) and tiles_of(design.cluster()))


def _private_copy(network: nn.Module) -> nn.Module:
    """A model that is frozen whole was only made ready to deploy, and may heal."""
    network = set_mode(copied(network), training=False)
    if not any(each.requires_grad for each in network.parameters()):
        for each in network.parameters():
            each.requires_grad_(each.is_floating_point())
    return network


def _copies_and_scorer(
    given: Sequence[nn.Module], request: Request, served: Dataset, test: Dataset, drop: float
) -> tuple[list[nn.Module], Scorer]:
    """Private copies of the members, and the scorer of the first, once all have shown that they can serve."""
    task, *_ = (checked_task(request, member, test.inputs, test.targets) for member in given)
    require_memory("the copies of the members", 2 * sum(map(storage_bytes, given)))
    networks = list(map(_private_copy, given))
    settled_task(Request(task), Cluster(networks), served.inputs, served.targets)
    with evaluating():
        scorer = Scorer(task, partial(task.predict, networks[0]), test.inputs, test.targets, drop)
    if scorer.worst < 0 and scorer.healthy.score - drop <= scorer.worst and not task.has_metric:
        raise InputError(
            f"The healthy model's {scorer.name} is {scorer.healthy.score:.2f} or less, so it has no life to "
            "lose. Are the targets in the units of its outputs? If those share one, pass "
            'Regression(units="shared").'
        )
    return networks, scorer


def _as_argument(task: Task) -> str:
    """The task as a user would type it."""
    name = next((name for name, kind in TASKS.items() if type(task) is kind), None)
    return "..." if name is None or task.has_metric else repr(name)
