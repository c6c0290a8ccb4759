"""Boxes drawn on their image."""

import io
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

_LONGER_SIDE = 520


def drawn(pixels: NDArray[np.float32], boxes: Iterable[tuple[Sequence[float], str, str]]) -> bytes:
    """A PNG of `[channels, height, width]` pixels, on any scale, with boxes: corners, label and colour."""
    planes = pixels[:3] if len(pixels) >= 3 else pixels[[0, 0, 0]]
    shades = (planes - planes.min()) / (np.ptp(planes) or 1)
    image = Image.fromarray((255 * shades).astype(np.uint8).transpose(1, 2, 0))
    scale = _LONGER_SIDE / max(image.size)
    image = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    for corners, label, colour in boxes:
        points = np.sort(np.reshape(corners, (2, 2)) * scale, 0).clip(0, np.array(image.size) - 1)
        (left, top), (right, bottom) = points.tolist()
        pen.rectangle((left, top, right, bottom), outline=colour, width=3)
        width = pen.textlength(label := " ".join(label.split()), font) + 6
        left, top = max(min(left, image.width - width), 0), max(top - 17, 0)
        pen.rectangle((left, top, left + width, top + 17), fill=colour)
        pen.text((left + 3, top), label, "white", font)
    image.save(png := io.BytesIO(), "PNG")
    return png.getvalue()
