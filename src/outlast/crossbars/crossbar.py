"""The design of an analog chip, and mapping a model to it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from outlast.checksums import write_checked
from outlast.copying import copied
from outlast.crossbars.layers import connect, tiles_name, tiles_of
from outlast.crossbars.tiles import Tiles
from outlast.errors import InputError, listing, require_count
from outlast.faults.components import fits
from outlast.faults.sites import sites_of

_CELLS_FORMAT = "1"


@dataclass(frozen=True)
class Crossbar:
    """A chip that holds weights as conductances, in tiles, with a digital gain for each output.

    Args:
        levels: How many conductances a cell can be given, evenly spaced from off (0) to fully on (1).
        differential: Whether a weight is the difference of two cells, or else one cell less half its range.
        tile: The most inputs, and the most outputs, of one tile.

    >>> import outlast, torch
    >>> analog = outlast.Crossbar(levels=16).map(torch.nn.Linear(4, 3))
    >>> analog.crossbar.cells.shape, outlast.Wear("stuck", on="cells").components(analog)
    (torch.Size([4, 6]), 24)
    """

    levels: int = 16
    differential: bool = True
    tile: int = 256

    def __post_init__(self) -> None:
        require_count("levels", self.levels, 2, 2**15)
        require_count("tile", self.tile, 1, 2**15)

    def map(self, model: nn.Module, exclude: str | Sequence[str] = ()) -> nn.Module:
        """A copy of a model, in which cells hold the weights of linear, convolution and attention layers.

        All else stays digital, and so does a weight that is tied to an embedding.

        Args:
            model: A model with floating-point weights. It stays as it is.
            exclude: Patterns for the names of layers to keep digital, as in `Wear`.
        """
        if not isinstance(model, nn.Module):
            raise InputError(f"Expected a torch.nn.Module to map; got {type(model).__name__}.")
        if tiles_of(model):
            raise InputError("The model is on a crossbar already. Map the one that it was made from.")
        if any(type(vars(each).get("forward")).__module__.startswith("outlast.") for each in model.modules()):
            raise InputError("The model has codes, guards or checks. Map the plain model, and harden that.")
        with torch.inference_mode(False):
            model = copied(model)
            for holders in _weights(model, [exclude] if isinstance(exclude, str) else exclude):
                layer, name = holders[0]
                layout = _layouts(layer)[name]
                tiles = Tiles(
                    getattr(layer, name), int(self.levels), bool(self.differential), int(self.tile), *layout
                )
                for layer, name in holders:
                    delattr(layer, name)
                    layer.add_module(tiles_name(name), tiles.train(layer.training))
        connect(model)
        return model

    @staticmethod
    def export(model: nn.Module, path: str | os.PathLike[str]) -> None:
        """Write the level of each cell, and each crossbar's `gain`, `rows`, `columns` and `flipped`.

        Args:
            model: A mapped model, which may be compensated.
            path: The safetensors file, which is replaced whole or not at all.
        """
        tensors: dict[str, torch.Tensor] = {}
        metadata = {"outlast cells": _CELLS_FORMAT}
        for name, tiles in require_tiles(model).items():
            levels = (tiles.cells.detach().float().clamp(0, 1) * (tiles.levels - 1)).round()
            own = dict(tiles.named_buffers(), gain=tiles.gain.detach())
            own["levels"] = levels.to(torch.uint8 if tiles.levels <= 256 else torch.int16)
            tensors |= {f"{name}.{key}": value.cpu().contiguous() for key, value in own.items()}
            metadata[name] = repr(Crossbar(tiles.levels, tiles.differential, tiles.tile))
        write_checked(Path(path), tensors, metadata)


def require_tiles(model: nn.Module) -> dict[str, Tiles]:
    """A model's tiles by name. A model with none is refused."""
    if not (tiles := tiles_of(model)):
        raise InputError("The model has no cells. Map it first: outlast.Crossbar().map(model).")
    return tiles


def _layouts(layer: nn.Module) -> dict[str, tuple[int, bool]]:
    """The weights that a layer multiplies by: the groups of each, and whether its first axis is inputs."""
    if isinstance(layer, nn.MultiheadAttention):
        apart = {f"{part}_proj_weight": (1, False) for part in "qkv"}
        return apart if layer.in_proj_weight is None else {"in_proj_weight": (3, False)}
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return {"weight": (layer.groups, False)}
    if isinstance(layer, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        return {"weight": (layer.groups, True)}
    if any(
        kind.__module__.startswith("transformers.") and kind.__name__ == "Conv1D"
        for kind in type(layer).__mro__
    ):
        return {"weight": (1, True)}
    return {"weight": (1, False)} if isinstance(layer, nn.Linear) else {}


def _weights(model: nn.Module, exclude: Sequence[str]) -> list[tuple[tuple[nn.Module, str], ...]]:
    """For each weight to map, the layers that share it, and its name in each."""
    known = {
        f"{path}.{name}".lstrip("."): getattr(layer, name)
        for path, layer in model.named_modules()
        for name in _layouts(layer)
    }
    for pattern in exclude:
        if not fits(known, [pattern]):
            raise InputError(f"The pattern {pattern!r} fits no layer to map. These could: {listing(known)}.")
    sites, chosen = sites_of(model), [name for name in known if not fits([name], exclude)]
    if unfit := [name for name in chosen if not _is_plain(known[name])]:
        raise InputError(
            f"Cannot map {listing(unfit)}: they are quantised, parametrised, not initialised or not finite. "
            "Map the plain float model, or leave them out with `exclude`."
        )
    shared = (
        sites[name] for name in chosen if sites[name].name == name and not fits(sites[name].names, exclude)
    )
    found = [site.holders for site in shared if all(name in _layouts(layer) for layer, name in site.holders)]
    if not found:
        raise InputError(
            "The model has no linear or convolution layers to map. An exported or quantised model hides "
            "them: map the PyTorch model that it was made from."
        )
    return found


def _is_plain(weight: torch.Tensor) -> bool:
    is_parameter = type(weight) is nn.Parameter and not weight.is_meta
    return is_parameter and weight.is_floating_point() and bool(weight.isfinite().all())
