"""The user's arrays, tensors and DataLoaders, as checked batches on the model's device."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from outlast import batches
from outlast.batches import IMAGES, SIZES, Batch
from outlast.errors import InputError
from outlast.modules import seeded

_OF_EACH_OBJECT = ("labels", "class_labels", "iscrowd")  # Beside its box, in a detector's labels.


class Loaded:
    """What `load_data` gives. `named_task` is the task that the user named in reading it, if any."""

    inputs: Batch
    targets: Any
    named_task: str | None


def as_inputs(x: Any, model: nn.Module | None = None) -> Batch:
    """Inputs, in the model's float type."""
    if (pair := _unpacked(x)) is not x:
        x, _ = pair
    if isinstance(x, list) and len({getattr(each, "shape", ()) for each in x}) > 1:
        x = _as_images(x)
    return _as_batch(x, "the inputs", model, narrow=True)


def as_labels(y: Any, inputs: Batch, model: nn.Module | None = None) -> Batch:
    """A label for each row of the inputs. Floats keep their digits beside a 16-bit model."""
    labels = _as_batch(as_objects(y) if _are_objects(y) else y, "the targets", model, narrow=False)
    if batches.count(labels) != (rows := batches.count(inputs)):
        raise InputError(f"There are {rows} rows of inputs but {batches.count(labels)} targets.")
    checked: Batch = batches.each(lambda each: each if each.is_floating_point() else each.long(), labels)
    return checked


def as_data(data: Any, model: nn.Module | None = None) -> tuple[Batch, Batch | None]:
    """Inputs and labels, if there are any. Give two unlabelled inputs as `((a, b), None)`."""
    pair = _unpacked(data)
    x, y = pair if isinstance(pair, tuple) and len(pair) == 2 else (pair, None)
    inputs = as_inputs(x, model)
    if y is None:
        return inputs, None
    labels = as_labels(y, inputs, model)
    return _with_decoder_inputs(inputs, labels, model), labels


def as_examples(data: Any, model: nn.Module | None = None) -> tuple[Batch, Batch]:
    """Inputs and labels, from a pair `(x, y)` or a DataLoader of such pairs."""
    inputs, labels = as_data(tuple(data) if isinstance(data, list) and len(data) == 2 else data, model)
    if labels is None:
        raise InputError("The data must be a pair (inputs, targets), or a DataLoader of such pairs.")
    return inputs, labels


def as_objects(images: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """A detector's labels, from a dict for each image. Those with fewer objects are padded with class -1."""
    names = [name for name in _OF_EACH_OBJECT if name in images[0]]
    try:
        columns = {name: [torch.as_tensor(each[name]).long() for each in images] for name in names}
        boxes = [torch.as_tensor(each["boxes"]).float().reshape(len(each["boxes"]), 4) for each in images]
        if any(list(map(len, column)) != list(map(len, boxes)) for column in columns.values()):
            raise ValueError("the numbers of boxes and of classes differ")
        return {"boxes": batches.padded(boxes)} | {k: batches.padded(own, -1) for k, own in columns.items()}
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read the targets as each image's objects: {error!r}") from error


def named_task(data: Any) -> str | None:
    """The task that some data was read for, if any."""
    return data.named_task if isinstance(data, Loaded) else None


def _are_objects(labels: Any) -> bool:
    is_listed = isinstance(labels, list | tuple) and len(labels) > 0
    return is_listed and all(isinstance(each, Mapping) and "boxes" in each for each in labels)


def _as_images(images: list[Any]) -> Batch:
    if not all(
        isinstance(each, Tensor) and each.ndim == 3 and len(each) == len(images[0]) for each in images
    ):
        raise InputError("The inputs differ in shape, which only images [channels, height, width] may do.")
    return {IMAGES: batches.padded(images), SIZES: torch.tensor([each.shape[1:] for each in images])}


def _with_decoder_inputs(inputs: Batch, labels: Any, model: Any) -> Batch:
    """A Hugging Face encoder-decoder makes them from its labels, which are kept from it here."""
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    if shift is None or not isinstance(inputs, dict) or "decoder_input_ids" in inputs:
        return inputs
    return inputs | {"decoder_input_ids": shift(labels), "decoder_attention_mask": (labels != -100).long()}


def _as_batch(values: Any, what: str, model: nn.Module | None, narrow: bool) -> Batch:
    if isinstance(values, Mapping):
        batch: Batch = {key: _as_tensor(v, f"{key!r} of {what}", model, narrow) for key, v in values.items()}
    elif isinstance(values, tuple):
        batch = tuple(_as_tensor(v, f"part {k} of {what}", model, narrow) for k, v in enumerate(values))
    else:
        batch = _as_tensor(values, what, model, narrow)
    if len(rows := {len(tensor) for tensor in batches.tensors(batch)}) != 1:
        raise InputError(f"All of {what} must have the same number of rows; got {sorted(rows)}.")
    return batch


def _as_tensor(values: Any, what: str, model: nn.Module | None, narrow: bool) -> Tensor:
    try:
        tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot read {what} as an array of numbers: {error}") from error
    if tensor.ndim == 0 or len(tensor) == 0:
        raise InputError(f"There are no rows in {what}.")
    if tensor.layout != torch.strided:
        raise InputError(f"Cannot take rows from {what}, which is sparse. Pass it through `to_dense()`.")
    weights = () if model is None else model.parameters()
    if (weight := next((each for each in weights if each.is_floating_point()), None)) is not None:
        dtype = weight.dtype if narrow else torch.promote_types(weight.dtype, torch.float32)
        tensor = tensor.to(weight.device, dtype if tensor.is_floating_point() else None)
    # A sum is finite only if every term is, and costs no mask the size of the data.
    if tensor.is_floating_point() and not tensor.sum().isfinite() and not tensor.isfinite().all():
        row = int(tensor.isfinite().logical_not().nonzero()[0, 0])
        raise InputError(f"There is a NaN or an infinity in {what}, first in row {row} (counting from 0).")
    return tensor


def _unpacked(data: Any) -> Any:
    """A DataLoader, or what `load_data` gives, as a pair."""
    if isinstance(data, DataLoader):
        return _drain(data)
    return (data.inputs, data.targets) if isinstance(data, Loaded) else data


def _drain(loader: DataLoader[Any]) -> tuple[Any, Any]:
    with seeded(0):  # A shuffling loader draws from the global generator.
        pairs = [_split_batch(batch) for batch in loader]
    if not pairs:
        raise InputError("The DataLoader is empty.")
    inputs, labels = zip(*pairs, strict=True)
    try:
        if not _are_objects(labels[0]):
            return batches.concatenate(inputs), None if labels[0] is None else batches.concatenate(labels)
        are_listed = isinstance(inputs[0], tuple)  # As torchvision's detectors take their images.
        return list(chain(*inputs)) if are_listed else batches.concatenate(inputs), list(chain(*labels))
    except RuntimeError as error:
        raise InputError(f"The DataLoader's batches differ in shape; pad them alike. {error}") from error


def _split_batch(batch: Any) -> tuple[Batch, Batch | None]:
    if isinstance(batch, Tensor):
        return batch, None
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key != "labels"}, batch.get("labels")
    if len(batch) == 1:
        return _split_batch(batch[0])
    *parts, labels = batch
    return _collated(parts[0] if len(parts) == 1 else parts), _collated(labels)


def _collated(part: Any) -> Batch:
    if isinstance(part, Mapping):
        return dict(part)
    return part if isinstance(part, Tensor) else tuple(part)
