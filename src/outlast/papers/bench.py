"""What both papers' experiments run on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import nn

from outlast.errors import require_between, require_count
from outlast.jobs.jobs import Arrays, Pool
from outlast.kernel.logistic import Logistic
from outlast.kernel.networks import Networks
from outlast.tasks.classification import Classification


@dataclass(frozen=True)
class PaperConfig:
    """Each experiment is repeated `runs` times, on sigmoids of this `steepness`."""

    runs: int
    seed: int = 0
    steepness: float = 1.0

    def __post_init__(self) -> None:
        require_count("runs", self.runs, low=8)  # Fewer give a median no interval worth the name.
        require_count("seed", self.seed, low=0)
        require_between("steepness", self.steepness, 0.1, 10)


def perceptron(layers: Sequence[int], steepness: float) -> nn.Sequential:
    """The shape of a sigmoid network. `Networks.random` gives it weights."""
    with torch.random.fork_rng(devices=()):
        pairs = [(nn.Linear(*sizes), Logistic(steepness)) for sizes in pairwise(layers)]
    return nn.Sequential(*(module for pair in pairs for module in pair))


def with_kernel_compiled(settings: PaperConfig) -> PaperConfig:
    """Compile before any task starts, so that the other workers find it in the cache."""
    Networks.random(perceptron((1, 1), 1), runs=16).judged([[0]])
    return settings


def accuracy(outputs: NDArray[np.float32], labels: NDArray[np.int64]) -> NDArray[np.float64]:
    """The percentage of rows classified rightly, for outputs [..., rows, classes]."""
    return np.asarray(100 * (Classification().answers(torch.from_numpy(outputs)).numpy() == labels).mean(-1))


def columns(rows: Sequence[Mapping[str, Any]]) -> Arrays:
    """One table from several, in each of which single values stand for whole columns."""
    filled = [dict(zip(row, np.broadcast_arrays(*row.values()), strict=True)) for row in rows]
    return {name: np.concatenate([row[name] for row in filled]) for name in rows[0]}


def tabulated(
    pool: Pool[PaperConfig],
    experiment: Callable[[PaperConfig, Any], Arrays],
    tasks: Sequence[Any],
    label: str,
) -> pd.DataFrame:
    """The rows that `experiment` gives for all the tasks, each behind its task's fields."""
    results = zip(tasks, pool.map(experiment, tasks, label), strict=True)
    return pd.DataFrame(columns([asdict(task) | result for task, result in results]))
