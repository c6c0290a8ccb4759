"""Training a 4-3-3 network on Iris while its components fail."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from outlast.faults.kinds import Dead, Weakened
from outlast.faults.schedule import Schedule
from outlast.faults.timing import Exactly
from outlast.faults.wear import Wear
from outlast.files.embedded import iris
from outlast.jobs.jobs import Arrays, Pool
from outlast.kernel.networks import Networks
from outlast.kernel.patterns import Patterns, Shuffled
from outlast.kernel.settings import Learning
from outlast.papers.bench import PaperConfig, accuracy, columns, perceptron, tabulated
from outlast.papers.ghosh_tanaka.clock import Clock
from outlast.papers.ghosh_tanaka.printed import ACCURACY, RULES

LAYERS, EPOCHS, FAILURES = (4, 3, 3), 1000, (2, 4)
SECONDS = 3600  # The paper gives no training time. Any value gives the same failures.
TABLES, OTHER_DAMAGE, RAW, MIN_MAX = "the tables", "other damage", "raw inputs", "min-max inputs"
STEEPER = {"half the steepness": 0.5, "twice the steepness": 2.0}


@dataclass(frozen=True)
class TableRow:
    """A row of one of the paper's tables, as it stands or as a further `study` changes it."""

    study: str
    table: int
    training_percent: int


class IrisRuns:
    """The runs of one row. Each has its own training set, first weights and order, the same in every arm."""

    def __init__(self, settings: PaperConfig, row: TableRow) -> None:
        self.rng = np.random.default_rng((settings.seed, row.table, row.training_percent))
        self.model = perceptron(LAYERS, settings.steepness * STEEPER.get(row.study, 1))
        self.learning = Learning(*RULES[row.table])
        self.x, self.labels = iris()
        if row.study == MIN_MAX:
            self.x = (self.x - self.x.min(axis=0)) / np.ptp(self.x, axis=0)

        runs = settings.runs if row.study == TABLES else runs_in_further_studies(settings)
        self.runs = np.arange(runs)
        by_class = np.argsort(self.labels, kind="stable").reshape(LAYERS[-1], -1)
        shuffled = self.rng.permuted(np.tile(by_class, (runs, 1, 1)), axis=-1)
        self.chosen = shuffled[..., : by_class.shape[1] * row.training_percent // 100].reshape(runs, -1)
        count, rows = self.chosen.shape[1], self.chosen.ravel()
        self.seeds, self.steps = self.rng.integers(2**62, size=runs).tolist(), EPOCHS * count
        order = Shuffled(count, self.seeds, firsts=count * self.runs)
        self.patterns = Patterns(self.x[rows], np.eye(LAYERS[-1])[self.labels[rows]], order)
        self.untrained = Networks.random(self.model, runs, seed=self.rng)

    def schedules(self, *wears: Wear) -> list[Schedule]:
        """For each run, the failures of all these wears together."""
        grouped = [(wear, wear.groups(self.model)) for wear in wears]
        return [
            Schedule.join([wear.draw(groups, self.steps, self.rng) for wear, groups in grouped])
            for _ in self.runs
        ]

    def trained(self, schedules: Sequence[Schedule] = (), resampled: Wear | None = None) -> Networks:
        """Networks that learnt while these failures arrived, or under new ones for every pattern."""
        networks = self.untrained.copy()
        if schedules:
            networks.wear(schedules)
        if resampled:
            networks.resample(resampled, self.seeds)
        networks.present(self.patterns, self.steps, self.learning)
        if resampled:
            networks.resample(None)
        return networks

    def score(self, networks: Networks, schedules: Sequence[Schedule] = ()) -> Arrays:
        """Each run's accuracy on all 150 irises, after any further failures."""
        if schedules:
            networks = networks.copy()
            networks.wear(schedules)
            networks.advance()
        return {"run": self.runs, "accuracy": accuracy(networks.judged(self.x), self.labels)}


def runs_in_further_studies(settings: PaperConfig) -> int:
    """Only their means over the twelve rows are wanted, so a quarter of the runs will do."""
    return settings.runs // 4


def dead_links(count: int) -> Wear:
    """The damage of the paper's tables."""
    return Wear(Dead(), "links", Exactly(count))


def dead_hidden_nodes(count: int) -> Wear:
    """Input and output nodes are spared: as the paper says, nothing could stand in for them."""
    return Wear(Dead(), "nodes", Exactly(count), match="0.weight")


def other_damages(steps: int) -> dict[str, list[Wear]]:
    """The paper's other way of sampling, and the studies that it only suggests."""
    clock, node = Clock(SECONDS, steps, LAYERS), dead_hidden_nodes(1)
    return {
        **{
            f"Poisson, {n} links expected": [Wear(Dead(), when=clock.poisson(clock.rate(n)))]
            for n in FAILURES
        },
        **{f"{n} of 3 hidden nodes": [dead_hidden_nodes(n)] for n in (1, 2)},
        **{f"{n} links and a hidden node": [dead_links(n), node] for n in FAILURES},
        **{f"{n} links at half strength": [Wear(Weakened(0.5), when=Exactly(n))] for n in FAILURES},
    }


def learning_against_testing(settings: PaperConfig, row: TableRow) -> Arrays:
    """The same components fail while one network learns, and after its twin has learnt."""
    trial = IrisRuns(settings, row)
    links = {f"{n} links": [dead_links(n)] for n in FAILURES}
    damages = other_damages(trial.steps) if row.study == OTHER_DAMAGE else links
    usual = trial.trained()
    found = [{"damage": "none", "failures": 0, "arm": "usual", **trial.score(usual)}]
    for name, wears in damages.items():
        schedules = trial.schedules(*wears)
        damage = {"damage": name, "failures": [len(schedule) for schedule in schedules]}
        found.append({**damage, "arm": "learning", **trial.score(trial.trained(schedules))})
        found.append({**damage, "arm": "testing", **trial.score(usual, schedules)})
    return columns(found)


def fresh_failures(settings: PaperConfig, row: TableRow) -> Arrays:
    """The test that the paper omits: after each kind of training, links fail that had not failed before."""
    trial, found = IrisRuns(settings, row), []
    plain = trial.trained()
    for count in FAILURES:
        # Random halves of one sample have no link in common, and each has uniform times.
        both = [each[trial.rng.permutation(len(each))] for each in trial.schedules(dead_links(2 * count))]
        lasting, fresh = [each[:count] for each in both], [each[count:] for each in both]
        trained = {
            "plain": plain,
            "paper": trial.trained(lasting),
            "resampled": trial.trained(resampled=dead_links(count)),
        }
        found += [
            {"links": count, "training": name, "before": trial.score(networks)["accuracy"]}
            | trial.score(networks, fresh)
            for name, networks in trained.items()
        ]
    return columns(found)


def measure(pool: Pool[PaperConfig], settings: PaperConfig) -> dict[str, pd.DataFrame]:
    """Every run of every experiment."""
    compared = [
        TableRow(study, *place) for study in (TABLES, OTHER_DAMAGE, MIN_MAX, *STEEPER) for place in ACCURACY
    ]
    afterwards = [TableRow(study, *place) for study in (RAW, MIN_MAX) for place in ACCURACY]
    return {
        "damaged": tabulated(pool, learning_against_testing, compared, "Learning against testing"),
        "fresh": tabulated(pool, fresh_failures, afterwards, "Fresh failures"),
    }
