"""Clusters of five networks on the eight spheres."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import nn
from torch.quasirandom import SobolEngine

from outlast.faults.kinds import Dead
from outlast.faults.schedule import Schedule
from outlast.faults.timing import Poisson
from outlast.faults.wear import Wear
from outlast.files.embedded import CENTRES, Examples, spheres
from outlast.kernel.networks import Networks
from outlast.kernel.patterns import Patterns
from outlast.kernel.settings import Learning
from outlast.papers.bench import PaperConfig, perceptron

MEMBERS, PASS, TAUGHT = 5, len(CENTRES), 1024
INPUTS_PER_FAILURE = 350
_RUNS_IN_BLOCK = 16  # As many as the kernel computes at once.
_TEST_POINTS = 4096  # About half lie inside the spheres.
_TARGETS = np.eye(PASS, dtype=np.float32)


@dataclass(frozen=True)
class Hyperparameters:
    """How the members are built and taught. The paper gives only the hidden size."""

    hidden: int = 15
    learning_rate: float = 0.5
    momentum: float = 0.5


USUAL = Hyperparameters()


@dataclass(frozen=True)
class RunBlock:
    """The runs from `first_run` on."""

    first_run: int


def blocks(settings: PaperConfig) -> range:
    """The first run of each block."""
    return range(0, settings.runs, _RUNS_IN_BLOCK)


def scored_points(seed: int, *, inside: bool) -> Examples:
    """Points in the spheres, or in the rest of the cube around them, labelled by the nearest centre.

    All runs share them, so they are spread evenly: more runs cannot average their sampling error away.
    """
    points = 4 * SobolEngine(CENTRES.shape[1], scramble=True, seed=seed).draw(_TEST_POINTS).numpy() - 2
    distances = np.linalg.norm(points[:, None] - CENTRES, axis=-1)
    wanted = (distances.min(axis=1) <= 1) == inside
    return points[wanted], distances[wanted].argmin(axis=1)


class ClusterRuns:
    """A block of runs, with points for so many `passes`. Every experiment meets the same points and links."""

    def __init__(
        self, settings: PaperConfig, first_run: int, passes: int, recipe: Hyperparameters = USUAL
    ) -> None:
        self.runs = np.arange(first_run, min(first_run + _RUNS_IN_BLOCK, settings.runs))
        weights, lessons, stream, self._failures = np.random.default_rng((settings.seed, first_run)).spawn(4)
        self.model = nn.ModuleList(
            perceptron((CENTRES.shape[1], recipe.hidden, PASS), settings.steepness) for _ in range(MEMBERS)
        )
        self.networks = Networks.random(self.model, len(self.runs), seed=weights)
        self.x, self.labels = scored_points(settings.seed, inside=True)
        self._recipe = recipe

        # Runs follow one another along a single stream, so none meets a point twice or shares its lessons.
        early, late = spheres(TAUGHT * len(self.runs), lessons), spheres(passes, stream)
        points, labels = np.concatenate([early[0], late[0]]), np.concatenate([early[1], late[1]])
        order = np.arange(passes * PASS) + TAUGHT * PASS * np.arange(len(self.runs))[:, None]
        self._labelled = Patterns(points, _TARGETS[labels], order)
        self._unlabelled = Patterns(points, None, order)

    def teach(self, until: int) -> None:
        """Train on true targets until this pass."""
        learning = Learning(self._recipe.learning_rate, self._recipe.momentum)
        self.networks.present(self._labelled, until * PASS, learning)

    def serve(self, until: float, feedback: str) -> None:
        """Answer inputs with no teacher until this pass."""
        learning = Learning(self._recipe.learning_rate, self._recipe.momentum, feedback=feedback)
        self.networks.present(self._unlabelled, round(until * PASS), learning)

    def fail(self, passes: int, hardware: nn.Module | None = None) -> list[Schedule]:
        """Let links die from now on: in the cluster, or at the same rate per link in other `hardware`."""
        hardware = self.model if hardware is None else hardware
        wear = Wear(Dead(), "links", Poisson(1 / INPUTS_PER_FAILURE)).at_rate_of(self.model, hardware)
        groups = wear.groups(hardware)
        schedules = [wear.draw(groups, passes * PASS, self._failures) for _ in self.runs]
        self.networks.wear(schedules)
        return schedules

    def error(self, outputs: NDArray[np.float32], power: int = 2) -> NDArray[np.float64]:
        """1,000 times the mean error per output, squared by default, of outputs on the test points."""
        gaps = np.abs(outputs - _TARGETS[self.labels])
        return np.asarray(1000 * (gaps**power).mean(axis=(-2, -1)), float)
