"""Checksums, and safetensors files that carry one. They find damage; they prove nothing about the author."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from outlast.errors import InputError
from outlast.jobs.atomic import replacing

_KEY = "outlast_checksum"


def checksum(value: object) -> str:
    """The SHA-256 of JSON values, however a file lays them out."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_checked(path: Path, tensors: dict[str, Tensor], header: dict[str, str]) -> None:
    """Write contiguous tensors and a header, with a checksum of both, whole or not at all."""
    with replacing(path) as scratch:
        try:
            save_file(tensors, scratch, header | {_KEY: _checksum_of(tensors, header)})
        except SafetensorError as error:
            raise OSError(str(error)) from error


def read_checked(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, on the CPU, and the header of a file, which must match its checksum if it has one."""
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            # Cloned, since the tensors of a mapped file change if the file does.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, cut short or no safetensors file: {error}") from error
    if _KEY in header and header[_KEY] != _checksum_of(tensors, header):
        raise InputError(f"{path} is damaged: it does not match its checksum. Restore it from a copy.")
    return tensors, header


def require_format(path: Path, header: dict[str, str], version: object, newest: int) -> None:
    """Refuse a format that is too new, or a file that has lost its checksum. Only format 1 had none."""
    if str(version) not in map(str, range(1, newest + 1)):
        raise InputError(
            f"{path} has format version {version}; this Outlast reads 1 to {newest}. Upgrade it."
        )
    if str(version) != "1" and _KEY not in header:
        raise InputError(f"{path} is damaged: it lacks the checksum of format {version}.")


def _checksum_of(tensors: dict[str, Tensor], header: dict[str, str]) -> str:
    contents = {name: (str(each.dtype), each.shape, _sha256(each)) for name, each in tensors.items()}
    return checksum([contents, {key: text for key, text in header.items() if key != _KEY}])


def _sha256(tensor: Tensor) -> str:
    flat = tensor.cpu().as_strided([tensor.numel()], [1])  # `flatten` leaves a lone value any stride.
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()
