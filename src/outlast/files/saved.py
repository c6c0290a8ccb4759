"""Models in one safetensors file, whose header describes the architecture as JSON."""

import copy
import json
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import nn

from outlast.checksums import read_checked, require_format, write_checked
from outlast.errors import InputError
from outlast.files.architecture import ArchitectureReader, ArchitectureWriter
from outlast.files.dataset import Dataset, Schema
from outlast.files.exported.reading import is_exported, read_exported
from outlast.hardening.description import attach, describe

FILE_NAME = "model.safetensors"
VERSION = 3


def save(model: nn.Module, path: str | os.PathLike[str], data: Dataset | None = None) -> None:
    """Write a model, which may be quantised, hardened or a cluster, with a checksum.

    Args:
        model: What to save.
        path: The safetensors file, which is replaced whole or not at all.
        data: Data whose column and class names go along.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module to save; got {type(model).__name__}.")
    if data is not None:
        model = copy.copy(model)
        _names(model, data).attach(model)
    writer = ArchitectureWriter(model)
    header = json.dumps({"version": VERSION, "model": writer.describe(), "protections": describe(model)})
    write_checked(Path(path), writer.tensors, {"outlast": header})


def _names(model: nn.Module, data: Dataset) -> Schema:
    """The data's names and, where it has none, those that the model remembers."""
    given, known = data.schema, Schema.of(model) or Schema()
    classes = given.classes if data.task == "regression" else given.classes or known.classes
    return Schema(given.columns or known.columns, given.target or known.target, classes)


def load(path: str | os.PathLike[str], like: nn.Module | None = None) -> nn.Module:
    """Read what `save` wrote, or an .onnx or .pt2 file, onto the CPU. No code comes from the file.

    Args:
        path: The file, or the folder that holds `model.safetensors`. A damaged file is refused.
        like: For a model with classes or hooks of your own, any model built from the same code. It is left
            as it is.

    >>> import tempfile, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU())
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(model, f"{folder}/model.safetensors")
    ...     torch.equal(load(folder)[0].weight, model[0].weight)
    True
    """
    path = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if is_exported(path):
        return read_exported(path)
    tensors, metadata = read_checked(path)
    if "outlast" not in metadata:
        raise InputError(f"{path} is not a model that Outlast saved.")
    try:
        header = json.loads(metadata["outlast"])
        require_format(path, metadata, header["version"], VERSION)
        model = ArchitectureReader(tensors, like).build(header["model"])
        if header["protections"]:
            stored = model.state_dict()
            attach(model, header["protections"])
            model.load_state_dict(stored)  # The check bits as they were saved, faults and all.
    except InputError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
        ImportError,
        SyntaxError,
    ) as error:
        raise InputError(f"The description of the model in {path} is damaged: {error!r}") from error
    return model


def is_saved(path: Path) -> bool:
    """Whether this file is for `load`: `save` wrote it, or it is too damaged to tell, which `load` says."""
    if not path.is_file():
        return False
    try:
        with safe_open(path, "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
            return "outlast" in (file.metadata() or {})
    except SafetensorError:
        return path.suffix.lower() == ".safetensors"
