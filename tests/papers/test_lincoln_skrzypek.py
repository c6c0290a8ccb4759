import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import outlast
from outlast.files.embedded import CENTRES
from outlast.papers.bench import PaperConfig
from outlast.papers.lincoln_skrzypek import analysis, drift, tolerance
from outlast.papers.lincoln_skrzypek.trial import PASS, TAUGHT, ClusterRuns, scored_points
from outlast.papers.reproduce import reproduce

FEW = PaperConfig(runs=16)

# Reference figures come from a separate implementation. Small errors are good to about a quarter.
CLOSE = 0.25


@pytest.fixture(scope="module")
def result():
    return reproduce("lincoln-skrzypek", runs=FEW.runs, jobs=outlast.Jobs(1))


@pytest.fixture(scope="module")
def studies(result):
    return result.studies()


@pytest.mark.slow
def test_the_advantage_needs_badly_trained_members_and_squared_error(studies):
    gains = studies["advantage"]["advantage"].unstack("passes")
    assert gains.loc["15 hidden"].tolist() == pytest.approx([1.03, 1.03], abs=0.015)
    assert gains.loc["momentum 0.9"].tolist() == pytest.approx([2.0, 2.7], rel=CLOSE)
    assert studies["advantage"]["absolute_advantage"].to_numpy() == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
def test_error_against_hidden_size(studies):
    expected = {2: 67, 3: 12.3, 8: 6.4, 15: 5.3, 30: 5.6, 75: 7.8, 150: 14.1}
    errors = studies["advantage"]["member_error"]
    assert {size: errors[256, f"{size} hidden"] for size in expected} == pytest.approx(expected, rel=CLOSE)


@pytest.mark.slow
def test_generalisation(studies):
    assert studies["generalisation"]["accuracy"].tolist() == pytest.approx([94.1, 94.6], abs=0.8)


@pytest.mark.parametrize(
    ("scheme", "passes"),
    [
        ("single network", 6300),
        ("average, no feedback", 11_900),
        ("average, feedback", 7800),
        ("median, sharpened feedback", 22_500),
        ("true teacher", 27_800),
    ],
)
def test_lives(result, scheme, passes):
    life = result.summary().loc[scheme]
    assert life["mean_life"] == pytest.approx(passes, abs=2000)
    assert not life["survivors"]


def test_feedback_helps_early(result):
    early = result.runs["tolerance"].query("passes == 2000").groupby("scheme")["error"]
    helped, alone = (early.get_group(each).to_numpy() for each in (analysis.FEEDBACK, analysis.NO_FEEDBACK))
    assert stats.ttest_rel(helped, alone, alternative="less").pvalue < 0.01
    # Only some six links have died by then, so a few runs sway the means.
    assert min(stats.ttest_1samp(helped, 2.8).pvalue, stats.ttest_1samp(alone, 4.4).pvalue) > 0.01


@pytest.mark.slow
def test_feedback_drifts_if_teaching_was_short(studies):
    errors = studies["drift"]["error"][False]
    ends = [errors[taught, passes] for taught in (64, 1024) for passes in (0, 20_000)]
    assert ends == pytest.approx([24.7, 69, 1.38, 1.15], rel=CLOSE)


@pytest.mark.slow
def test_untaught_members_agree_on_nearly_nothing(studies):
    start, soon = (studies["self_organisation"].loc[passes] for passes in (0, 50))
    assert soon["between_members"] < start["between_members"] / 25
    assert soon["between_inputs"] < 0.02
    assert soon["accuracy_low"] < 100 / 8 < soon["accuracy_high"]


def test_the_printed_rule_gives_one_member_all_the_say(result):
    assert result.runs["weight_rule"]["inputs"].median() == pytest.approx(7, abs=2)
    assert result.runs["weight_rule"]["chose_best"].mean() < 0.5


def test_answers_follow_the_runs(result):
    answers = {topic: finding.answer for topic, finding in result.findings.items()}
    expected = dict.fromkeys(
        ["hidden_size", "equal_size", "generalisation", "drift", "self_organisation"], "yes"
    )
    expected |= dict.fromkeys(["advantage", "feedback", "drift_model"], "partly")
    expected |= dict.fromkeys(["weight_rule", "spares"], "no")
    assert expected.items() <= answers.items()
    swap = {"average, feedback": "true teacher", "true teacher": "average, feedback"}
    taught = analysis.findings(result.runs | {"lives": result.runs["lives"].replace({"scheme": swap})})
    assert [taught[topic].answer for topic in ("tolerance", "feedback", "spares")] == ["yes", "yes", "partly"]


def test_every_figure_is_saved(result, tmp_path):
    result.save(tmp_path)
    assert sorted(file.name[:8] for file in tmp_path.glob("figure_*.png")) == [f"figure_{n}" for n in "2345"]
    saved = json.loads((tmp_path / "result.json").read_text())
    assert saved["tables"]["summary"][0]["life"] == result.summary().loc["single network", "life"]


def test_lives_are_those_of_damaged_modules(result):
    trial = ClusterRuns(FEW, 0, TAUGHT)
    trial.teach(TAUGHT)
    models = [copy.deepcopy(trial.model) for _ in trial.runs]
    trial.networks.store(models)
    members, schedule, scores = models[3], trial.fail(tolerance.HORIZON)[3], []
    x, times = torch.from_numpy(trial.x), np.arange(0, tolerance.HORIZON, tolerance.STEP)
    with outlast.damage(members, schedule) as damaged, torch.no_grad():
        for passes in times:
            damaged.advance(passes * PASS)
            outputs = [member(x).numpy() for member in members]
            scores.append([np.mean(each.argmax(1) == trial.labels) for each in (*outputs, sum(outputs))])
    *alone, together = times[(np.array(scores) < 0.95).argmax(axis=0)] - tolerance.STEP / 2
    lives = result.runs["lives"].query("run == 3").set_index("scheme")["life"]
    found = lives[[tolerance.SINGLE, tolerance.HOT_SPARES, analysis.NO_FEEDBACK]].tolist()
    assert found == pytest.approx([alone[0], max(alone), together], abs=tolerance.STEP / 2)
    assert lives[tolerance.COLD_SPARES] == pytest.approx(sum(alone), abs=5 * tolerance.STEP / 2)


def test_copies_start_as_the_single_network(result):
    start = result.runs["tolerance"].query("passes == 0").pivot_table("error", "run", "scheme")
    assert start["3 copies, voted"].equals(start[tolerance.SINGLE])
    assert not start[analysis.NO_FEEDBACK].equals(start[tolerance.SINGLE])


@pytest.mark.parametrize(("members", "inputs_per_failure"), [(5, 350), (1, 1750)])
def test_every_scheme_has_the_same_rate_per_link(members, inputs_per_failure):
    trial = ClusterRuns(FEW, 0, 1)
    failures = sum(map(len, trial.fail(20_000, trial.model[:members])))
    assert FEW.runs * 20_000 * PASS / failures == pytest.approx(inputs_per_failure, rel=0.08)


def test_points_lie_inside_or_outside_the_spheres():
    (inner, labels), (outer, nearest) = (scored_points(0, inside=inside) for inside in (True, False))
    assert len(inner) / (len(inner) + len(outer)) == pytest.approx(np.pi / 6, abs=0.01)
    assert np.linalg.norm(inner - CENTRES[labels], axis=1).max() <= 1
    assert np.linalg.norm(outer - CENTRES[nearest], axis=1).min() > 1
    assert np.array_equal(np.sign(outer), CENTRES[nearest])


def test_the_drift_model_is_found_where_it_holds():
    rng, rows = np.random.default_rng(0), []
    for run in range(3):
        error = rng.uniform(0, 100)
        for passes in range(0, drift.ALONE + 1, drift.STEP):
            rows.append((False, 64, run, passes, error, mistake := rng.uniform(0, 50)))
            error += 0.3 * (mistake - 20)
    names = ["links_fail", "teacher_passes", "run", "passes", "member_error", "mistake"]
    assert drift.drift_model(pd.DataFrame(rows, columns=names)).to_numpy() == pytest.approx(
        np.array([[0.3, 20, 1]] * 2)
    )
