"""A healer that was saved before links were kept to their range."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import outlast

FOLDER = Path(__file__).with_name("format-2")


def test_a_healer_gives_its_outputs_and_carries_on():
    expected = load_file(FOLDER / "expected.safetensors")
    x, model = expected["x"], nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    healer = outlast.Healer.load(FOLDER / "healer.safetensors", model)
    torch.testing.assert_close(healer.answer(x), expected["answer"])
    healer(x)
    assert model[2].weight[0, 0] > 2.5  # What it had beyond the range is not cut off.
    for _ in range(200):
        healer(x)
    before, after = ((each - expected["healthy"]).norm() for each in (expected["answer"], healer.answer(x)))
    assert after < before / 2
