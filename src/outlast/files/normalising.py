"""Normalising images as a model was trained to expect. An exported file does not say how."""

import math
from dataclasses import replace

from torch import Tensor

from outlast.batches import IMAGES
from outlast.errors import InputError
from outlast.files.dataset import Dataset

_NAMED = {"imagenet": "0.485,0.456,0.406/0.229,0.224,0.225"}


def normalised(data: Dataset, how: str) -> Dataset:
    """Images less a mean and over a deviation. `how` is a name, or `MEANS/DEVIATIONS` with commas."""
    images = data.inputs.get(IMAGES) if isinstance(data.inputs, dict) else data.inputs
    if not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point()):
        raise InputError("Only images, as floats of channels × height × width, can be normalised.")
    means, deviations = _parsed(how, images.shape[1])
    mean, deviation = (images.new_tensor(each).reshape(-1, 1, 1) for each in (means, deviations))
    note = f"Images are then normalised, with means {means} and deviations {deviations}."
    images.sub_(mean).div_(deviation)
    return replace(data, notes=(*data.notes, note), normalised=how)


def _parsed(how: str, channels: int) -> tuple[list[float], list[float]]:
    refusal = InputError(
        f"Cannot normalise images of {channels} channels by {how!r}. Give imagenet, or means and positive "
        "deviations such as 0.5/0.25, either one of each or one for each channel: 0.5,0.4,0.3/0.2,0.2,0.2."
    )
    try:
        means, deviations = (list(map(float, part.split(","))) for part in _NAMED.get(how, how).split("/"))
    except ValueError:
        raise refusal from None
    fits = {len(means), len(deviations)} <= {1, channels} and all(map(math.isfinite, means + deviations))
    if not fits or min(deviations) <= 0:
        raise refusal
    return means, deviations
