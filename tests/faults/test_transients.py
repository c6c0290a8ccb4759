from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn

import outlast
from outlast import FIT, BitFlip, Block, Exactly, InputError, Poisson, Resampled, Schedule, Wear, damage
from outlast.faults.activations import activations
from outlast.faults.transients import Transients
from outlast.modules import seeded

SERIAL = outlast.Jobs(workers=1)


class Ones(nn.Module):
    """Layers that put out ones: 2, and then 3 twice from the same layer."""

    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(1, 2), nn.Linear(1, 3)
        for layer in self.children():
            nn.init.zeros_(layer.weight)
            nn.init.ones_(layer.bias)
        self.seen = []

    def forward(self, x):
        self.seen.append(torch.cat([self.small(x), self.large(x), self.large(x)], 1))
        return self.seen[-1]


def struck(model, x, fault, when):
    wear = Wear(fault, "activations", when)
    outputs = activations(model, wear, lambda rows: model(x[rows]), len(x)).calls
    with Transients(model, wear, outputs, np.random.default_rng(0)).striking(len(x)):
        return model(x).detach()


def test_each_input_meets_its_own_faults_evenly_over_layers_and_calls():
    dead = struck(Ones(), torch.ones(4000, 1), "dead", Exactly(2)) == 0
    assert (dead.sum(1) == 2).all()
    _, counts = dead.unique(dim=0, return_counts=True)
    assert len(counts) == 28
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize(
    ("when", "chance"),
    [
        (Exactly(fraction=0.01), 0.01),
        (Poisson(4), (1 - np.exp(-1)) / 2),
        (Poisson(0.5, per_component=True), (1 - np.exp(-1)) / 2),
    ],
)
def test_a_rate_is_per_input(when, chance):
    flipped = struck(Ones(), torch.ones(4000, 1), BitFlip([31]), when) == -1
    assert stats.binomtest(int(flipped.sum()), flipped.numel(), chance).pvalue > 0.01


def test_a_row_of_a_convolutions_output_is_a_channel_and_saturates_at_its_own_inputs_peak():
    with seeded(0):
        model, x = nn.Sequential(nn.Conv2d(1, 5, 1)), torch.randn(30, 1, 3, 3)
    healthy, faulty = model(x).detach(), struck(model, x, Block(outlast.Saturated(1), (1, None)), Exactly(1))
    is_peak = (faulty == healthy.abs().amax((1, 2, 3), keepdim=True)).all((2, 3))
    assert (is_peak.sum(1) == 1).all()
    assert is_peak.any(0).all()
    assert torch.equal(faulty[~is_peak], healthy[~is_peak])


def test_a_sweep_loses_the_inputs_whose_top_score_dies():
    model, x = nn.Sequential(nn.Linear(1, 4)), torch.ones(500, 1)
    nn.init.zeros_(model[0].weight)
    model[0].bias.data = torch.tensor([1.0, 2, 3, 4])
    options = {"on": "activations", "rates": [0, 0.1, 0.5], "runs": 8}
    result = outlast.sweep(model, x, "dead", **options, jobs=SERIAL)
    for rate, scores in zip(result.rates, result.scores.T, strict=True):
        assert stats.binomtest(round(500 * scores.sum()), 4000, 1 - rate).pvalue > 0.01
    assert np.array_equal(outlast.sweep(model, x, "dead", **options, jobs=SERIAL).scores, result.scores)
    assert not model[0]._forward_hooks


def test_a_sweep_finds_its_own_rates_and_names_the_layers_that_it_spares():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.places, self.head = nn.Embedding(1, 6), nn.Linear(6, 3)

        def forward(self, x):
            return self.head(x + self.places(torch.zeros(1, dtype=torch.long)))

    with seeded(0):
        result = outlast.sweep(Positions(), torch.randn(200, 6), on="activations", runs=4, jobs=SERIAL)
    assert result.scores[:, 0].mean() > 0.98 > 0.9 > result.scores[:, -1].mean()
    assert "no row for each input: places" in result.conclusion()
    single = outlast.assess(Positions(), torch.randn(4, 6), on="activations", budget=20, jobs=SERIAL)
    assert "no row for each input: places" in single.conclusion()


def test_training_meets_fresh_faults_and_learns_through_them():
    model, x = Ones(), torch.zeros(40, 1)
    wear, rule = Wear("dead", "activations", Exactly(1)), outlast.Backprop(0.01, momentum=0)
    outlast.train(model, (x, torch.full((40, 8), 2.0)), Resampled(wear), epochs=2, batch_size=40, rule=rule)
    first, second = (each == 0 for each in model.seen[-2:])
    assert first.sum(1).tolist() == second.sum(1).tolist() == [1] * 40
    assert not torch.equal(first, second)
    assert (model(x) > 1).all()


@pytest.mark.parametrize("on", ["links", "activations"])
def test_resampled_rows_stay_rows_where_the_kernel_would_have_trained(on, monkeypatch):
    with seeded(0):
        model, x = nn.Sequential(nn.Linear(3, 4), nn.Sigmoid()), torch.randn(40, 3)
    seen, sigmoid = [], torch.sigmoid
    monkeypatch.setattr(
        torch,
        "sigmoid",
        lambda sums: seen.append(model[0].weight == 0 if on == "links" else sums == 0) or sigmoid(sums),
    )
    wear = Wear(Block("dead", (1, None)), on, Exactly(1))
    outlast.train(
        model, (x, torch.rand(40, 4)), Resampled(wear), epochs=1, batch_size=1, rule=outlast.Backprop()
    )
    assert [int(dead.all(1).sum()) for dead in seen[-40:]] == [1] * 40


def transient(fault="bitflip", when=Exactly(1)):  # noqa: B008
    return Wear(fault, "activations", when)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, data: transient().sample(model), "Use assess or sweep"),
        (lambda model, data: outlast.train(model, data, transient()), "Resampled"),
        (lambda model, data: outlast.harden(model, data, transient()), "transient"),
        (lambda model, data: outlast.lifetime(model, data, transient(), strategies="single"), "transient"),
        (lambda model, data: Wear("dead", ("links", "activations")), "cannot share"),
        (lambda model, data: Resampled(transient(), horizon=5), "no horizon"),
        (lambda model, data: outlast.train(model, data, Resampled(transient(when=FIT(1, 1)))), "or Poisson"),
        (lambda model, data: outlast.train(model, data, Resampled(transient("dead", Exactly(3)))), "only 2"),
        (lambda model, data: outlast.train(model, data, Resampled(transient("drift"))), "Drift"),
        (lambda model, data: outlast.train(model, data, Resampled(transient(BitFlip([32])))), "no bit 32"),
    ],
)
def test_what_cannot_be_done_is_refused(call, message):
    with seeded(0):
        model, x = nn.Sequential(nn.Linear(3, 2)), torch.randn(40, 3)
    with pytest.raises(InputError, match=message):
        call(model, (x, (x[:, 0] > 0).long()))


@pytest.fixture(scope="module")
def writer():
    transformers = pytest.importorskip("transformers")
    shape = {"vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    with seeded(0):
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, eos_token_id=None)).eval()


def written(model, name, index):
    """Five tokens of a prompt and four more, and the scores that each of those came from."""
    row = {"tensor": [name], "index": index, "fault": "stuck", "value": 50, "site": "activation"}
    prompt, options = torch.arange(2, 12).view(2, 5), {"output_logits": True, "return_dict_in_generate": True}
    with damage(model, Schedule.from_frame(pd.DataFrame(row))) if name else nullcontext():
        found = model.generate(prompt, attention_mask=prompt > 0, max_new_tokens=4, pad_token_id=1, **options)
    return found.sequences, torch.stack(found.logits, 1)


@pytest.mark.parametrize(
    ("name", "width", "token"),
    [
        *(("transformer.h.0.mlp.c_proj", 16, token) for token in (0, 2, 6)),
        ("lm_head", 40, 4),
        ("lm_head", 40, 6),
    ],
)
def test_a_fault_strikes_its_own_token_once_while_generating_with_a_cache(writer, name, width, token):
    tokens, scores = written(writer, name, token * width + 3)

    def stick(module, args, output):
        output[:, token, 3] = 50

    with torch.no_grad(), writer.get_submodule(name).register_forward_hook(stick):
        torch.testing.assert_close(scores, writer(tokens).logits[:, 4:-1], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(scores, written(writer, None, 0)[1], atol=0.01)


def test_a_fault_at_a_token_that_never_came_is_reported(writer):
    with pytest.warns(UserWarning, match="never struck"):
        written(writer, "transformer.h.0.mlp.c_proj", 8 * 16)
