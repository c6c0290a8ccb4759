"""The main call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from outlast import calling
from outlast.capacity import require_memory
from outlast.cluster.cluster import Cluster, as_members
from outlast.copying import copied
from outlast.errors import InputError, require_between, require_count
from outlast.faults.wear import Wear
from outlast.jobs.jobs import Jobs
from outlast.life.datasets import stream_and_test
from outlast.life.design import designs_for
from outlast.life.horizon import completed
from outlast.life.lives import Settings
from outlast.life.members import Untrained
from outlast.life.result import Lifetime
from outlast.life.service import Service
from outlast.life.simulation import Simulation, checkpoints, simulate
from outlast.life.strategies import DEFAULT, Strategy, as_strategies
from outlast.scores import WORST_R2, Reading, Scorer
from outlast.training.layout import fastest_layout

_BYTES_PER_RUN = 100_000  # Its rows in the tables, and its share of the bootstrap.


@calling.learning()
def lifetime(
    members: nn.Module | Sequence[nn.Module] | int | Untrained = 5,
    data: Any = "digits",
    wear: Wear | str = "dead",
    *,
    strategies: Sequence[str | Strategy] = DEFAULT,
    horizon: int | None = None,
    runs: int = 16,
    seed: int = 0,
    drop: float = 0.05,
    stream: Any = None,
    jobs: Jobs | None = None,
) -> Lifetime:
    """Simulate how long each strategy keeps working while its hardware fails.

    `members` is a trained module, a list of them, or the number of dense networks to train. `data` is
    `(x, y)`, a DataLoader, a file or an embedded set, and is split into a stream to serve and rows to score.
    Given a `stream`, that is served in its order and all of `data` is scored. Life ends when the score is
    first more than `drop` under the first member's when healthy. `horizon` counts inputs served; if it or the
    wear's rate is missing, one is chosen that tells the strategies apart.

    >>> import outlast
    >>> life = outlast.lifetime(3, "iris", "dead", strategies=["single", "vote"], runs=8)
    >>> life.summary().index.tolist()
    ['single', 'vote']
    """
    asked = Wear(wear) if isinstance(wear, str) else wear
    _check(asked, horizon, runs, seed, drop)
    members, jobs = Untrained(members) if isinstance(members, int) else members, jobs or Jobs()
    trained_here = isinstance(members, Untrained)
    networks = [] if isinstance(members, Untrained) else list(map(_private_copy, as_members(members)))
    types = {each.dtype for network in networks for each in network.parameters()}
    chosen = as_strategies(
        strategies, asked, members.count if isinstance(members, Untrained) else len(networks), types
    )
    require_memory(f"the results of {runs:,} runs", runs * len(chosen) * _BYTES_PER_RUN)
    served, test = stream_and_test(data, stream, networks[0] if networks else None, seed)
    if served.targets is None and (trained_here or any(strategy.teacher for strategy in chosen)):
        raise InputError(
            "A teacher, or training the members, needs a stream with labels: pass stream=(x, y)."
        )
    if isinstance(members, Untrained):
        networks = members.trained(served, seed, jobs)

    _require_runnable(networks, served.inputs)
    healthy = _healthy_outputs(networks, test.inputs)
    reading = Reading.of(healthy, test.targets).with_units(networks[0], test.inputs, test.targets, healthy)
    targets = reading.targets(test.inputs, healthy, test.targets)
    scorer = Scorer.telling(targets, healthy, drop, reading.least_variances)
    reading, healed_as = replace(reading, balanced=scorer.balanced), _healers_task(reading, healthy, chosen)
    reference = float(scorer(healthy))
    if reference - drop <= WORST_R2:
        raise InputError(
            f"The healthy model's R² is {reference:.2f} or less, so it has no life to lose. "
            "Are the targets in the units of its outputs?"
        )
    wear, horizon = completed(asked, horizon, networks[0], test.inputs, scorer, reference - drop)
    failures = wear.expected(networks[0], horizon)
    share = failures / wear.components(networks[0])
    settings = Settings(
        wear=wear,
        rate_was_chosen=asked.when is None,
        horizon=horizon,
        share_at_horizon=share,
        runs=runs,
        seed=seed,
        drop=drop,
        task=reading.task,
        healed_as=healed_as,
        score=scorer.name,
        reference=reference,
        constant=scorer.constant,
        stream_rows=len(served),
        test_rows=len(test),
        networks=len(networks),
        trained_here=trained_here,
    )
    arranged = fastest_layout(Cluster(networks), test.inputs)
    service = Service(
        arranged(served.inputs),
        served.targets,
        arranged(test.inputs),
        test.pair[1],
        horizon,
        seed,
        drop,
        reading,
        healed_as,
        reference,
    )
    designs = designs_for(chosen, networks, wear, service, jobs)
    times = checkpoints(horizon, failures)
    lives = simulate(Simulation(designs, service, times, scorer, share), runs, jobs)
    return Lifetime(settings, times, lives, designs)


def _check(wear: object, horizon: int | None, runs: int, seed: int, drop: float) -> None:
    if not isinstance(wear, Wear):
        raise InputError(f"Every run needs failures of its own, so pass a Wear; got {type(wear).__name__}.")
    if horizon is not None:
        require_count("horizon", horizon)
    require_count("runs", runs)
    require_count("seed", seed, low=0)
    require_between("drop", drop, 0, 1)


def _private_copy(network: nn.Module) -> nn.Module:
    """A model that is frozen whole was only made ready to deploy, and may heal."""
    network = calling.set_mode(copied(network), training=False)
    if not any(each.requires_grad for each in network.parameters()):
        for each in network.parameters():
            each.requires_grad_(each.is_floating_point())
    return network


def _healers_task(reading: Reading, healthy: Tensor, strategies: Sequence[Strategy]) -> str:
    """A healer takes class maps for the numbers that they are, which no label can teach it."""
    if reading.task != "classification" or (reading.axis == -1 and healthy.ndim <= 3):
        return reading.task
    if any(strategy.teacher for strategy in strategies):
        raise InputError(
            f"A teacher cannot learn class maps such as these outputs of shape {tuple(healthy.shape)}. "
            'Name the strategies without it, such as ["single", "tmr", "heal-1"].'
        )
    return "regression"


def _require_runnable(networks: Sequence[nn.Module], inputs: calling.Inputs) -> None:
    try:
        with torch.no_grad():
            calling.forward(Cluster(networks).member_outputs, calling.each(lambda x: x[:2].clone(), inputs))
    except (RuntimeError, TypeError, IndexError) as error:
        raise InputError(f"The members cannot run on these inputs: {error}") from error


def _healthy_outputs(networks: Sequence[nn.Module], inputs: calling.Inputs) -> Tensor:
    _require_runnable(networks, inputs)
    healthy = calling.predict(networks[0], inputs)
    if not healthy.isfinite().all():
        raise InputError("The first member gives NaN or infinity before anything has failed.")
    return healthy
