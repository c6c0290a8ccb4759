"""A mapped model against plain loops over its exported cells."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hardening.shortcuts import hardened, predict
from safetensors.torch import load_file
from torch import nn

import outlast
from outlast import Crossbar, Exactly, InputError, Wear, damage
from outlast.modules import seeded


def stuck(model, fraction=0.2, seed=0):
    return Wear("stuck", on="cells", when=Exactly(fraction=fraction)).sample(model, seed=seed)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.across = nn.MultiheadAttention(8, 2), nn.MultiheadAttention(8, 2)

    def forward(self, x):
        x = x.transpose(0, 1)
        return self.across(self.own(x, x, x)[0][:2], x, x)[0].mean(0)


def convolutional():
    layers = (
        *(nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(
            nn.Conv2d(8, 12, (2, 3), stride=2, dilation=(2, 1), groups=2),
            nn.ConvTranspose2d(12, 4, 2, groups=2),
        ),
    )
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 5)), torch.randn(64, 2, 6, 6)


def language():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 11, "n_positions": 12, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None, initializer_range=0.3)
    return transformers.GPT2LMHeadModel(config), {"input_ids": torch.randint(11, (64, 5))}


MODELS = {
    "convolutional": convolutional,
    "attention": lambda: (Attending(), torch.randn(64, 4, 8)),
    "language": language,
}


def build(name):
    with seeded(0):
        model, x = MODELS[name]()
    return model.eval(), x


@pytest.mark.parametrize("differential", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_fine_cells_compute_what_the_model_does(name, differential):
    model, x = build(name)
    analog = Crossbar(2**15, differential, tile=5).map(model)
    torch.testing.assert_close(predict(analog, x), predict(model, x), atol=2e-3, rtol=0)
    digital = {"language": 11 * 8 + 12 * 8}.get(name, 0)  # Embeddings, and the head that is tied to one.
    links = Wear("dead").components(model) - digital
    assert Wear("dead", on="cells").components(analog) == links * (1 + differential)


@pytest.mark.parametrize("name", MODELS)
def test_a_mended_model_is_an_ordinary_one(name, tmp_path):
    model, x = build(name)
    analog = Crossbar(tile=5).map(model)
    chip = stuck(analog)
    mended = hardened(analog, "compensate", chip, x)
    outputs, healthy = predict(mended, x), predict(model, x)
    with damage(mended, chip), damage(analog, chip):
        assert torch.equal(predict(mended, x), outputs)  # Its failed cells already hold what they read.
        assert (outputs - healthy).square().sum() < (predict(analog, x) - healthy).square().sum() / 10
    outlast.save(mended, tmp_path / "model.safetensors")
    loaded = outlast.load(tmp_path, like=model if name == "attention" else None)
    for twin in (loaded, copy.deepcopy(mended), pickle.loads(pickle.dumps(mended))):
        assert torch.equal(predict(twin, x), outputs)
    # The clean weights go along, so it can be mended for another chip.
    other = stuck(analog, seed=1)
    again, fresh = (predict(hardened(each, "compensate", other, x), x) for each in (loaded, analog))
    assert (again - healthy).square().sum() < 1.5 * (fresh - healthy).square().sum()


@pytest.mark.parametrize("differential", [True, False])
def test_a_chip_that_follows_the_export_gives_the_same_outputs(differential, tmp_path):
    with seeded(0):
        model, x = nn.Sequential(nn.Linear(10, 7, bias=False)), torch.randn(30, 10)
    analog = Crossbar(8, differential, tile=4).map(model)
    mended = hardened(analog, "compensate", stuck(analog), x)
    Crossbar.export(mended, tmp_path / "cells.safetensors")
    chip = {
        name.removeprefix("0.crossbar."): each.numpy()
        for name, each in load_file(tmp_path / "cells.safetensors").items()
    }
    assert chip["flipped"].any()
    assert (chip["rows"][:, 0] != np.arange(10) % 4).any()

    outputs = np.zeros((30, 7))
    for down, across in np.ndindex(3, 2):
        ins, outs, width = (
            slice(4 * down, 4 * down + 4),
            slice(4 * across, 4 * across + 4),
            4 + 4 * differential,
        )
        voltages = np.zeros_like(x[:, ins].numpy())
        voltages[:, chip["rows"][ins, across]] = x[:, ins].numpy()
        currents = voltages @ chip["levels"][ins, width * across : width * (across + 1)] / 7
        sums = (
            currents[:, ::2] - currents[:, 1::2] if differential else currents - voltages.sum(1)[:, None] / 2
        )
        outputs[:, outs] += sums[:, chip["columns"][down, outs]] * np.where(
            chip["flipped"][down, outs], -1, 1
        )
    np.testing.assert_allclose(outputs * chip["gain"], predict(mended, x), atol=1e-5)


def test_stuck_cells_are_off_or_fully_on():
    analog = Crossbar().map(nn.Linear(100, 50))
    analog.crossbar.cells.data.fill_(0.4)
    with damage(analog, stuck(analog, 0.5)):
        values, counts = analog.crossbar.cells.unique(return_counts=True)
    assert values.tolist() == pytest.approx([0, 0.4, 1])
    assert counts.tolist() == pytest.approx([4200, 5000, 800], abs=80)


def test_storage_counts_levels_and_routes():
    bits = outlast.inventory(Crossbar(tile=4).map(nn.Linear(10, 7))).set_index("tensor").bits.to_dict()
    routes = {"rows": 10 * 2 * 8, "columns": 3 * 7 * 8, "flipped": 3 * 7 * 8}
    expected = {"cells": 2 * 70 * 4, "gain": 7 * 32, **routes}
    assert bits == {"bias": 7 * 32} | {f"crossbar.{name}": each for name, each in expected.items()}


@pytest.mark.parametrize("wear", [Wear("stuck", "cells"), Wear("bitflip"), Wear("dead", "nodes")], ids=str)
def test_a_campaign_agrees_with_the_loop(wear):
    model, x = build("convolutional")
    analog, x = Crossbar(tile=16).map(model), x[:16]
    analog[-1].bias.data -= predict(analog, x).mean(0)
    faults = Wear(wear.fault, wear.on, Exactly(20)).sample(analog)
    healthy, changed = predict(analog, x).argmax(1), []
    for row in range(len(faults)):
        with damage(analog, faults[[row]]):
            outputs = predict(analog, x)
        changed.append((outputs.argmax(1) != healthy) | outputs.isnan().any(1))
    assert torch.stack(changed).any()
    found = outlast.replay(analog, x, faults, task="classification", jobs=outlast.Jobs(1))
    assert np.array_equal(found.changed, torch.stack(changed))


def test_what_cannot_be_mapped_is_named():
    model = nn.Sequential(nn.Linear(3, 3), nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)))
    with pytest.raises(InputError, match=r"Cannot map 1\.weight"):
        Crossbar().map(model)
    analog = Crossbar().map(model, exclude="1")
    with pytest.raises(InputError, match="already"):
        Crossbar().map(analog)
    with pytest.raises(InputError, match="has codes"):
        Crossbar().map(hardened(model[0], "secded", Wear("bitflip"), None))
    with pytest.raises(InputError, match="no linear or convolution"):
        Crossbar().map(nn.Embedding(3, 3))
    with pytest.raises(InputError, match="have no bits"):
        Wear("stuckbit", "cells", Exactly(1)).sample(analog)
    with pytest.raises(InputError, match="has no cells"):
        stuck(model)


# Level, seconds, and the mean and deviation of a million cells under aihwkit's PCMLikeNoiseModel.
AIHWKIT = [(0, 0, 0.004289, 0.007442), (1, 3600, 0.047671, 0.017586), (8, 31_536_000, 0.266743, 0.041507)]


@pytest.mark.parametrize(("level", "seconds", "mean", "deviation"), AIHWKIT)
def test_phase_change_cells_age_as_in_aihwkit(level, seconds, mean, deviation):
    analog = Crossbar().map(nn.Linear(200, 200))
    analog.crossbar.cells.data.fill_(level / 15)
    cells = outlast.PhaseChange().programmed(analog, seconds).crossbar.cells.detach()
    assert float(cells.mean()) == pytest.approx(mean, abs=0.015 * deviation)
    assert float(cells.std()) == pytest.approx(deviation, rel=0.02)


def test_recalibration_undoes_most_of_the_drift():
    model, x = build("convolutional")
    analog = Crossbar().map(model)
    aged = (outlast.PhaseChange(recalibrates=each).programmed(analog, 3e7) for each in (True, False))
    kept, faded = ((predict(each, x) - predict(analog, x)).square().sum() for each in aged)
    assert kept < faded / 5
