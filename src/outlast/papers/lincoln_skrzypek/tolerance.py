"""Fault tolerance (section 5): links die after the teacher has left, until accuracy is lost."""

import copy
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import nn

from outlast.jobs.jobs import Arrays, Pool
from outlast.kernel.networks import Networks
from outlast.papers.bench import PaperConfig, accuracy, columns
from outlast.papers.lincoln_skrzypek.trial import PASS, TAUGHT, ClusterRuns, RunBlock, blocks
from outlast.stats.survival import end_of_life

FLOOR = 95  # Life ends when the accuracy is first under this percentage.
HORIZON, STEP = 36_000, 500  # By then the cluster has lost nearly all of its 825 links.
SHOWN = 12_000  # Every run is followed this far, and further only while some run of its block lives.


@dataclass(frozen=True)
class Scheme:
    """The cluster, or some `copies` of its first member. `feedback` is as in `Learning`, or "teacher"."""

    judge: str | None
    feedback: str = "none"
    copies: int = 0


SINGLE, HOT_SPARES, COLD_SPARES = "single network", "4 hot spares", "4 cold spares"
JUDGES = {"mean": "average", "printed": "printed weights", "weighted": "stable weights"}
SCHEMES = {
    SINGLE: Scheme(judge=None),
    "3 copies, voted": Scheme("median", copies=3),
    "5 copies, voted": Scheme("median", copies=5),
    **{f"{name}, no feedback": Scheme(judge) for judge, name in JUDGES.items()},
    **{f"{name}, feedback": Scheme(judge, "judge") for judge, name in JUDGES.items()},
    "median, sharpened feedback": Scheme("median", "sharpened"),
    "true teacher": Scheme("mean", "teacher"),
}


@dataclass(frozen=True)
class ToleranceBlock(RunBlock):
    """Runs that serve under one of SCHEMES."""

    scheme: str


def serve_until_lost(settings: PaperConfig, task: ToleranceBlock) -> Arrays:
    """The error and accuracy [checkpoints, runs, voices] and the lives [runs, voices] of what answers.

    That is the judge or, in a scheme with none, each member.
    """
    scheme, trial = SCHEMES[task.scheme], ClusterRuns(settings, task.first_run, TAUGHT + HORIZON)
    trial.teach(TAUGHT)
    schedules = trial.fail(HORIZON, _replace_by_copies(trial, scheme.copies) if scheme.copies else None)
    networks, errors, scores = trial.networks, [], []
    networks.judge = scheme.judge or networks.judge
    for passes in range(0, HORIZON + 1, STEP):
        if scheme.feedback == "teacher":
            trial.teach(TAUGHT + passes)
        else:
            trial.serve(TAUGHT + passes, scheme.feedback)
        outputs = networks.judged(trial.x)[:, None] if scheme.judge else networks.outputs(trial.x)
        errors.append(trial.error(outputs))
        scores.append(accuracy(outputs, trial.labels))
        if passes >= SHOWN and (np.min(scores, axis=0) < FLOOR).all():
            break
    times = STEP * PASS * np.arange(len(scores))
    lives = [
        [end_of_life(times, own, schedule.times(), FLOOR) / PASS for own in voices]
        for voices, schedule in zip(np.stack(scores, axis=-1), schedules, strict=True)
    ]
    return {
        "run": trial.runs,
        "error": np.array(errors),
        "accuracy": np.array(scores),
        "life": np.array(lives),
    }


def measure(pool: Pool[PaperConfig], settings: PaperConfig) -> dict[str, pd.DataFrame]:
    """Every run's history, and its life. One that outlasted the horizon is censored."""
    missions = [ToleranceBlock(first, scheme) for scheme in SCHEMES for first in blocks(settings)]
    history, lives = [], []
    for mission, found in zip(missions, pool.map(serve_until_lost, missions, "Fault tolerance"), strict=True):
        history += [
            {"scheme": mission.scheme, "run": found["run"], "passes": STEP * step}
            | {name: found[name][step, :, 0] for name in ("error", "accuracy")}
            for step in range(len(found["error"]))
        ]
        own = {mission.scheme: found["life"][:, 0]}
        if mission.scheme == SINGLE:
            # A perfect switch brings in the other members. Hot spares age while they wait; cold ones do not.
            own |= {HOT_SPARES: found["life"].max(axis=1), COLD_SPARES: found["life"].sum(axis=1)}
        lives += [
            {
                "scheme": name,
                "run": found["run"],
                "life": np.nan_to_num(life, posinf=HORIZON),
                "censored": np.isinf(life),
            }
            for name, life in own.items()
        ]
    return {"tolerance": pd.DataFrame(columns(history)), "lives": pd.DataFrame(columns(lives))}


def _replace_by_copies(trial: ClusterRuns, count: int) -> nn.Module:
    """Put copies of each run's first member in its cluster's place, and return their shape."""
    clusters = [copy.deepcopy(trial.model) for _ in trial.runs]
    trial.networks.store(clusters)
    copies = [nn.ModuleList(copy.deepcopy(cluster[0]) for _ in range(count)) for cluster in clusters]
    trial.networks = Networks(copies)
    trial.networks.advance(TAUGHT * PASS)
    return copies[0]
