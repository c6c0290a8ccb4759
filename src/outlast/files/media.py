"""Folders of images and lines of text."""

import glob
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor, nn

from outlast import batches
from outlast.batches import IMAGES, SIZES, Batch
from outlast.cluster.cluster import first_member
from outlast.errors import InputError, listing
from outlast.files import hub
from outlast.files.annotations import annotations_of, read_coco
from outlast.files.dataset import Dataset, Schema
from outlast.files.exported.program import Program
from outlast.files.exported.steps import Input
from outlast.files.targets import Expected, as_targets, describe
from outlast.files.text import TextColumn, read_utf8
from outlast.memory_limits import require_memory

type Pixels = NDArray[Any] | Tensor
type Size = tuple[int, int]  # A height and a width.
_PROCESSED = "Images are prepared by the model's own image processor."
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def read_images(folder: Path, model: nn.Module | None, expected: Expected, *, labelled: bool) -> Dataset:
    """Every image under a folder. If they lie in subfolders, those are their classes."""
    images, others = _find_images(folder)
    notes = []
    if others:
        notes.append(f"{len(others):,} of the files, such as {others[0]}, are not images and were left out.")
    paths = [folder / path for path in images]
    if (origin := hub.origin(model)) is not None:
        inputs, how = _processed(paths, origin)
        notes += how
    else:
        shape = _declared_shape(model)
        inputs = torch.from_numpy(_stacked(paths, shape))
        notes.append(f"Images are read as {_size(inputs[0])} values from 0 to 1.")
        if shape is not None:
            notes.append(
                "That is the model's size. Any other is scaled to cover it, and cropped at the centre."
            )

    loose = [path for path in images if len(path.parts) == 1]
    if len(loose) == len(images) or not labelled:
        return Dataset(inputs, notes=tuple(notes))
    if loose:
        raise InputError(
            f"{folder / loose[0]} has no class: the other images are in a subfolder for each class."
        )
    spellings, codes = np.unique([path.parts[0] for path in images], return_inverse=True)
    if len(spellings) > 1 and _SPLITS.issuperset(map(str.lower, spellings)):
        raise InputError(f"{folder} is split into {listing(spellings)}. Name one of those folders.")
    what = "each image's subfolder"
    targets, classes = as_targets(TextColumn.of(codes, spellings.tolist()), what, expected)
    notes.append(describe(what, targets, classes))
    return Dataset(inputs, targets, Schema(classes=classes), tuple(notes))


def read_scenes(path: Path, model: nn.Module | None, size: Size | None, *, labelled: bool) -> Dataset:
    """A detector's images, from a folder or a COCO file, with the objects in them. None is cropped."""
    if path.is_dir():
        paths: Sequence[Path] = [path / image for image in _find_images(path)[0]]
        annotations = annotations_of(path, paths) if labelled else None
    else:
        annotations = read_coco(path)
    paths, origin, shape = (
        annotations.images if annotations else paths,
        hub.origin(model),
        _declared_shape(model),
    )
    if origin is None:
        channels, size = (shape[0], size or (shape[1], shape[2])) if shape else (3, size)
        images = _each(paths, lambda image: torch.tensor(_fitted(image, channels, size, Image.Image.resize)))
        notes = ["Images are read as values from 0 to 1."]
    else:
        processor = hub.image_processor(origin)
        resizing = {"size": {"height": size[0], "width": size[1]}} if size else {}
        images = _each(
            paths, lambda k: processor(_as_rgb(k), return_tensors="pt", **resizing).pixel_values[0]
        )
        notes = [_PROCESSED]
    inputs: Batch = _padded(images)
    if size:
        notes.append(f"They are stretched to {size[0]}×{size[1]}.")
    if len({image.shape for image in images}) > 1:
        sizes = torch.tensor([image.shape[1:] for image in images])
        inputs = {IMAGES if origin is None else "pixel_values": inputs, SIZES: sizes}  # type: ignore[dict-item]
        notes.append("They differ in size, so the model is given one at a time.")
    targets, note = annotations.targets(model) if annotations and labelled else (None, "")
    return Dataset(inputs, targets, notes=tuple(filter(None, [*notes, note])))


def read_lines(path: Path, model: Any, task: str | None) -> Dataset:
    """One input for each line that is not blank, from the tokenizer of a Hugging Face model."""
    lines = [line.strip() for line in read_utf8(path).decode().split("\n") if line.strip()]
    if not lines:
        raise InputError(f"There is no text in {path}.")
    inputs, notes = hub.tokenized(lines, model, task)
    return Dataset(inputs, notes=notes)


def _find_images(folder: Path) -> tuple[list[Path], list[Path]]:
    """The images under a folder, and the other files, relative to it."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    # Unlike `Path.rglob`, this follows links to folders, and passes over hidden files.
    found = map(Path, glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207
    images: list[Path] = []
    others: list[Path] = []
    for path in sorted(found, key=lambda path: path.parts):
        if "__MACOSX" not in path.parts and not (folder / path).is_dir():
            (images if path.suffix.lower() in suffixes else others).append(path)
    if not images:
        raise InputError(f"There are no images in {folder}.")
    return images, others


def _each(paths: Sequence[Path], prepared: Callable[[Image.Image], Tensor]) -> list[Tensor]:
    """One at a time, since the originals can be far larger."""
    first = prepared(_opened(paths[0]))
    require_memory(f"{len(paths):,} images of {_size(first)}", 2 * len(paths) * first.nbytes)
    return [first, *(prepared(_opened(path)) for path in paths[1:])]


def _processed(paths: Sequence[Path], model: Any) -> tuple[Batch, list[str]]:
    """Images as a Hugging Face model's processor prepares a batch of them, and notes on how."""
    processor = hub.image_processor(model)
    images = _each(paths, lambda image: processor(_as_rgb(image), return_tensors="pt").pixel_values[0])
    for path, image in () if getattr(processor, "do_pad", False) else zip(paths, images, strict=True):
        _require_alike(path, image, paths[0], images[0])
    inputs = {"pixel_values": _padded(images)} | hub.decoder_start(model, len(paths))
    notes = [_PROCESSED]
    if "decoder_input_ids" in inputs:
        notes.append(hub.FIRST_TOKEN_NOTE)
    if len({image.shape for image in images}) > 1:
        notes.append(f"They are padded to {_size(inputs['pixel_values'][0])}.")
        if "pixel_mask" in processor(_as_rgb(_opened(paths[0]))):
            inputs["pixel_mask"] = _padded(
                [torch.ones((), dtype=torch.long).expand(each.shape[1:]) for each in images]
            )
    return inputs if len(inputs) > 1 else inputs["pixel_values"], notes


def _padded(images: Sequence[Tensor]) -> Tensor:
    """A batch, with zeros below and to the right of the smaller images."""
    shape = [max(lengths) for lengths in zip(*(image.shape for image in images), strict=True)]
    require_memory(f"{len(images):,} padded images", len(images) * math.prod(shape) * images[0].itemsize)
    return batches.padded(images)


def _declared_shape(model: nn.Module | None) -> list[int] | None:
    """The channels, height and width of the images that an exported model takes, if it fixes them."""
    member = None if model is None else first_member(model)
    match member.declared_inputs() if isinstance(member, Program) else []:
        case [Input(shape=[_, 1 | 3 as channels, int(height), int(width)])]:
            return [channels, height, width]
    return None


def _fitted(
    image: Image.Image, channels: int, size: Size | None, resize: Callable[..., Image.Image]
) -> NDArray[np.float32]:
    """Each channel is resized as floats, which keeps the depth of a 16-bit image."""
    pixels = _pixels(image.convert("L") if channels == 1 and not image.mode.startswith(("I", "F")) else image)
    if size and pixels.shape[1:] != size:
        planes = (resize(Image.fromarray(each), size[::-1], Image.Resampling.BILINEAR) for each in pixels)
        pixels = np.stack([np.asarray(plane) for plane in planes])
    return np.broadcast_to(pixels, (channels, *pixels.shape[1:]))


def _stacked(paths: Sequence[Path], shape: list[int] | None) -> NDArray[Any]:
    """[images, channels, height, width]. Among colour images, a grey one fills every channel."""
    stack = np.empty((len(paths), 0), np.float32)
    for row, path in enumerate(paths):
        opened = _opened(path)
        image = _fitted(opened, shape[0], (shape[1], shape[2]), ImageOps.fit) if shape else _pixels(opened)
        if row:
            _require_alike(path, image, paths[0], stack[0])
        if len(image) > stack.shape[1]:  # The first image, or the first in colour.
            require_memory(f"{len(paths):,} images of {_size(image)}", len(paths) * image.nbytes)
            before, stack = stack[:row], np.empty((len(paths), *image.shape), image.dtype)
            if row:
                stack[:row] = before
        stack[row] = image
    return stack


def _require_alike(path: Path, image: Pixels, first_path: Path, first: Pixels) -> None:
    if image.shape[1:] != first.shape[1:]:
        raise InputError(
            f"{path} is {_size(image)}, but {first_path} is {_size(first)}. Give all images one size."
        )


def _opened(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)  # It also loads the pixels.
            return image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}") from error


def _pixels(image: Image.Image) -> NDArray[np.float32]:
    """Channels first. Pillow's own conversion would clip 16-bit greys to 8 bits."""
    if image.mode.startswith(("I", "F")):
        brightest = 1 if image.mode == "F" else 2**16 - 1
    else:
        brightest, mode = 255, "L" if Image.getmodebase(image.mode) == "L" else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    values = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).astype(np.float32, order="C")
    values /= brightest
    return values


def _as_rgb(image: Image.Image) -> Image.Image:
    """Eight bits to a channel, which is what every image processor takes."""
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray((_pixels(image)[0].clip(0, 1) * 255).round().astype(np.uint8))
    return image.convert("RGB")


def _size(image: Pixels) -> str:
    return "×".join(map(str, image.shape))
