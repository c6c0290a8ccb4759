"""A cluster that learns from its own average: drift, self-organisation, and section 6.1's model of them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from outlast.jobs.jobs import Arrays, Pool
from outlast.papers.bench import PaperConfig, accuracy, columns, tabulated
from outlast.papers.lincoln_skrzypek.trial import TAUGHT, ClusterRuns, RunBlock, blocks

TEACHER_PASSES, ALONE, STEP = (64, 256, TAUGHT), 20_000, 500
_EARLY = (0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)  # The paper's clusters converged within 1,000 passes.


@dataclass(frozen=True)
class DriftBlock(RunBlock):
    """Runs that lose their teacher after so many passes, and may lose links from then on."""

    teacher_passes: int
    links_fail: bool = False


def without_teacher(settings: PaperConfig, task: DriftBlock) -> Arrays:
    """The state of the cluster, every so many passes after its teacher has left."""
    checkpoints, found = range(0, ALONE + 1, STEP) if task.teacher_passes else _EARLY, []
    trial = ClusterRuns(settings, task.first_run, task.teacher_passes + checkpoints[-1])
    trial.teach(task.teacher_passes)
    if task.links_fail:
        trial.fail(checkpoints[-1])
    for passes in checkpoints:
        trial.serve(task.teacher_passes + passes, feedback="judge")
        members, cluster = trial.networks.outputs(trial.x), trial.networks.judged(trial.x)
        state = {
            "run": trial.runs,
            "passes": passes,
            "error": trial.error(cluster),
            "member_error": trial.error(members).mean(axis=1),
            "mistake": trial.error(cluster, 1),
        }
        if not task.teacher_passes:
            state |= {
                "accuracy": accuracy(cluster, trial.labels),
                "between_members": np.sqrt(members.var(axis=1).mean(axis=(1, 2))),
                "between_inputs": np.sqrt(cluster.var(axis=1).mean(axis=1)),
            }
        found.append(state)
    return columns(found)


def changes(drift: pd.DataFrame) -> pd.DataFrame:
    """The cluster's mistake at each checkpoint, and the change in its members' error by the next."""
    errors = drift.groupby(["links_fail", "teacher_passes", "run"])["member_error"]
    return drift.assign(change=-errors.diff(-1)).dropna(subset="change")


def drift_model(drift: pd.DataFrame) -> pd.DataFrame:
    """Least squares for change = A (mistake - B), without failures and with, early on and throughout."""
    fits = {}
    for passes in (ALONE // 4, ALONE):
        for links_fail, steps in changes(drift[drift["passes"] <= passes]).groupby("links_fail"):
            slope, intercept = np.polyfit(steps["mistake"], steps["change"], 1)
            r_squared = steps["mistake"].corr(steps["change"]) ** 2
            fits[links_fail, passes] = {"A": slope, "B": -intercept / slope, "r_squared": r_squared}
    return pd.DataFrame.from_dict(fits, orient="index").rename_axis(["links_fail", "passes"]).sort_index()


def measure(pool: Pool[PaperConfig], settings: PaperConfig) -> dict[str, pd.DataFrame]:
    """Every run of these experiments."""
    failing = [DriftBlock(first, TAUGHT, links_fail=True) for first in blocks(settings)]
    healthy = [DriftBlock(first, passes) for passes in TEACHER_PASSES for first in blocks(settings)]
    untaught = [DriftBlock(first, 0) for first in blocks(settings)]
    return {
        "drift": tabulated(pool, without_teacher, failing + healthy, "Drift"),
        "self_organisation": tabulated(pool, without_teacher, untaught, "Self-organisation"),
    }
