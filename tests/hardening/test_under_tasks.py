"""Hardening keeps what the model is for: its next tokens, each output and head, the user's metric."""

from functools import cache

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import r2_score, roc_auc_score
from torch import nn
from torch.nn import functional as F

import outlast
from outlast import Classification, Exactly, InputError, Regression, Resample, Wear
from outlast.modules import seeded

DEAD = Wear("dead", when=Exactly(fraction=0.1))


def harden(model, data, methods=None, **settings):
    return outlast.harden(model, data, DEAD, methods, runs=8, jobs=outlast.Jobs(workers=1), **settings)


def fit(model, loss, steps=200):
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
    model.eval()


@torch.no_grad()
def mean_under_damage(model, score):
    scores = []
    for seed in range(16):
        with outlast.damage(model, DEAD.sample(model, seed=seed)):
            scores.append(score(model))
    return np.mean(scores, 0)


@seeded(0)
def test_a_causal_model_still_predicts_the_next_token():
    transformers = pytest.importorskip("transformers")
    text = (torch.randint(17, (160, 1)) + 3 * torch.arange(6)) % 17
    config = transformers.GPT2Config(
        vocab_size=17, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, data = transformers.GPT2LMHeadModel(config), ({"input_ids": text}, text)
    fit(model, lambda: model(text, labels=text).loss, steps=60)
    result = harden(model, data, Resample(epochs=20), test=data)
    right = (result.model(text).logits.argmax(-1)[:, :-1] == text[:, 1:]).double().mean().item()
    assert right > 0.99
    assert result.after.clean.value == pytest.approx(right)


@seeded(0)
def test_one_output_in_another_unit_does_not_ruin_the_many_others():
    x, units = torch.randn(800, 6), torch.tensor([1000.0] + 29 * [1])
    y = (x @ torch.randn(6, 30) / 3).tanh()
    model = nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 30))
    fit(model, lambda: F.mse_loss(model(x), y))
    model[2].weight.data *= units[:, None]
    model[2].bias.data *= units
    result = harden(model, (x, y * units), Resample(epochs=40), test=(x, y * units))
    each_output = r2_score(y * units, result.model(x).detach(), multioutput="raw_values")
    assert each_output.min() > 0.9
    assert result.after.clean.value == pytest.approx(each_output.mean(), abs=1e-4)
    assert result.after.damaged.value > result.before.damaged.value


class Locator(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kind, self.place = nn.Linear(6, 32), nn.Linear(32, 3), nn.Linear(32, 2)

    def forward(self, x):
        features = self.body(x).relu()
        return {"logits": self.kind(features), "place": self.place(features)}


@cache
@seeded(0)
def locator():
    model, x = Locator(), torch.randn(1000, 6)
    y = {"logits": x[:, :3].argmax(1), "place": x[:, 3:5]}
    fit(
        model,
        lambda: F.cross_entropy(model(x)["logits"], y["logits"]) + F.mse_loss(model(x)["place"], y["place"]),
    )
    return model, x, y


def test_a_second_head_is_not_ignored():
    model, x, y = locator()
    with pytest.raises(InputError, match="several outputs: logits, place"):
        harden(model, (x, y["logits"]))


@pytest.mark.parametrize("labelled", [True, False])
def test_both_heads_are_hardened(labelled):
    model, x, y = locator()

    @torch.no_grad()
    def scores(network):
        output = network(x)
        return (output["logits"].argmax(1) == y["logits"]).double().mean(), r2_score(
            y["place"], output["place"]
        )

    task = {"logits": Classification(), "place": Regression()}
    result = harden(model, (x, y if labelled else None), Resample(epochs=60), task=task, test=(x, y))
    assert min(scores(result.model)) > 0.95
    assert result.after.clean.value == pytest.approx(np.mean(scores(result.model)), abs=1e-4)
    assert (mean_under_damage(result.model, scores) > mean_under_damage(model, scores)).all()


def auroc(outputs, targets):
    images, is_novel = targets
    return roc_auc_score(is_novel, (outputs - images).square().mean(1))


@cache
@seeded(0)
def autoencoder():
    """It knows the digits 0 to 4, some of whose pixels are constant or nearly so."""
    images, digits = map(torch.tensor, load_digits(return_X_y=True))
    images, is_novel = images.float() / 16, (digits >= 5).long()
    known = images[::2][is_novel[::2] == 0]
    model = nn.Sequential(
        nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 12), nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 64)
    )
    fit(model, lambda: F.mse_loss(model(known), known), steps=400)
    return model, known, (images[1::2], is_novel[1::2])


@pytest.mark.parametrize("units", ["each", "shared"])
@pytest.mark.slow
def test_an_autoencoder_is_as_good_by_its_auroc_as_reported(units):
    model, known, targets = autoencoder()

    @torch.no_grad()
    def score(network):
        return auroc(network(targets[0]), targets)

    result = harden(model, known, task=Regression(metric=auroc, units=units), test=(targets[0], targets))
    clean, damaged = score(result.model), mean_under_damage(result.model, score)
    assert clean >= result.after.clean.low
    assert damaged >= result.after.damaged.low
    assert damaged - mean_under_damage(model, score) >= score(model) - clean
    if units == "shared":
        assert damaged > score(model) - 0.1
