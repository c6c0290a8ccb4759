"""`harden` and `lifetime` read a model as it is meant: any units, rare classes, labels, maps and padding."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from hardening.shortcuts import predict
from sklearn.metrics import balanced_accuracy_score, recall_score
from torch import nn
from torch.nn import functional as F

import outlast
from outlast import Exactly, InputError, Resample, Retrain, Wear, damage
from outlast.modules import seeded

DEAD = Wear("dead", when=Exactly(fraction=0.15))
ALONE = outlast.Jobs(workers=1)


def harden(model, data, method=None, wear=DEAD, **settings):
    return outlast.harden(model, data, wear, method or Resample(epochs=15), runs=4, jobs=ALONE, **settings)


def lifetime(model, data, *strategies, task=None):
    wear = Wear("dead", when=Exactly(fraction=0.6))
    return outlast.lifetime(
        model, data, wear, strategies=strategies, task=task, horizon=6400, runs=3, jobs=ALONE
    )


def fitted(model, x, y, loss):
    outlast.train(model, (x, y), epochs=10, rule=outlast.Adam(0.02, loss=loss))
    return model.eval(), x, y


def dense(outputs):
    return nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, outputs))


def under_damage(model, x):
    for seed in range(12):
        with damage(model, DEAD.sample(model, seed=seed)):
            yield predict(model, x)


@cache
@seeded(0)
def regression():
    x = torch.randn(500, 6)
    return fitted(dense(2), x, torch.stack([x[:, 0] + x[:, 1].abs(), x[:, 2] - x[:, 3]], 1), "squared")


@cache
@seeded(0)
def detector():
    x = torch.randn(2500, 6)
    y = (x[:, 0] + x[:, 1] + 0.7 * torch.randn(2500) > 3).long()
    return fitted(
        dense(2), x, y, lambda found, wanted: F.cross_entropy(found, wanted, torch.tensor([1.0, 10]))
    )


@cache
@seeded(0)
def labeller():
    x = torch.randn(800, 6)
    return fitted(dense(4), x, (x[:, :1] + 0.5 * x[:, 1:5] > 0).float(), "binary_cross_entropy")


@cache
@seeded(0)
def segmenter():
    x = torch.randn(200, 2, 4, 4)
    model = nn.Sequential(nn.Conv2d(2, 16, 1), nn.ReLU(), nn.Conv2d(16, 3, 1))
    return fitted(model, x, (x[:, 0] > 0.5).long() + (x[:, 0] > -0.5), F.cross_entropy)


@pytest.mark.parametrize("method", [Resample(epochs=5), Retrain(epochs=5)])
@pytest.mark.parametrize("labelled", [True, False])
def test_a_regression_hardens_alike_in_any_units(method, labelled):
    found = []
    for units in torch.tensor([[1, 1], [1e-6, 1e-6], [1e12, 1e-3]]):
        model, x, y = copy.deepcopy(regression())
        model[2].weight.data *= units[:, None]
        model[2].bias.data *= units
        result = harden(model, (x, y * units if labelled else None), method, task="regression")
        assert result.after.damaged.value > result.before.damaged.value
        found.append(result.model(x) / units)
    torch.testing.assert_close(found[1:], [found[0]] * 2, atol=0.01, rtol=0)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_rare_class_is_scored_and_kept(labelled):
    model, x, y = detector()
    test = (x, y if labelled else None)
    result = harden(model, test, task="classification", test=test)
    truth = y if labelled else model(x).argmax(1)
    assert result.metric == ("balanced accuracy" if labelled else "balanced agreement")
    assert result.after.clean.value == pytest.approx(
        balanced_accuracy_score(truth, result.model(x).argmax(1))
    )
    before, after = (
        np.mean([recall_score(y, outputs.argmax(1)) for outputs in under_damage(each, x)])
        for each in (model, result.model)
    )
    assert after > before


def test_a_rare_class_is_found_even_if_the_scored_rows_lack_it():
    model, x, y = detector()
    assert (
        harden(model, (x, y), "secded", test=(x[y == 0][:50], y[y == 0][:50])).metric == "balanced accuracy"
    )


def test_several_labels_to_a_row_survive_hardening_without_labels():
    model, x, y = labeller()
    tough = harden(model, x, task="multilabel").model
    before, after = (
        np.mean([((outputs > 0) == y).double().mean() for outputs in under_damage(each, x)])
        for each in (model, tough)
    )
    assert after > before
    assert ((tough(x) > 0) == y).double().mean() > 0.95


@pytest.mark.parametrize("written", [torch.Tensor.float, torch.Tensor.long])
def test_lifetime_heals_and_hardens_several_labels_to_a_row(written):
    model, x, y = labeller()
    with pytest.raises(InputError, match="MultiLabel"):
        lifetime(model, (x, written(y)), "single")
    life = lifetime(model, (x, written(y)), "single", "heal-1", "harden", task="multilabel")
    assert life.settings.reference == pytest.approx(((model(x) > 0) == y).double().mean().item(), abs=0.01)
    assert life["heal-1"].life.value > 2 * life["single"].life.value
    assert life["harden"].healthy_score > life.settings.reference - 0.05
    assert "MultiLabel" in " ".join(life.assumptions())


def test_a_fit_to_zeros_and_ones_is_a_regression_only_if_the_task_says_so():
    _, x, y = labeller()
    with seeded(0):
        model, *_ = fitted(dense(4), x, y, "squared")
    with pytest.raises(InputError, match="Regression"):
        lifetime(model, (x, y), "single")
    assert lifetime(model, (x, y), "single", task="regression").settings.score == "R²"


@pytest.mark.parametrize("labelled", [True, False])
def test_class_maps_are_hardened_pixel_by_pixel(labelled):
    model, x, y = segmenter()
    data, truth = (x, y if labelled else None), y if labelled else model(x).argmax(1)
    result = harden(model, data, Resample(epochs=40), task="classification", test=data)
    assert result.after.clean.value == pytest.approx(
        (result.model(x).argmax(1) == truth).double().mean().item()
    )
    before, after = (
        np.mean([(outputs.argmax(1) == truth).double().mean() for outputs in under_damage(each, x)])
        for each in (model, result.model)
    )
    assert after > before


@pytest.mark.slow
def test_lifetime_heals_hardens_and_teaches_class_maps():
    model, x, y = segmenter()
    life = lifetime(model, (x, y), "single", "heal-1", "harden", "teacher")
    assert life["harden"].healthy_score > life.settings.reference - 0.05
    assert life.settings.reference == pytest.approx(
        (model(x).argmax(1) == y).double().mean().item(), abs=0.02
    )
    assert life["heal-1"].life.value > life["single"].life.value
    assert life["teacher"].life.value > life["single"].life.value


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, 6), dense(3)

    def forward(self, input_ids, attention_mask):
        return self.head(self.embed(input_ids))


def padded(task, pad):
    with seeded(0):
        model, ids = Tagger().eval(), torch.randint(1, 30, (60, 5))
    inputs = {"input_ids": F.pad(ids, (0, pad)), "attention_mask": F.pad(torch.ones_like(ids), (0, pad))}
    outputs = predict(model, inputs)
    return model, inputs, outputs if task == "regression" else outputs.argmax(-1)


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("labelled", [True, False])
def test_padding_changes_nothing_in_hardening(task, labelled):
    plain, long = (
        harden(model, (x, y if labelled else None), task=task)
        for model, x, y in (padded(task, 0), padded(task, 9))
    )
    np.testing.assert_allclose(long.summary(), plain.summary(), atol=1e-3)
    torch.testing.assert_close(long.model.state_dict(), plain.model.state_dict(), atol=1e-3, rtol=0)


def test_padding_changes_nothing_in_a_life():
    plain, long = (
        lifetime(model, (x, y), "single")
        for model, x, y in (padded("classification", each) for each in (0, 9))
    )
    np.testing.assert_allclose(long["single"].scores, plain["single"].scores)


def test_inference_mode_changes_nothing():
    model, x, y = regression()
    with torch.inference_mode():
        life, built_inside = lifetime(model, (x, y), "heal-1"), copy.deepcopy(model)
    np.testing.assert_array_equal(life["heal-1"].scores, lifetime(model, (x, y), "heal-1")["heal-1"].scores)
    assert harden(built_inside, (x, y)).summary().equals(harden(model, (x, y)).summary())
