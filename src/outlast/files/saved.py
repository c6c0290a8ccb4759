"""Models in one safetensors file, whose header describes the architecture as JSON."""

import copy
import json
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from outlast.errors import InputError
from outlast.files.architecture import Reader, Writer
from outlast.files.dataset import Dataset, Schema
from outlast.hardening.description import attach, describe
from outlast.jobs.atomic import replacing

FILE_NAME = "model.safetensors"
VERSION = 1


def save(model: nn.Module, path: str | os.PathLike[str], data: Dataset | None = None) -> None:
    """Write a model, a hardened one or a cluster. With `data`, its column and class names go along."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module to save; got {type(model).__name__}.")
    if data is not None:
        model = copy.copy(model)
        _names(model, data).attach(model)
    writer = Writer(model)
    header = json.dumps({"version": VERSION, "model": writer.describe(), "protections": describe(model)})
    with replacing(Path(path)) as scratch:
        try:
            save_file(writer.tensors, scratch, {"outlast": header})
        except SafetensorError as error:
            raise OSError(str(error)) from error


def _names(model: nn.Module, data: Dataset) -> Schema:
    """The data's names and, where it has none, those that the model remembers."""
    given, known = data.schema, Schema.of(model) or Schema()
    classes = given.classes if data.task == "regression" else given.classes or known.classes
    return Schema(given.columns or known.columns, given.target or known.target, classes)


def load(path: str | os.PathLike[str], like: nn.Module | None = None) -> nn.Module:
    """Read what `save` wrote, onto the CPU. Nothing is unpickled, and no code comes from the file.

    A model with classes of your own needs `like`: any model built from the same code, which is left as it is.

    >>> import tempfile, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU())
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(model, f"{folder}/model.safetensors")
    ...     torch.equal(load(folder)[0].weight, model[0].weight)
    True
    """
    path = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
    if not is_saved(path):
        raise InputError(
            f"{path} is not a model that Outlast saved." if path.exists() else f"There is no file {path}."
        )
    try:
        header = json.loads(_metadata(path)["outlast"])
        if header["version"] != VERSION:
            raise InputError(f"{path} has format version {header['version']}; this Outlast reads {VERSION}.")
        # Cloned, since the tensors of a mapped file change if the file does.
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        model = Reader(tensors, like).build(header["model"])
        stored = model.state_dict()
        attach(model, header["protections"])
        model.load_state_dict(stored)  # The check bits as they were saved, faults and all.
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, ImportError) as error:
        raise InputError(f"The description of the model in {path} is damaged: {error!r}") from error
    return model


def is_saved(path: Path) -> bool:
    """Whether `save` wrote this file."""
    try:
        return path.is_file() and "outlast" in _metadata(path)
    except SafetensorError:
        return False


def _metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
        return dict(file.metadata() or {})
