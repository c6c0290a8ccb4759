"""Reading what `torch.save` wrote, without running code from it."""

import importlib
import pickle
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch

from outlast.errors import InputError


def import_torchao() -> None:
    """Load torchao's tensor classes, if it is installed. That is slow, so it waits until a file names one."""
    for module in ("torchao.quantization", "torchao.prototype.quantization.int4"):
        with suppress(ImportError):
            importlib.import_module(module)


def tensors_only(file: Path | IO[bytes], name: str) -> Any:
    """Tensors, torchao's among them, in plain containers on the CPU."""
    try:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if "torchao" not in str(error):
                raise
        import_torchao()  # It tells PyTorch which of its classes are safe.
        if not isinstance(file, Path):
            file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise InputError(
            f"Cannot read {name} as tensors alone: it is damaged, or holds pickled objects, which could run "
            "code. Save model.state_dict() instead."
        ) from error
