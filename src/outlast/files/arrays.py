"""NumPy archives and IDX files."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from outlast.errors import InputError, listing
from outlast.examples import as_inputs
from outlast.files.dataset import Dataset, Schema
from outlast.files.targets import Expected, as_targets, describe
from outlast.files.text import TextColumn
from outlast.memory_limits import require_memory

IDX_NAME = re.compile(r"[-.]idx\d?(-\w+)?(\.gz)?$", re.IGNORECASE)

_TARGET_NAMES = ("y", "labels", "label", "targets", "target", "arr_1")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_npz(path: Path, target: str | None, ignore: list[str], expected: Expected) -> Dataset:
    """The array `target`, or one named like `y`, as targets, and the rest as the input or named inputs."""
    try:
        with zipfile.ZipFile(path) as archive:
            require_memory(str(path), 2 * sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as stored:
            names = list(stored)
            arrays = {name: np.asarray(stored[name]) for name in names if name not in ignore}
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path} as an archive of plain arrays: {error}") from error
    if target is None:
        target = next((name for name in arrays if name.lower() in _TARGET_NAMES), "none")
    for name in ignore + ([] if target == "none" else [target]):
        if name not in names:
            raise InputError(f"There is no array {name!r} in {path}. It has: {listing(names)}.")
    answers = arrays.pop(target, None)
    if not arrays or (len(arrays) > 1 and not expected.has_model):
        raise InputError(
            f"{path} should hold one array of inputs and one of targets, such as x and y. It has: "
            f"{listing(names)}. Name the targets with --target, and leave arrays out with --ignore."
        )
    inputs = {name: _as_input(array, f"the array {name!r}", expected) for name, array in arrays.items()}
    only = next(iter(inputs.values()))
    return _dataset(only if len(inputs) == 1 else inputs, answers, f"the array {target!r}", expected)


def read_idx(path: Path, target: str | None, expected: Expected) -> Dataset:
    """Images from an IDX file, with labels from the file `target` or the one named like it, as in MNIST."""
    images, notes = _idx_array(path), []
    if images.ndim == 3:
        images = images[:, None]
    inputs = images.astype(np.float32)
    if images.dtype == np.uint8 and images.ndim == 4:
        inputs /= 255
        notes.append("Pixels are read as values from 0 to 1.")
    sibling = path.with_name(re.sub(r"images([-.])idx\d", r"labels\1idx1", path.name))
    if target is None:
        target = str(sibling) if sibling != path and sibling.exists() else "none"
    labels = None if target == "none" else _idx_array(Path(target))
    return _dataset(inputs, labels, Path(target).name, expected, notes)


def _idx_array(path: Path) -> NDArray[Any]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            zeros, kind, dimensions = struct.unpack(">HBB", file.read(4))
            if zeros or kind not in _IDX_TYPES or not dimensions:
                raise ValueError("it does not begin like one")
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            dtype = np.dtype(_IDX_TYPES[kind])
            require_memory(str(path), math.prod(shape) * (dtype.itemsize + 4))
            return np.frombuffer(file.read(math.prod(shape) * dtype.itemsize + 1), dtype).reshape(shape)
    except (struct.error, ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path} as an IDX file: {error}") from error


def _as_input(array: NDArray[Any], what: str, expected: Expected) -> NDArray[Any]:
    if array.dtype.kind not in "biuf":
        raise InputError(f"Inputs must be real numbers, but {what} holds {array.dtype}.")
    # A model may want token indices. Bytes are pixels.
    if expected.has_model and array.dtype.kind == "i":
        return array.astype(np.int64)
    return (array[:, None] if array.ndim == 1 else array).astype(np.float32, copy=False)


def _dataset(
    arrays: Any, answers: NDArray[Any] | None, what: str, expected: Expected, notes: list[str] | None = None
) -> Dataset:
    shared = {n: torch.from_numpy(a) for n, a in arrays.items()} if isinstance(arrays, dict) else None
    data = Dataset(as_inputs(shared or torch.from_numpy(arrays)), notes=tuple(notes or ()))
    if answers is None:
        return data
    if answers.ndim == 0 or len(answers) != len(data):
        raise InputError(f"There are {len(data):,} rows of inputs, but {what} has the shape {answers.shape}.")
    values: TextColumn | NDArray[Any] = answers
    if answers.dtype.kind in "SU" and answers.size == len(answers):
        spellings, codes = np.unique(answers.ravel().astype(str), return_inverse=True)
        values = TextColumn.of(codes, spellings.tolist())
    elif answers.dtype.kind not in "biuf" or not np.isfinite(answers).all():
        raise InputError(f"Targets must be finite numbers or one label a row, which {what} is not.")
    elif expected.task in (None, "classification") and _is_one_hot(answers):
        values, expected = answers.argmax(1), replace(expected, task="classification")
    elif expected.task is None and _are_indices(answers, expected):
        expected = replace(expected, task="classification")
    targets, classes = as_targets(values, what, expected)
    return Dataset(
        data.inputs, targets, Schema(classes=classes), (*data.notes, describe(what, targets, classes))
    )


def _is_one_hot(answers: NDArray[Any]) -> bool:
    if answers.ndim != 2 or answers.shape[1] < 2:
        return False
    return bool(((answers == 0) | (answers == 1)).all() and (answers.sum(1) == 1).all())


def _are_indices(answers: NDArray[Any], expected: Expected) -> bool:
    """Whether integers number a model's outputs, or else count from 0 or 1 with no gap, and repeat."""
    if answers.dtype.kind == "f" or answers.size != len(answers):
        return False
    distinct = np.unique(answers).astype(np.int64)
    is_gapless = distinct[0] in (0, 1) and distinct[-1] - distinct[0] < len(distinct)
    return expected.has_model or bool(is_gapless and len(distinct) < len(answers))
