"""`harden` from end to end: what it picks, what it reports, and what it refuses."""

import copy
import json
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pytest
import torch
from hardening.shortcuts import predict
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import outlast
from outlast import Exactly, InputError, Resample, Retrain, Schedule, Stuck, Wear, damage
from outlast.evaluation.scorer import Scorer, rows_variance
from outlast.hardening import harden as hardening
from outlast.hardening.method import Context, Method
from outlast.hardening.methods import candidates, name_of
from outlast.modules import seeded
from outlast.stats.estimate import mean_of

FLIPS = Wear("bitflip", "parameters", Exactly(fraction=0.01))
DEAD, STUCK = (Wear(fault, when=Exactly(fraction=0.25)) for fault in ("dead", "stuck"))


@cache
def problem(kind="classes"):
    with seeded(0):
        hidden = torch.randn(900, 3)
        x = hidden @ torch.randn(3, 16) + 0.1 * torch.randn(900, 16)
        y = {"regression": 50 * hidden[:, :2] + 7, "binary": (hidden[:, 0] > 0).long()}.get(
            kind, hidden.argmax(1)
        )
        ends = [nn.Softmax(-1)] * (kind == "probabilities")
        outputs = {"regression": 2, "binary": 1}.get(kind, 3)
        model = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, outputs))
    rule = outlast.Adam(0.05, loss="binary_cross_entropy" if kind == "binary" else None)
    outlast.train(model, (x, y), epochs=8, rule=rule)
    return model.extend(ends).eval(), x, y


def harden(*args, **settings):
    return outlast.harden(
        *args, **{"runs": 8, "task": "classification", "jobs": outlast.Jobs(workers=1), **settings}
    )


def accuracy(model, x, y):
    return (predict(model, x).argmax(1) == y).double().mean().item()


def test_the_scores_are_those_of_a_plain_loop():
    model, x, y = problem()
    result = harden(model, (x[:600], y[:600]), FLIPS, "secded", test=(x[600:], y[600:]), seed=3)
    for each, standing in ((model, result.before), (result.model, result.after)):
        runs = []
        for run in range(8):
            with damage(each, FLIPS.sample(each, seed=[3, 2, run])):
                outputs = each(x[600:])
                runs.append(
                    ((outputs.argmax(1) == y[600:]) & outputs.isfinite().all(1)).double().mean().item()
                )
        assert standing.runs.tolist() == pytest.approx(runs, abs=1e-12)
        assert standing.damaged.low < standing.damaged.value == pytest.approx(np.mean(runs))
        assert standing.clean.value == pytest.approx(accuracy(each, x[600:], y[600:]), abs=1e-12)
    assert result.after.storage_bytes == 1.25 * result.before.storage_bytes


@pytest.mark.parametrize(
    ("wear", "recipes"),
    [
        (FLIPS, ["spare-bits", "spare-bits+guard-weights", "guard-weights"]),
        (FLIPS.sample(problem()[0]), ["spare-bits", "spare-bits+guard-weights", "guard-weights"]),
        (Wear("bitflip", when=Exactly(fraction=0.05)), ["spare-bits+guard-weights", "guard-weights"]),
        (Wear("bitflip", "nodes", Exactly(1)), ["guard-activations"]),
        (DEAD, ["resample"]),
        (STUCK, ["resample", "resample(clip=2.0)"]),
        (Wear(Stuck(np.inf), when=Exactly(1)), ["guard-weights", "guard-weights+resample"]),
        (STUCK.sample(problem()[0]), ["compensate", "retrain"]),
    ],
)
def test_the_methods_tried_suit_the_wear(wear, recipes):
    model, x, y = problem()
    assert list(map(name_of, candidates(model, Context(wear, 0, x, y, outlast.Classification())))) == recipes


def test_by_default_the_weaker_codes_of_16_bit_weights_get_a_guard():
    model, x, y = copy.deepcopy(problem())
    wear = Wear("bitflip", when=Exactly(fraction=0.002))
    assert name_of(harden(model.bfloat16(), (x, y), wear).methods) == "spare-bits+guard-weights"


def test_by_default_bit_errors_meet_the_code_that_costs_no_storage(tmp_path):
    model, x, y = problem()
    state = copy.deepcopy(model.state_dict())
    result = harden(model, DataLoader(TensorDataset(x, y), 100), FLIPS)
    assert result.methods == (outlast.SpareBits(),)
    assert result.before.damaged.high < 0.8 < result.after.clean.value - 0.01 < result.after.damaged.value
    assert result.after.storage_bytes == result.before.storage_bytes
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    result.save(tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["methods"] == ["spare-bits"]
    assert (tmp_path / "scores.png").exists()


@pytest.mark.parametrize("kind", ["classes", "probabilities", "binary", "regression"])
@pytest.mark.parametrize("labelled", [True, False])
def test_resampling_helps_against_fresh_failures(kind, labelled):
    model, x, y = problem(kind)
    task = "regression" if kind == "regression" else "classification"
    result = harden(model, (x, y if labelled else None), STUCK, Resample(2, epochs=30), task=task, runs=48)
    assert mean_of(result.after.runs - result.before.runs).low > 0


def test_unlabelled_outputs_are_never_guessed_to_be_classes():
    model, x, _ = problem("regression")
    with pytest.raises(InputError, match=r"nothing says what .* mean. Pass task"):
        harden(model, x, STUCK, task=None)


def test_a_lone_unlabelled_output_is_a_class_unless_the_task_is_regression():
    model, x, _ = problem("binary")
    result = harden(model, x, DEAD, "guard-weights", seed=3)
    agreements = []
    for run in range(8):
        with damage(model, DEAD.sample(model, seed=[3, 2, run])):
            answers = model(x) > 0
        agreements.append((answers == (model(x) > 0)).double().mean().item())
    assert result.metric == "agreement"
    assert result.before.runs.tolist() == pytest.approx(agreements)
    regression = harden(model, x, DEAD, "guard-weights", task="regression")
    assert (regression.metric, regression.settings["labelled"]) == ("R²", False)


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        ("binary", lambda y: y.float()),
        ("binary", lambda y: y[:, None].float()),
        ("classes", lambda y: y.float()),
        ("classes", F.one_hot),
        ("classes", lambda y: 0.1 + 0.7 * F.one_hot(y)),
    ],
)
def test_labels_mean_the_same_however_they_are_written(kind, written):
    model, x, y = problem(kind)
    usual, other = (harden(model, (x, each), DEAD, Resample(epochs=1)) for each in (y, written(y)))
    assert other.conclusion() == usual.conclusion()


def test_whole_numbers_can_be_the_targets_of_a_regression():
    model, x, y = problem("regression")
    floats, whole = (
        harden(model, (x, each), DEAD, Resample(epochs=1), task="regression")
        for each in (y.round(), y.round().long())
    )
    assert whole.conclusion() == floats.conclusion()


def test_a_label_for_each_output_is_learnt():
    model, x, _ = problem()
    with pytest.raises(InputError, match=r"pass task=outlast.MultiLabel\(\)"):
        harden(model, (x, model(x) > 2), DEAD, Resample(epochs=20))
    result = harden(model, (x, model(x) > 2), DEAD, Resample(epochs=20), task="multilabel")
    assert result.after.damaged.value > result.before.damaged.value


@pytest.mark.parametrize(("method", "adapts"), [(Resample(epochs=1), False), (Retrain(epochs=1), True)])
def test_batch_statistics_adapt_only_to_one_chip(method, adapts):
    model, x, y = problem()
    model = nn.Sequential(model[0], nn.BatchNorm1d(24), *model[1:])
    tough = harden(model, (x, y), DEAD, method).model
    assert tough[1].running_mean.any() == adapts
    assert tough[1].bias.any()
    assert all(module.training for module in tough[1:2])
    assert not tough[1]._forward_pre_hooks


@pytest.mark.filterwarnings("ignore")  # PyTorch deprecates its own quantisation.
def test_packed_layers_are_refused_by_name():
    model, x, y = problem()
    with pytest.raises(InputError, match=r"0\..*packed by torch.ao.*`layers`"):
        harden(torch.ao.quantization.quantize_dynamic(model), (x, y), FLIPS)


def test_training_at_every_age_keeps_the_young_model_good():
    model, x, y = problem("regression")
    methods = (Resample(whole_life=each, epochs=30) for each in (True, False))
    whole, end = (harden(model, (x, y), DEAD, method, task=None) for method in methods)
    assert whole.after.clean.low > end.after.clean.high


@pytest.mark.parametrize("horizon", [0, 10**6])
def test_retraining_fits_one_chip(horizon):
    model, x, y = problem()
    wear = Wear("stuck", when=Exactly(fraction=0.5))
    result = harden(model, (x, y), wear, Retrain(epochs=30), horizon=horizon)
    assert len(result.chip) == 228
    assert result.before.damaged.value < result.before.clean.value - 0.05
    assert result.after.damaged.value > result.before.clean.value - 0.03
    with damage(result.model, result.chip) as damaged:
        damaged.advance()
        on_chip = copy.deepcopy(result.model.state_dict())
    torch.testing.assert_close(result.model.state_dict(), on_chip, atol=0, rtol=0)
    assert result.model[0].weight.abs().max() == model[0].weight.abs().max()


def test_planned_scrubs_are_in_the_scores():
    model, x, y = problem()
    wear = Wear("bitflip", "parameters", Exactly(fraction=0.02))
    alone, scrubbed = (harden(model, (x, y), wear, each, horizon=500) for each in ("secded", "secded+scrub"))
    assert alone.after.damaged.high < scrubbed.after.damaged.low
    assert "after every 5 inputs" in scrubbed.assumptions()[-1]


@dataclass(frozen=True)
class Spy(Method):
    seen = []  # noqa: RUF012
    learns = True

    def label(self):
        return "spy"

    def apply(self, model, context):
        self.seen.append(context.inputs)
        model[2].weight.data.neg_()


@pytest.mark.parametrize("test_rows", [0, 100, 300])
def test_a_recipe_that_harms_is_not_chosen_and_rows_are_held_out(monkeypatch, test_rows):
    model, x, y = problem()
    monkeypatch.setattr(hardening, "candidates", lambda *_: [(Spy(),)])
    scored, make = [], hardening.scorer_for
    monkeypatch.setattr(hardening, "scorer_for", lambda *args: scored.append(args[-1].inputs) or make(*args))
    test = (x[:test_rows], y[:test_rows]) if test_rows else None
    result = harden(model, (x[test_rows:], y[test_rows:]), DEAD, test=test)
    assert result.methods == ()
    assert result.model is not model
    assert torch.equal(result.model(x), model(x))
    assert "unchanged" in result.conclusion()
    assert sorted(torch.cat([Spy.seen[-1], *scored[-2:]])[:, 0].tolist()) == sorted(x[:, 0].tolist())


class Silence(Method):
    learns = True

    def label(self):
        return "silence"

    def apply(self, model, context):
        model[1].weight.data.zero_()


@seeded(0)
def test_a_model_that_gives_one_answer_is_not_chosen_for_its_sturdiness(monkeypatch):
    model, x = nn.Sequential(nn.Linear(1, 2, bias=False), nn.Linear(2, 1, bias=False)), torch.randn(1000, 1)
    model.load_state_dict({"0.weight": torch.ones(2, 1), "1.weight": torch.tensor([[10, -9.5]])})
    monkeypatch.setattr(hardening, "candidates", lambda *_: [(Silence(),)])
    result = harden(model, (x, x), Wear("dead", when=Exactly(1)), task="regression")
    change = result.tried[["clean", "damaged"]].diff().loc["silence"]
    assert change["damaged"] > -change["clean"] > 0.7
    assert result.methods == ()


def test_intervals_cover_the_truth():
    def interval(is_right):
        labels = torch.zeros(is_right.shape[1], dtype=torch.long)
        scorer = Scorer(
            outlast.Classification(balanced=False), lambda x: x, F.one_hot(labels, 2).float(), labels
        )
        deviations = np.array([scorer.measurement(1.0 - run).deviations() for run in is_right])
        return scorer.estimate(is_right.mean(1), rows_variance(deviations))

    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):  # Rows differ in difficulty and runs in severity; the true mean is 0.8 × 0.9.
        chances = rng.beta(1.6, 0.4, 100) * rng.uniform(0.8, 1, (16, 1))
        estimate = interval(rng.random(chances.shape) < chances)
        covered += estimate.low <= 0.72 <= estimate.high
    assert covered >= 0.93 * 400
    assert interval(np.ones((1, 30))).low == pytest.approx(0.025 ** (1 / 30))


def poisoned():
    model = copy.deepcopy(problem()[0])
    model[0].bias.data[0] = np.nan
    return model


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"methods": "prayer"}, "Unknown method 'prayer'"),
        ({"methods": []}, "number of methods"),
        ({"layers": "head"}, "'head' fits no parameters"),
        ({"wear": "dead"}, "must be a Wear"),
        ({"wear": Wear("dead")}, "no `when`"),
        ({"wear": Wear("drift", when=Exactly(5))}, "Drift does nothing"),
        ({"wear": Schedule.from_map({"other": [1]})}, "no tensor 'other'"),
        ({"wear": DEAD.sample(problem()[0]), "methods": "resample"}, "use retrain"),
        ({"data": problem()[1][:5]}, "at least 20 rows"),
        ({"data": problem()[1][:, :5]}, "cannot take these inputs"),
        ({"model": poisoned()}, "NaN or infinity in 0.bias"),
        ({"data": (problem()[1], problem()[2] / 2)}, "but a target is 0.5"),
        (
            {"data": (problem()[1], F.one_hot(problem()[2]).float()), "task": None},
            "With these labels, nothing says",
        ),
        ({"runs": 1}, "runs"),
    ],
)
def test_bad_input_is_named(change, cause):
    model, x, y = problem()
    with pytest.raises(InputError, match=cause):
        harden(**{"model": model, "data": (x, y), "wear": DEAD} | change)


@pytest.mark.parametrize(("methods", "scored"), [(None, 23), ("secded", 23), ("guard-activations", 4)])
def test_rows_are_held_out_only_from_methods_that_read_them(methods, scored):
    model, x, y = problem()
    wear = outlast.Wear("bitflip", when=outlast.Exactly(3))
    assert harden(model, (x[:23], y[:23]), wear, methods, runs=2).settings["scored_rows"] == scored


def test_outputs_too_large_to_hold_are_refused_before_they_are_computed(monkeypatch):
    monkeypatch.setattr("outlast.memory_limits.memory_limit", lambda *_: 10**8)
    language_model = nn.Sequential(nn.Embedding(10, 2), nn.Linear(2, 5000))
    tokens = torch.zeros(200, 64, dtype=torch.long)
    with pytest.raises(outlast.InputError, match=r"outputs, to imitate would need about 614\.4 MB"):
        outlast.harden(language_model, tokens, DEAD, "resample", task="classification")


@pytest.mark.parametrize("call", [partial(harden, methods="resample"), outlast.lifetime])
def test_a_model_too_large_to_copy_is_refused(call, monkeypatch):
    monkeypatch.setattr("outlast.memory_limits.memory_limit", lambda *_: 30 * 10**6)
    data = torch.randn(40, 3000), torch.arange(40)
    with pytest.raises(InputError, match="copies of the"):
        call(nn.Linear(3000, 2000), data, Wear("dead", when=Exactly(9)))
