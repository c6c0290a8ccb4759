import json
import math

import numpy as np
import pytest
import torch
import typer
from missions.flown import BURSTS, EVERY, HOURS, RATES, X, Y, counted, flown, network
from scipy.stats import binom
from typer.testing import CliRunner

import outlast
from outlast import InputError, Requirement, Strategy, Upsets
from outlast.cli.mission import mission as command
from outlast.hardening.memory import stores_of
from outlast.missions.exposure import Exposure
from outlast.missions.leaks import Leaks
from outlast.stats.estimate import Estimate

SETTINGS = {"hours": HOURS, "every": EVERY, "samples": 32, "jobs": outlast.Jobs(1)}


def run(upsets, strategies, data=(X, Y), model=None, **changes):
    return outlast.mission(model or network(), data, upsets, strategies=strategies, **SETTINGS | changes)


@pytest.mark.parametrize("strategy", RATES)
def test_counted_figures_are_those_of_whole_missions(strategy):
    upsets, verdict = counted(strategy, BURSTS, samples=256)
    for name, each in flown(verdict.model, strategy, upsets, 16).items():
        figure, error = getattr(verdict, name), 2.5 * each.std() / len(each) ** 0.5
        assert figure.low - error <= each.mean() <= figure.high + error, name
    assert (verdict.wrong_per_million.low > 0) == (strategy != "checksum+reload")


@pytest.mark.parametrize("density", [1e-9, 1e-5, 1e-3])
def test_pairs_in_a_word_are_counted_as_poisson_gives_them(density):
    coded = run(Upsets(0), "secded")["secded"].model
    leaks = Leaks(coded, outlast.Burst(1), density, np.random.default_rng(0))
    mean = (32 + 7) * density
    pairs = sum(each.numel() for each in network().parameters()) * (mean**2 / 2 - mean**3 / 3)
    assert leaks.expected(np.array([density])).sum() == pytest.approx(pairs, rel=0.03)
    assert leaks.stops_single_upsets


@pytest.mark.parametrize("sizes", [{1: 1}, BURSTS])
def test_every_drawn_pattern_gets_through_the_code(sizes):
    coded, rng = run(Upsets(0), "secded")["secded"].model, np.random.default_rng(0)
    leaks = Leaks(coded, outlast.Burst(sizes), 0, rng)
    (expected,) = leaks.expected(np.array([1e-6]))
    cells = leaks.draw(rng.multinomial(1, expected / expected.sum(), 60), rng)
    found = []
    for owner in range(60):
        own = outlast.Schedule(cells[cells["injection"] == owner], [group.name for group in leaks.groups])
        with outlast.damage(coded, own):
            found.append((len(own), sum(store.errors()[1] for store in stores_of(coded))))
    flips, lost = np.array(found).T
    assert flips.min() >= 2
    assert (lost > 0).mean() > 0.75  # Two upsets may undo each other, and three flips pass for one.


@pytest.mark.parametrize(("size", "gets_through"), [(2, False), (6, False), (7, True)])
def test_a_burst_is_counted_if_the_code_cannot_correct_it(size, gets_through):
    coded = run(Upsets(0), "dec", model=torch.nn.Linear(4, 600, bias=False), data=X)["dec"].model
    leaks = Leaks(coded, outlast.Burst(size), 0, np.random.default_rng(0))
    assert leaks.stops_single_upsets != gets_through


def test_steered_states_weigh_as_much_as_plain_ones():
    leaks = Leaks(network(), outlast.Burst(1), 0, np.random.default_rng(0))
    suspicion = leaks.weighed({("bias", 32): np.eye(32)[30]})
    look = Exposure(leaks, suspicion, 3, 2, True, False, 1e-3, 1, 1).looks()[1]
    states, weights = look.states(2000, np.random.default_rng(0))
    cells = [state.failures[state.failures["bit"] == 30]["tensor"] for state in states]
    biases = [
        {states[0].names[k].split(".")[1] for k in own if "bias" in states[0].names[k]} for own in cells
    ]
    is_rare = np.array(list(map(len, biases))) >= 2
    assert is_rare.mean() > 0.3
    assert look.chance * np.average(is_rare, weights=weights) == pytest.approx(
        binom.sf(1, 3, -math.expm1(-9e-3)), rel=0.1
    )


@pytest.mark.parametrize(("interleave", "share"), [(1, 0.1), (2, 0)])
def test_interleaving_stops_the_bursts_that_a_code_lets_through(interleave, share):
    coded = run(Upsets(0), "secded")["secded"].model
    leaks = Leaks(coded, outlast.Burst({1: 0.9, 2: 0.1}, interleave), 0, np.random.default_rng(0))
    assert leaks.expected(np.array([1e-12])).sum() / 1e-12 / leaks.bits == pytest.approx(share, abs=0.012)


def test_single_upsets_are_those_of_an_exhaustive_count():
    exact = outlast.assess(network(), X[:20], exhaustive=True, jobs=outlast.Jobs(1)).sdc.value
    result = run(Upsets(1e-6), ["single", "secded", "tmr", "guard-weights"], X[:20], samples=128)
    harmful, bits = result["single"].parts["harmful"]["all"], outlast.inventory(network()).bits.sum()
    assert harmful.low < exact < harmful.high
    assert result["single"].silent_fit.value == pytest.approx(harmful.value * bits * 1e-6 * 1e9 / 24)
    assert [result[name].coverage.value for name in ("single", "secded", "tmr")] == [0, 1, 1]
    assert 0 < result["guard-weights"].coverage.low < result["guard-weights"].coverage.high < 1


def test_the_longest_interval_meets_the_requirement_and_a_far_longer_one_does_not():
    upsets, settings = Upsets(1e-3), {"require": Requirement(wrong_per_million=200), "samples": 128}
    verdict = run(upsets, "reload", **settings)["reload"]
    assert verdict.meets is False
    harm = outlast.assess(network(), X, exhaustive=True, jobs=outlast.Jobs(1)).sdc.value
    # On average half an interval's upsets are in force.
    limit = 200e-6 / (harm * outlast.inventory(network()).bits.sum() * 1e-3 / 24 / 2)
    assert limit / 10 < verdict.longest_interval < limit


def test_faults_in_computation_add_wrong_answers_that_a_vote_hides():
    harm = outlast.assess(network(), X, on="activations", exhaustive=True, jobs=outlast.Jobs(1)).sdc.value
    result = run(Upsets(0, per_inference=1e-3), ["single", "tmr"])
    assert result["single"].wrong_per_million.low < 1e3 * harm < result["single"].wrong_per_million.high
    assert result["tmr"].wrong_per_million.high < 0.1


@pytest.mark.parametrize("task", [outlast.Classification(), outlast.Regression(tolerance=1.0)], ids=str)
def test_a_glimpse_of_the_rows_gives_the_figures_of_all(task):
    many = X.repeat(4, 1)
    few, glimpsed = (run(Upsets(3e-4), "single", x, task=task, samples=256)["single"] for x in (X, many))
    assert 0.1 < few.survival.value < 0.95
    assert abs(few.survival.value - glimpsed.survival.value) < 0.2


def test_a_metric_of_the_users_decides_what_is_down():
    task = outlast.Classification(metric=lambda scores, y: float(scores.isfinite().all()))
    strict, lax = (run(Upsets(1e-3), "single", task=each)["single"] for each in (None, task))
    assert strict.survival.value < lax.survival.value


@pytest.mark.parametrize(
    ("low", "high", "verdict"), [(0.9991, 1, True), (0.998, 0.9995, None), (0.9, 0.998, False)]
)
def test_a_verdict_needs_the_whole_interval(low, high, verdict):
    figures = {"survival": Estimate(low, low, high), "wrong_per_million": Estimate(1, 0, 100)}
    assert Requirement(survival=0.999, wrong_per_million=100).verdict(figures) is verdict
    assert Requirement(survival=0.999, wrong_per_million=50).verdict(figures) is (verdict and None)


@pytest.mark.parametrize(
    ("strategy", "changes", "message"),
    [
        ("heal", {}, "with `lifetime`"),
        ("scrub", {}, "no code"),
        ("reload", {"every": None}, "how many hours"),
        ([Strategy("own", 1, repair=outlast.Reload(5))], {}, "sets all intervals"),
        ("single", {"hours": math.inf}, "hours"),
        ("single", {"hours": 1e12}, "the limit is"),
        ("single", {"require": 0.999}, "Requirement"),
    ],
)
def test_refusals(strategy, changes, message):
    with pytest.raises(InputError, match=message):
        run(Upsets(1e-3), strategy, **changes)


def test_the_command_reports_and_saves_the_cheapest_design_that_passes(tmp_path):
    outlast.save(network(), tmp_path / "net.safetensors")
    np.savez(tmp_path / "rows.npz", x=X, y=Y)
    words = f"{tmp_path}/rows.npz --model {tmp_path}/net.safetensors --out {tmp_path}/out --workers 1 --json"
    words += " --upsets 4e-7 --hours 43800 --every 24 --wrong-per-million 10 --survival 0.99 --samples 32"
    (app := typer.Typer()).command()(command)
    answer = json.loads(CliRunner().invoke(app, words.split(), catch_exceptions=False).stdout)
    assert [each["meets"] for each in answer["strategies"].values()][2:] == [True, True, True]
    assert not answer["strategies"]["single"]["meets"]
    assert answer["cheapest"] == "secded+scrub"
    flown_model = outlast.load(tmp_path / "out" / "model.safetensors")
    assert torch.equal(flown_model(X), network()(X))
    assert outlast.scrub(flown_model) == 0
    assert "at most 10 wrong answers per million" in (tmp_path / "out" / "report.html").read_text("utf-8")
