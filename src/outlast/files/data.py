"""One call for every kind of data."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from outlast import batches
from outlast.cluster.cluster import first_member
from outlast.errors import InputError, listing, require_choice, require_count
from outlast.examples import as_inputs
from outlast.files import arrays, hub
from outlast.files.annotations import annotations_of, is_detector
from outlast.files.dataset import Dataset, Schema
from outlast.files.embedded import EMBEDDED
from outlast.files.exported.program import Program
from outlast.files.normalising import normalised
from outlast.files.tables import SUFFIXES
from outlast.files.tabular import read_table
from outlast.files.targets import Expected
from outlast.files.text import plain_key
from outlast.heads import heads_of
from outlast.modules import forward, in_mode, seeded
from outlast.tasks.choice import TASKS
from outlast.tasks.probe import on_few_rows


def load_data(
    source: str | os.PathLike[str] | pd.DataFrame,
    target: str | None = None,
    task: str | None = None,
    *,
    ignore: Sequence[str] = (),
    model: nn.Module | None = None,
    drop_incomplete: bool = False,
    normalise: str | None = None,
    image_size: tuple[int, int] | None = None,
) -> Dataset:
    """Read an embedded set, a table or DataFrame, an .npz or IDX file, a folder of images, or lines of text.

    Args:
        source: A path, a DataFrame, or "digits", "iris" or "spheres". A detector's images may have YOLO
            labels, or be named by a file of COCO labels.
        target: The column or array to predict, or "none" for unlabelled data. By default the last column.
        task: The name of the task, such as "classification" or "regression". It decides how the target is
            read, and is the default task of the calls that get the data.
        ignore: Columns or arrays to leave out.
        model: The data is read as this model expects, and is checked against it.
        drop_incomplete: Leave out a table's rows that lack a value. By default they are refused.
        normalise: For images: "imagenet", or means and deviations such as "0.5/0.25" or, by channel,
            "0.5,0.4,0.3/0.2,0.2,0.2".
        image_size: For a detector: the height and width to stretch each image to.

    >>> data = load_data("iris")
    >>> len(data), data.task, data.classes
    (150, 'classification', ('setosa', 'versicolor', 'virginica'))
    """
    if task is not None:
        require_choice("task", task, TASKS)
    # A DataFrame's columns may be labelled with numbers.
    ignore = [ignore] if isinstance(ignore, str) else list(map(str, ignore))
    target = None if target is None else str(target)
    if _holds_scenes(source, task, model, image_size):
        data = _scenes(Path(source), target, ignore, model, image_size)  # type: ignore[arg-type]
    elif image_size is not None:
        raise InputError("--image-size is for a detector's images. If these are, pass --task detection.")
    else:
        data = _load(source, target, ignore, model, _expected(task, model), drop_incomplete, task)
    return replace(_with_normalisation(data, normalise, source, model), named_task=task)


def load_alike(
    source: str | os.PathLike[str] | pd.DataFrame, other: Dataset, model: nn.Module | None
) -> Dataset:
    """Read the columns, target and task of `other` from a second source, unless the model knows its own."""
    if isinstance(other.targets, dict):  # Objects, whose classes the model names.
        height, width = batches.tensors(other.inputs)[0].shape[-2:]
        size = None if batches.has_sizes(other.inputs) else (height, width)
        return load_data(source, task="detection", model=model, normalise=other.normalised, image_size=size)
    expected = _expected(other.task, model)
    if not expected.layout.columns:
        expected = replace(expected, layout=other.schema)
    are_indices = other.classes == tuple(map(str, range(len(other.classes))))
    if model is not None and not (expected.classes or are_indices):
        expected = replace(expected, classes=other.classes)
    data = _with_normalisation(_load(source, None, [], model, expected), other.normalised, source, model)
    return replace(data, named_task=other.named_task)


def _holds_scenes(source: Any, task: str | None, model: nn.Module | None, size: object) -> bool:
    """Whether these are a detector's images. Unlabelled ones stay as Hugging Face batches them."""
    if not isinstance(source, str | os.PathLike) or source in EMBEDDED or task not in (None, "detection"):
        return False
    if not (path := Path(source)).is_dir():
        return path.is_file() and path.suffix.lower() == ".json"
    if task or not is_detector(model):
        return bool(task)
    return bool(size or not hub.origin(model) or annotations_of(path, sorted(path.rglob("*.*"))))


def _scenes(
    path: Path, target: str | None, ignore: list[str], model: nn.Module | None, size: tuple[int, int] | None
) -> Dataset:
    from outlast.files.media import read_scenes

    if ignore or target not in (None, "none"):
        raise InputError(f"{path} has no columns to ignore, or to take a target from.")
    if size is not None and not (isinstance(size, tuple | list) and len(size) == 2):
        raise InputError(f"image_size is a height and a width; got {size!r}.")
    for side in size or ():
        require_count("Each side of image_size", side)
    data = read_scenes(path, model, size and (size[0], size[1]), labelled=not target)
    return data if model is None else replace(data, inputs=as_inputs(data.inputs, model))


def _with_normalisation(data: Dataset, how: str | None, source: Any, model: nn.Module | None) -> Dataset:
    is_folder = isinstance(source, str | os.PathLike) and source not in EMBEDDED and Path(source).is_dir()
    if how is None:
        if is_folder and model is not None and isinstance(first_member(model), Program):
            hint = "Images are not normalised. If the model needs it, pass --normalise, such as imagenet."
            return replace(data, notes=(*data.notes, hint))
        return data
    if is_folder and hub.origin(model) is not None:
        raise InputError("The model's own image processor normalises its images. Leave out --normalise.")
    return normalised(data, how)


def _load(
    source: Any,
    target: str | None,
    ignore: list[str],
    model: nn.Module | None,
    expected: Expected,
    drop_incomplete: bool = False,
    task: str | None = None,
) -> Dataset:
    if isinstance(source, str) and source in EMBEDDED:
        data = _embedded(source, target, task, ignore)
    elif (table := _as_table(source, model)) is not None:
        data = read_table(table, target, ignore, model, expected, drop_incomplete)
    else:
        data = _read(Path(source), target, ignore, model, expected)
    if data.targets is None and expected.classes:  # They name the model's answers.
        data = replace(data, schema=replace(data.schema, classes=expected.classes))
    return data if model is None else _fitted_to(model, data, expected)


def _embedded(name: str, target: str | None, task: str | None, ignore: list[str]) -> Dataset:
    data = EMBEDDED[name]()
    if ignore or task == "regression" or plain_key(target or "none") not in ("none", data.schema.target):
        raise InputError(
            f"{name} is an embedded set, with fixed columns and the classes of {data.schema.target}."
        )
    return replace(data, targets=None) if target == "none" else data


def _expected(task: str | None, model: nn.Module | None) -> Expected:
    if model is None:
        return Expected(task)
    schema = Schema.of(model) or Schema()
    if schema.classes or schema.target:
        task = task or ("classification" if schema.classes else "regression")
        return Expected(task, schema.classes, True, schema)
    origin = hub.origin(model)
    return Expected(task, () if origin is None else hub.classes(origin), True, schema)


def _as_table(source: object, model: nn.Module | None) -> Path | pd.DataFrame | None:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return (
            path if path.suffix.lower() in SUFFIXES and path.is_file() and not _is_text(path, model) else None
        )
    if not isinstance(source, pd.DataFrame):
        raise InputError(
            f"Expected a path, an embedded set's name or a DataFrame; got {type(source).__name__}."
        )
    return source


def _is_text(path: Path, model: nn.Module | None) -> bool:
    return path.suffix.lower() == ".txt" and hub.origin(model) is not None


def _read(
    path: Path, target: str | None, ignore: list[str], model: nn.Module | None, expected: Expected
) -> Dataset:
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. The embedded sets are: {listing(EMBEDDED)}.")
    if suffix == ".npz":
        return arrays.read_npz(path, target, ignore, expected)
    is_text = _is_text(path, model)
    if not (is_text or path.is_dir() or arrays.IDX_NAME.search(path.name)):
        raise InputError(
            f"Cannot tell what {path} holds. Save it as .csv, .tsv, .xlsx, .parquet, .npz, .idx or .txt, "
            "or name a folder of images."
        )
    if ignore:
        raise InputError(f"{path} has no columns to ignore.")
    if not (is_text or path.is_dir()):
        return arrays.read_idx(path, target, expected)
    if target not in (None, "none"):
        raise InputError(f"{path} has no columns to take a target from.")
    from outlast.files.media import read_images, read_lines

    if is_text:
        return read_lines(path, hub.origin(model), expected.task)
    return read_images(path, model, expected, labelled=not target)


def _fitted_to(model: nn.Module, data: Dataset, expected: Expected) -> Dataset:
    """The data in the model's number type, once the model has shown that it can answer it."""
    data = replace(data, inputs=as_inputs(data.inputs, model))
    if expected.task == "generation":  # Only the task can run the model.
        return data
    try:
        heads = _trial(model, data)
    except InputError:
        # Whole numbers in a file are token indices to some models and measurements to others.
        floats = as_inputs(batches.each(torch.Tensor.float, data.inputs), model)
        if all(tensor.is_floating_point() for tensor in batches.tensors(data.inputs)) or hub.origin(model):
            raise
        data = replace(data, inputs=floats)
        heads = _trial(model, data)
    if len(heads) != 1 or not isinstance(answers := heads[0], torch.Tensor) or not answers.ndim:
        return data  # Only a task can say what fits these.
    width = answers[0].numel()
    if data.task == "regression" and answers.ndim <= 2:
        data = replace(data, targets=data.pair[1].flatten(1))
    if expected.task is None and data.task == "regression" and width != data.outputs:
        raise InputError(
            f"The model gives {width} outputs a row, but the target was read as {data.outputs} to predict by "
            "regression. If it holds classes, say so with --task classification."
        )
    if (
        answers.ndim <= 2
        and data.task == "classification"
        and (needed := int(data.pair[1].max()) + 1) > max(width, 2)
    ):
        raise InputError(
            f"The model gives {width} outputs a row, but the labels need {needed}. Numbers are taken as "
            "class indices, which count from 0. If they are values to predict, say so with --task regression."
        )
    are_placed_by_name = not expected.classes and not all(map(str.isdecimal, data.classes))
    if are_placed_by_name and answers.ndim == 2 and len(data.classes) < width:
        raise InputError(
            f"The model has {width} outputs and no names for them, but the data has only the classes "
            f"{listing(data.classes)}. Label the data with the outputs' numbers, counting from 0."
        )
    return data


def _trial(model: nn.Module, data: Dataset) -> list[Any]:
    with torch.no_grad(), in_mode(model, training=False), seeded(0):
        output = on_few_rows(lambda rows: forward(model, batches.each(torch.clone, rows)), data.inputs)
    return list(heads_of(output).values())
