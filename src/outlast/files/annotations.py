"""The objects in images, from COCO's JSON or from YOLO's text files."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outlast.errors import InputError, listing
from outlast.examples import as_objects
from outlast.files import hub
from outlast.files.text import plain_key, read_utf8
from outlast.tasks.detection import class_names

type Line = tuple[
    int, float, float, float, float, int
]  # A class, a centre and a size as shares, and iscrowd.


@dataclass(frozen=True)
class Annotations:
    """The `objects` in each of some `images`, and the `names` of their classes, by number."""

    form: str
    images: Sequence[Path]
    objects: Sequence[Sequence[Line]]
    names: dict[int, str]

    def targets(self, model: nn.Module | None) -> tuple[dict[str, Tensor] | None, str]:
        """Labels in Hugging Face's form, under the model's numbers if those can be told, and a note."""
        used = sorted({line[0] for lines in self.objects for line in lines})
        known = [] if model is None else list(map(plain_key, class_names(model)))
        if known and self.names:
            names = {number: self.names.get(number, str(number)) for number in used}
            if unknown := [name for name in names.values() if plain_key(name) not in known]:
                raise InputError(
                    f"The model has no class {listing(unknown)}. Rename those in the labels, or pass "
                    "--target none to leave the labels out."
                )
            numbers, how = {k: known.index(plain_key(name)) for k, name in names.items()}, "matched by name"
        elif self.form == "YOLO" and is_detector(model):  # Those count their classes otherwise than YOLO.
            return None, (
                "The YOLO labels are left out, as their classes cannot be matched to the model's. That needs "
                "a classes.txt or data.yaml, and a list of the model's own classes in `model.names`."
            )
        else:
            numbers, how = {number: number for number in used}, "taken for the model's own numbers"
        tables = [torch.tensor(lines, dtype=torch.float64).reshape(-1, 6) for lines in self.objects]
        labels = [
            {"boxes": k[:, 1:5], "class_labels": [numbers[n] for n in k[:, 0].tolist()], "iscrowd": k[:, 5]}
            for k in tables
        ]
        count = sum(map(len, tables))
        return as_objects(labels), f"The {self.form} labels hold {count:,} objects, whose classes are {how}."


def is_detector(model: nn.Module | None) -> bool:
    """Whether a model's class, or that of a part, is one of torchvision's or Hugging Face's detectors."""
    kinds = () if model is None else {kind for part in model.modules() for kind in type(part).__mro__}
    is_torchvision = any(kind.__name__ == "GeneralizedRCNNTransform" for kind in kinds)
    return is_torchvision or type(hub.origin(model)).__name__.endswith("ForObjectDetection")


def annotations_of(folder: Path, images: Sequence[Path]) -> Annotations | None:
    """Those of the images in a folder, if it has any."""
    if (
        len(
            files := [path for path in sorted(folder.glob("*.json")) if b'"annotations"' in path.read_bytes()]
        )
        > 1
    ):
        raise InputError(f"{folder} has several sets of labels: {listing(files)}. Name one of those files.")
    return read_coco(files[0]) if files else _read_yolo(folder, images)


def read_coco(path: Path) -> Annotations:
    """The images lie beside the file, or as in COCO itself: `val2017` for `annotations/instances_val2017`."""
    try:
        content = json.loads(read_utf8(path))
        images = {image["id"]: image for image in content["images"]}
        objects: dict[Any, list[Line]] = {key: [] for key in images}
        for each in content["annotations"]:
            (left, top, width, height), image = each["bbox"], images[each["image_id"]]
            across, down = image["width"], image["height"]
            box = (left + width / 2) / across, (top + height / 2) / down, width / across, height / down
            objects[image["id"]].append(_line(each["category_id"], box, each.get("iscrowd", 0)))
        names = {int(each["id"]): str(each["name"]) for each in content.get("categories", ())}
        first, *_ = files = [Path(image["file_name"]) for image in images.values()]
    except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"Cannot read {path} as COCO labels: {error!r}") from error
    above, split = path.absolute().parent.parent, path.stem.rpartition("_")[2]
    folders = path.parent, path.parent / "images", above / split, above / "images" / split, above / "images"
    if (folder := next((each for each in folders if (each / first).is_file()), None)) is None:
        raise InputError(f"{path} names the image {first}, which is in none of {listing(folders)}.")
    return Annotations("COCO", [folder / file for file in files], list(objects.values()), names)


def _read_yolo(folder: Path, images: Sequence[Path]) -> Annotations | None:
    """An image with no file has no objects."""
    files = list(map(_label_file, images))
    if not any(files):
        return None
    objects = [[] if file is None else _yolo_lines(file) for file in files]
    near = (next(filter(None, files)).parent, *(folder.absolute() / "_").parents[:3])
    return Annotations("YOLO", images, objects, next(filter(None, map(_yolo_names, near)), {}))


def _label_file(image: Path) -> Path | None:
    """Beside the image, or at its place under `labels` in the stead of `images`."""
    beside = image.absolute().with_suffix(".txt")
    roots = (parent for parent in beside.parents if parent.name == "images")
    apart = (root.with_name("labels") / beside.relative_to(root) for root in roots)
    return next(filter(Path.is_file, (beside, *apart)), None)


def _yolo_lines(path: Path) -> list[Line]:
    lines = []
    for number, text in enumerate(read_utf8(path).decode().split("\n"), 1):
        try:
            if values := list(map(float, text.split())):
                if max(values[1:], default=0) > 1.5:
                    raise ValueError("these are not shares")
                lines.append(_line(values[0], values[1:]))
        except ValueError as error:
            raise InputError(
                f"Line {number} of {path} must hold a class, then a centre's x and y, a width and a height "
                f"as shares of the image: {error}."
            ) from error
    return lines


def _yolo_names(folder: Path) -> dict[int, str]:
    if (path := folder / "classes.txt").is_file():
        return dict(enumerate(map(str.strip, read_utf8(path).decode().strip().split("\n"))))
    if not (path := folder / "data.yaml").is_file():
        return {}
    import yaml

    try:
        names = yaml.safe_load(read_utf8(path))["names"]
        return {
            int(k): str(name) for k, name in (names.items() if isinstance(names, dict) else enumerate(names))
        }
    except (yaml.YAMLError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read the `names` of the classes from {path}: {error!r}") from error


def _line(label: float, box: Sequence[float], is_crowd: int = 0) -> Line:
    x, y, width, height = box
    if not (all(map(math.isfinite, box)) and min(label, width, height) >= 0 and label % 1 == 0):
        raise ValueError(f"class {label} with the box {list(box)} is no object")
    return int(label), x, y, width, height, int(is_crowd)
