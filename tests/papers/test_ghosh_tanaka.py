import copy
import math

import numpy as np
import pytest
import torch

import outlast
from outlast.kernel.networks import Networks
from outlast.papers.bench import PaperConfig
from outlast.papers.ghosh_tanaka import analysis, experiments
from outlast.papers.ghosh_tanaka.clock import Clock
from outlast.papers.ghosh_tanaka.experiments import MIN_MAX, OTHER_DAMAGE, RAW, TABLES, IrisRuns, TableRow
from outlast.papers.ghosh_tanaka.printed import ARMS
from outlast.papers.reproduce import reproduce

FEW = PaperConfig(runs=32)


@pytest.fixture(scope="module")
def result():
    return reproduce("ghosh-tanaka", runs=64, jobs=outlast.Jobs(1))


@pytest.fixture
def worn(monkeypatch):
    """The schedules that networks are given, in order."""
    seen, wear = [], Networks.wear
    monkeypatch.setattr(
        Networks, "wear", lambda self, schedules: (seen.append(schedules), wear(self, schedules))
    )
    return seen


def agrees(value, high, reference, margin):
    """Within four standard errors of a separate implementation's figure, given both 95% margins."""
    return abs(value - reference) < 2 * math.hypot(high - value, margin)


def links(schedule):
    return set(schedule.to_frame()[["tensor", "index"]].itertuples(index=False))


def test_the_tables_agree_with_a_separate_implementation(result):
    references = [(95.2, 0.3), (92.5, 0.5), (88.4, 0.6), (75.5, 0.9), (62.3, 1.0)]
    for arm, reference in zip(ARMS, references, strict=True):
        assert agrees(result.means[arm].value, result.means[arm].high, *reference), arm


@pytest.mark.parametrize(
    ("study", "place", "reference"),
    [
        ("studies", ("none", "usual"), (95.9, 0.1)),
        ("studies", ("2 links", "learning"), (95.5, 0.1)),
        ("studies", ("4 links", "learning"), (94.5, 0.2)),
        ("studies", ("2 links", "testing"), (82.5, 0.5)),
        ("studies", ("4 links", "testing"), (71.2, 0.6)),
        ("fresh_failures", (2, "plain"), (82.5, 0.3)),
        ("fresh_failures", (4, "plain"), (71.1, 0.3)),
        ("fresh_failures", (2, "paper"), (79.3, 0.3)),
        ("fresh_failures", (4, "paper"), (62.2, 0.3)),
        ("fresh_failures", (2, "resampled"), (91.3, 0.3)),
        ("fresh_failures", (4, "resampled"), (85.9, 0.3)),
    ],
)
def test_scaled_inputs_agree_with_a_separate_implementation(result, study, place, reference):
    row = result.studies()[study].loc[(MIN_MAX, *place)]
    assert agrees(row["accuracy"], row["accuracy_high"], *reference)


def test_the_printed_tables_have_their_means(result):
    assert list(result.to_dict()["paper_means"].values()) == pytest.approx(
        [96.6, 93.7, 85, 72.3, 53.8], abs=0.06
    )


def test_answers_follow_the_runs(result):
    assert {topic: finding.answer for topic, finding in result.findings.items()} == {
        "learning_against_testing": "yes",
        "small_loss": "partly",
        "tables": "yes",
        "sampling": "no",
        "other_damage": "yes",
        "settings": "yes",
        "fresh_failures": "no",
    }
    swapped = analysis.findings(
        result.runs["damaged"].replace({"arm": {"learning": "testing", "testing": "learning"}}),
        result.runs["fresh"].replace({"training": {"paper": "resampled", "resampled": "paper"}}),
    )
    topics = [
        "learning_against_testing",
        "small_loss",
        "tables",
        "other_damage",
        "settings",
        "fresh_failures",
    ]
    assert [swapped[topic].answer for topic in topics] == ["no"] * 5 + ["yes"]


def test_a_cell_is_summarised_from_its_own_runs(result):
    runs = result.runs["damaged"].query("study == @TABLES and table == 3 and training_percent == 20")
    own = runs.query("arm == 'testing' and damage == '4 links'")["accuracy"]
    cell = result.summary().loc[3, 20, "testing_4"]
    assert (len(own), cell["paper"]) == (64, 33)
    assert (cell["accuracy"], cell["deviation"]) == pytest.approx((own.mean(), own.std()))
    assert cell["paper_percentile"] == pytest.approx(50 * ((own < 33).mean() + (own < 33.9).mean()))


def test_free_running_failures_are_poisson(result):
    runs = result.runs["damaged"].query("damage == 'Poisson, 2 links expected' and arm == 'learning'")
    assert runs["failures"].mean() == pytest.approx(2, abs=0.3)
    assert (runs["failures"] == 2).mean() == pytest.approx(2 * math.exp(-2), abs=0.1)


def test_both_arms_lose_the_same_components_and_never_an_output_node(worn):
    experiments.learning_against_testing(FEW, TableRow(OTHER_DAMAGE, 1, 10))
    assert len(worn) == 16
    assert worn[0::2] == worn[1::2]
    nodes = (
        sum((each for schedules in worn for each in schedules), worn[0][0]).to_frame().query("site == 'node'")
    )
    assert set(zip(nodes["tensor"], nodes["index"], strict=True)) == {("0.weight", node) for node in range(3)}


def test_fresh_failures_spare_the_links_that_are_dead_already(worn):
    experiments.fresh_failures(FEW, TableRow(RAW, 1, 10))
    lasting, *fresh = worn[4:]
    assert fresh == [fresh[0]] * 3
    assert [len(links(old) | links(new)) for old, new in zip(lasting, fresh[0], strict=True)] == [8] * 8


def test_training_sets_are_stratified_and_differ():
    trial = IrisRuns(FEW, TableRow(TABLES, 1, 20))
    assert {tuple(np.bincount(trial.labels[np.unique(rows)])) for rows in trial.chosen} == {(10, 10, 10)}
    assert len({frozenset(rows) for rows in trial.chosen}) == FEW.runs


@pytest.mark.parametrize("steepness", [1, 0.25])
def test_scores_are_those_of_the_damaged_module(steepness):
    trial = IrisRuns(PaperConfig(16, steepness=steepness), TableRow(TABLES, 2, 10))
    networks, schedules = trial.trained(), trial.schedules(experiments.dead_links(4))
    models, expected = [copy.deepcopy(trial.model) for _ in schedules], []
    networks.store(models)
    for model, schedule in zip(models, schedules, strict=True):
        with outlast.damage(model, schedule) as damaged:
            damaged.advance(trial.steps)
            hidden = torch.sigmoid(steepness * model[0](torch.from_numpy(trial.x)))
            expected.append(100 * np.mean(model[2](hidden).argmax(1).numpy() == trial.labels))
    assert trial.score(networks, schedules)["accuracy"] == pytest.approx(expected)


def test_the_clock_follows_equations_23_to_28():
    clock = Clock(seconds=90, iterations=300, layers=(7, 10, 6, 2))
    per_node = (90 / 300) / (10 + 6 + 2)
    assert clock.parallel_seconds == pytest.approx(3 * per_node * 300)
    assert clock.rate(5) == pytest.approx(5 / 15)
    assert clock.poisson(clock.rate(5)).expected(components=100, horizon=300) == pytest.approx(5)


@pytest.mark.parametrize("arguments", [(0, 10, (4, 3)), (1, 0, (4, 3)), (1, 10, (4,)), (1, 10, (4, 0))])
def test_an_impossible_clock_is_refused(arguments):
    with pytest.raises(outlast.InputError):
        Clock(*arguments)
