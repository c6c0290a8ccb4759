import numpy as np
import pytest
import torch
from campaigns.loop import SERIAL
from torch import nn

import outlast


def lookup(size=20):
    """Input k is classed rightly if and only if link (k + 1, k) lives."""
    model = nn.Linear(size, size + 1)
    model.weight.data, model.bias.data = torch.eye(size + 1)[:, 1:].clone(), torch.eye(size + 1)[0] / 2
    return model, torch.eye(size), torch.arange(size) + 1


def test_the_mean_follows_the_closed_form_and_each_device_only_declines():
    model, x, labels = lookup()
    result = outlast.sweep(
        model, x, "dead", rates=[0, 0.001, 0.2, 0.5, 1], labels=labels, runs=100, jobs=SERIAL
    )
    table = result.summary()
    assert ((table["low"] <= 1 - table.index) & (1 - table.index <= table["high"])).all()
    np.testing.assert_allclose(table["mean"], 1 - table.index, atol=0.03)
    assert (np.diff(result.scores) <= 0).all()
    assert model.weight.sum() == 20

    limit = result.highest_rate(0.65)
    assert (limit.value, limit.low, limit.high) == (0.2, 0.2, 0.5)
    with pytest.raises(outlast.InputError, match="healthy"):
        result.highest_rate(1.5)


def test_exactly_the_fraction_asked_for_fails():
    model = nn.Linear(40, 1, bias=False)
    model.weight.data.fill_(1)
    x, half = torch.ones(1, 40), torch.tensor([20.0])
    result = outlast.sweep(model, x, "dead", rates=[0.5], labels=half, tolerance=0.1, runs=8)
    assert result.scores.all()


def test_an_image_is_segmented_with_its_classes_first():
    model, x = nn.Conv2d(2, 4, 1), torch.randn(5, 2, 4, 4)
    labels = model(x).argmax(1)
    labels[0] = (labels[0] + 1) % 4
    assert outlast.sweep(model, x, "dead", rates=[0], runs=1, labels=labels).healthy == 0.8


@pytest.mark.parametrize(("labels", "name"), [(lambda y: y, "R²"), (lambda y: (y > 0).long(), "accuracy")])
def test_one_output_is_scored_as_its_labels_suggest(labels, name):
    model, x = nn.Linear(3, 1), torch.randn(2000, 3)
    result = outlast.sweep(model, x, "dead", rates=[0, 1], runs=1, labels=labels(model(x).data))
    assert result.settings["score"] == name
    assert result.scores[0, 1] < 0.8 < result.scores[0, 0] == pytest.approx(1)


def test_a_bit_error_rate_counts_every_bit_and_runs_that_agree_still_leave_doubt(tmp_path):
    model, x, _ = lookup()
    result = outlast.sweep(model, x, runs=8, jobs=SERIAL)
    assert result.settings["components"] == 441 * 32
    first, last = result.summary().iloc[0], result.summary().iloc[-1]
    assert first["low"] < 0.7 < first["mean"]
    assert last["mean"] < 0.7
    assert result.to_json() == outlast.sweep(model, x, runs=8, jobs=outlast.Jobs(2)).to_json()
    result.save(tmp_path)
    assert (tmp_path / "score_against_rate.png").stat().st_size


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rates": [2]}, "between"), ({"rates": []}, "number of rates"), ({"fault": "drift"}, "Drift")],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(outlast.InputError, match=message):
        outlast.sweep(*lookup()[:2], jobs=SERIAL, **options)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_one_hot_labels_score_as_their_classes_do(dtype):
    model, x, labels = lookup()
    plain, one_hot = (
        outlast.sweep(model, x, "dead", rates=[0.5], labels=each, task="classification", runs=4, jobs=SERIAL)
        for each in (labels, nn.functional.one_hot(labels).to(dtype))
    )
    np.testing.assert_allclose(one_hot.scores, plain.scores)
    with pytest.raises(outlast.InputError, match=r"Classification\(\), MultiLabel\(\)"):
        outlast.sweep(model, x, labels=nn.functional.one_hot(labels).to(dtype))


def test_a_model_that_only_names_the_common_class_has_failed():
    model, x = nn.Linear(1, 2), (torch.arange(200.0)[:, None] % 20 == 0).float()
    model.weight.data, model.bias.data = torch.tensor([[0.0], [2.0]]), torch.tensor([1.0, 0.0])
    result = outlast.sweep(model, x, "dead", rates=[0, 1], runs=1, labels=x[:, 0].long())
    assert result.settings["score"] == "balanced accuracy"
    assert result.scores[0].tolist() == pytest.approx([1, 0.5])


def test_a_16_bit_model_is_scored_against_targets_that_keep_their_digits():
    model, x = nn.Linear(1, 1).bfloat16(), torch.arange(64.0)[:, None]
    model.weight.data.fill_(0.25), model.bias.data.fill_(1000)
    targets = x / 4 + 1000
    expected = 1 - (model(x.bfloat16()) - targets).square().mean() / targets.var(correction=0)
    found = outlast.sweep(model, x, "dead", rates=[0], labels=targets, runs=1).healthy
    assert found == pytest.approx(expected.item())
    assert found < 0.99
