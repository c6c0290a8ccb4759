"""Exported models in campaigns, and under the command with a folder of images."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from files.exported_models import example, pt2e, write_onnx, write_pt2
from PIL import Image
from torch import nn
from torch.testing import assert_close
from typer.testing import CliRunner

import outlast
from outlast.campaigns import campaign
from outlast.cli.app import app
from outlast.files.data import load_alike


@pytest.fixture(autouse=True)
def _traced(monkeypatch):
    monkeypatch.setattr(campaign, "_FEW_FAULTS", -1)


@pytest.mark.parametrize(
    ("kind", "form", "batch"),
    [
        ("cnn", "onnx", 1),
        ("attention", "onnx", 4),
        ("bert", "onnx", 1),
        ("bert", "onnx", None),
        ("bert", "pt2", 1),
        ("cnn", "pt2e", 7),
    ],
)
def test_the_graph_route_finds_what_editing_the_bytes_does(tmp_path, kind, form, batch):
    model, inputs = example(kind)
    if form == "onnx":
        path = write_onnx(tmp_path / "net.onnx", model, inputs, batch)
    else:
        path = write_pt2(
            tmp_path / "net.pt2", pt2e(model, inputs) if form == "pt2e" else model, inputs, batch
        )
    loaded = outlast.load(path).requires_grad_(False)
    healthy, flips, expected = loaded(*inputs).argmax(1), [], []
    for name, tensor in loaded.state_dict().items():
        last = tensor.view(-1).view(torch.uint8)[-1:]
        last ^= 0x40
        outputs = loaded(*inputs)
        expected.append(((outputs.argmax(1) != healthy) | outputs.isnan().any(1)).tolist())
        last ^= 0x40
        flips.append({"tensor": name, "index": tensor.numel() - 1, "bit": 8 * tensor.itemsize - 2})
    schedule = outlast.Schedule.from_frame(pd.DataFrame(flips).assign(fault="bitflip"))
    found = outlast.replay(loaded, inputs, schedule, task=outlast.Classification(), jobs=outlast.Jobs(1))
    assert found.route.startswith("graph")
    assert np.any(expected)
    assert found.changed.tolist() == expected


@pytest.fixture
def folder(tmp_path):
    """A wide image whose middle is orange, and a grey one of the model's size."""
    (folder := tmp_path / "images").mkdir()
    wide = Image.new("RGB", (96, 24), "blue")
    wide.paste((255, 102, 0), (24, 0, 72, 24))
    wide.save(folder / "a.png")
    Image.new("L", (12, 12), 51).save(folder / "b.png")
    return folder


def test_images_are_fitted_to_the_model_and_normalised_on_request(tmp_path, folder):
    model = outlast.load(write_pt2(tmp_path / "net.pt2", *example("cnn")))
    pixels = torch.tensor([[1, 0.4, 0], [0.2, 0.2, 0.2]])[..., None, None].expand(2, 3, 12, 12)
    plain = outlast.load_data(folder, model=model)
    assert_close(plain.inputs, pixels)
    assert "--normalise" in plain.notes[-1]

    data = outlast.load_data(folder, model=model, normalise="0.5,0,0/0.25")
    assert_close(data.inputs, 4 * pixels - torch.tensor([2, 0, 0])[:, None, None])
    assert_close(load_alike(folder, data, model).inputs, data.inputs)


@pytest.mark.parametrize("how", ["cifar", "0.5", "0.5/0", "0,0/1", "nan/1"])
def test_a_bad_normalisation_is_refused(tmp_path, how):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    with pytest.raises(outlast.InputError, match="Give imagenet"):
        outlast.load_data(tmp_path, normalise=how)


def test_only_images_are_normalised():
    with pytest.raises(outlast.InputError, match="Only images"):
        outlast.load_data("iris", model=nn.Linear(4, 3), normalise="imagenet")


def test_the_command_takes_an_exported_file(tmp_path, folder):
    model = write_onnx(tmp_path / "net.onnx", *example("cnn"))
    words = ["assess", folder, "--model", model, "--normalise", "imagenet", "--budget", 200, "--workers", 1]
    result = CliRunner().invoke(app, [*map(str, words), "--json", "--out", str(tmp_path / "out")])
    assert json.loads(result.stdout)["route"].startswith("graph")
    assert "means [0.485, 0.456, 0.406]" in result.stderr
