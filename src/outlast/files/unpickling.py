"""Reading what `torch.save` wrote, without running code from it."""

import importlib
import pickle
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch

from outlast.errors import InputError


def tensors_only(file: Path | IO[bytes], name: str) -> Any:
    """Tensors, torchao's among them, in plain containers on the CPU."""
    try:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if "torchao" not in str(error):
                raise
        with suppress(ImportError):  # It tells PyTorch which of its classes are safe, but is slow to import.
            importlib.import_module("torchao.quantization")
        if not isinstance(file, Path):
            file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise InputError(
            f"Cannot read {name} as tensors alone: it is damaged, or holds pickled objects, which could run "
            "code. Save model.state_dict() instead."
        ) from error
