"""Wrote the files in format-2, with Outlast at commit 528b908. They are never written again."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import outlast

FOLDER = Path(__file__).with_name("format-2")

if __name__ == "__main__":
    torch.manual_seed(0)
    x, model = torch.randn(64, 4), nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3)).eval()
    expected = {"x": x, "healthy": model(x).detach()}
    healer = outlast.Healer(model, x, task="regression")
    model[0].weight.data[:3] = 0
    model[2].weight.data[0, 0] = 3  # Beyond the healthy range, as healing could leave a weight then.
    for _ in range(3):
        healer(x)
    healer.save(FOLDER / "healer.safetensors")
    save_file(expected | {"answer": healer.answer(x)}, FOLDER / "expected.safetensors")
