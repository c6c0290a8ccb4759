"""What a cluster gains while its teacher is there (section 4), and what the printed weight rule does."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from outlast.jobs.jobs import Arrays, Pool
from outlast.papers.bench import PaperConfig, accuracy, columns, tabulated
from outlast.papers.lincoln_skrzypek.trial import (
    PASS,
    TAUGHT,
    USUAL,
    ClusterRuns,
    Hyperparameters,
    RunBlock,
    blocks,
    scored_points,
)

PASSES = (256, TAUGHT)
SIZES = {f"{hidden} hidden": Hyperparameters(hidden) for hidden in (150, 75, 30, 15, 8, 5, 3, 2, 1)}
# These stand for the paper's "more than one learning task": members that stall early, or are slow to start.
UNSTEADY = {f"momentum {momentum}": Hyperparameters(momentum=momentum) for momentum in (0.8, 0.9, 0.95, 0.99)}
SLOW = {f"learning rate {rate}": Hyperparameters(learning_rate=rate) for rate in (0.005, 0.02, 0.1)}
RECIPES = SIZES | UNSTEADY | SLOW
USUAL_NAME = f"{USUAL.hidden} hidden"
MONOPOLY, _WATCHED_INPUTS = 0.99, 256


@dataclass(frozen=True)
class SynergyBlock(RunBlock):
    """Those runs, taught by one of RECIPES."""

    recipe: str


def advantage(settings: PaperConfig, task: SynergyBlock) -> Arrays:
    """The members' mean error beside the error of their average."""
    recipe, found = RECIPES[task.recipe], []
    trial = ClusterRuns(settings, task.first_run, TAUGHT, recipe)
    for passes in PASSES:
        trial.teach(passes)
        members, cluster = trial.networks.outputs(trial.x), trial.networks.judged(trial.x)
        member_error, error = trial.error(members).mean(axis=1), trial.error(cluster)
        found.append(
            {
                "run": trial.runs,
                "hidden": recipe.hidden,
                "passes": passes,
                "member_error": member_error,
                "error": error,
                "advantage": member_error / error,
                "absolute_advantage": trial.error(members, 1).mean(axis=1) / trial.error(cluster, 1),
            }
        )
    return columns(found)


def generalisation(settings: PaperConfig, task: RunBlock) -> Arrays:
    """Accuracy outside the spheres, where nothing was taught."""
    trial = ClusterRuns(settings, task.first_run, TAUGHT)
    trial.teach(TAUGHT)
    points, labels = scored_points(settings.seed, inside=False)
    return {
        "run": trial.runs,
        "single": accuracy(trial.networks.outputs(points), labels).mean(axis=1),
        "cluster": accuracy(trial.networks.judged(points), labels),
    }


def weight_rule(settings: PaperConfig, task: RunBlock) -> Arrays:
    """How many inputs the printed rule takes to give one healthy member all the say, and whether the best."""
    trial = ClusterRuns(settings, task.first_run, TAUGHT + _WATCHED_INPUTS // PASS)
    trial.teach(TAUGHT)
    trial.networks.judge, largest = "printed", []
    for inputs in range(1, _WATCHED_INPUTS + 1):
        trial.serve(TAUGHT + inputs / PASS, feedback="none")
        largest.append(trial.networks.judge_weights().max(axis=1))
    taken = np.array(largest) >= MONOPOLY
    best = trial.error(trial.networks.outputs(trial.x)).argmin(axis=1)
    return {
        "run": trial.runs,
        "inputs": np.where(taken.any(axis=0), taken.argmax(axis=0) + 1, np.inf),
        "chose_best": trial.networks.judge_weights().argmax(axis=1) == best,
    }


def measure(pool: Pool[PaperConfig], settings: PaperConfig) -> dict[str, pd.DataFrame]:
    """Every run of these experiments."""
    lessons = [SynergyBlock(first, recipe) for recipe in RECIPES for first in blocks(settings)]
    usual = [RunBlock(first) for first in blocks(settings)]
    return {
        "advantage": tabulated(pool, advantage, lessons, "Cluster advantage"),
        "generalisation": tabulated(pool, generalisation, usual, "Generalisation"),
        "weight_rule": tabulated(pool, weight_rule, usual, "The printed weight rule"),
    }
