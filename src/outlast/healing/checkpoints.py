"""A healer's state on disk: one safetensors file, with the structure around the tensors in its header."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outlast.checksums import read_checked, require_format, write_checked
from outlast.errors import InputError

_FORMAT, _VERSION = "outlast healer", 3


def write(path: Path, state: dict[str, Any]) -> None:
    """Save tensors and plain values, nested in dicts and tuples, whole or not at all."""
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        tensors[key := str(len(tensors))] = tensor.detach().clone(memory_format=torch.contiguous_format)
        return {"$tensor": key}

    structure = json.dumps(state, default=set_aside)
    write_checked(path, tensors, {"format": _FORMAT, "version": str(_VERSION), "state": structure})


def read(path: Path, device: torch.device) -> dict[str, Any]:
    """What `write` saved, in this format or an earlier one, with its tensors on `device`."""
    tensors, header = read_checked(path)
    if header.get("format") != _FORMAT:
        raise InputError(f"{path} is not a saved healer.")
    require_format(path, header, header.get("version"), _VERSION)

    def revive(entry: dict[str, Any]) -> Any:
        if "$tensor" in entry:
            return tensors[entry["$tensor"]].to(device)
        return {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}

    return dict(json.loads(header["state"], object_hook=revive))


def bytes_in(state: object) -> int:
    """The memory of every tensor in a nested state."""
    if isinstance(state, dict | list | tuple):
        return sum(map(bytes_in, state.values() if isinstance(state, dict) else state))
    return state.nbytes if isinstance(state, Tensor) else 0
