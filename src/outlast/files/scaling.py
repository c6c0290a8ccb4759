"""Scaling that is part of the model, so that it is saved with it and applied wherever the model goes."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from outlast.errors import InputError
from outlast.files.dataset import Dataset


class _Affine(nn.Module):
    offset: Tensor
    gain: Tensor

    def __init__(self, offset: Tensor, gain: Tensor) -> None:
        super().__init__()
        # Buffers, which do not train.
        self.register_buffer("offset", offset)
        self.register_buffer("gain", gain)


class Scale(_Affine):
    """Flattens each row of raw inputs, and brings it to the network's scale."""

    def forward(self, x: Tensor) -> Tensor:
        return (x.flatten(1) - self.offset) * self.gain


class Unscale(_Affine):
    """Brings a network's outputs back to the units of the targets."""

    def forward(self, y: Tensor) -> Tensor:
        return y / self.gain + self.offset

    def invert(self, targets: Tensor) -> Tensor:
        """The outputs that the network should give for these targets."""
        return (targets - self.offset) * self.gain


def scaled(network: nn.Module, train: Dataset) -> nn.Sequential:
    """`network` behind a `scale` fitted on the training rows; for regression, with an `unscale` after it.

    Each number in a table is standardised on its own. Pixels and other unnamed inputs are centred, and share
    one deviation unless their ranges are far apart, so that an almost constant pixel is not magnified.
    """
    if not isinstance(train.inputs, Tensor):
        raise InputError("Outlast trains networks on tables and images only. Name a model for this data.")
    rows = train.inputs.flatten(1).float()
    offset, gain = standardising(rows)
    if train.schema.columns:
        is_category = [bool(c.categories) for c in train.schema.columns for _ in c.categories or [c.name]]
        gain[torch.tensor(is_category)] = 1
    elif train.inputs.ndim > 2 or _share_a_range(rows):
        gain[:] = 1 / (rows.var(0, correction=0).mean().sqrt() or 1)
    layers: dict[str, nn.Module] = {"scale": Scale(offset, gain), "network": network}
    if train.task == "regression":
        layers["unscale"] = Unscale(*standardising(train.pair[1]))
    model = nn.Sequential(OrderedDict(layers)).to(rows.device).train(network.training)
    train.schema.attach(model)
    return model


def standardising(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean, and the gain that gives it a deviation of 1."""
    deviation, mean = torch.std_mean(rows, 0, correction=0)
    # A column that is constant in these rows may vary in later ones, on about the scale of its value.
    constant = deviation <= 1e-14 * mean.abs()
    return mean, 1 / torch.where(constant, mean.abs().clamp(min=1), deviation)


def _share_a_range(rows: Tensor) -> bool:
    """Whether most columns span about as much as the widest does, as the pixels of flattened images do."""
    spans = rows.amax(0) - rows.amin(0)
    return bool(spans.median() >= spans.max() / 2)
