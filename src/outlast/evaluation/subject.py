"""What a report is about, in words."""

from collections import Counter

from rich.filesize import decimal
from torch import nn

from outlast import batches
from outlast.batches import Batch
from outlast.errors import listing
from outlast.faults.sites import sites_of, stored


def model_in_words(model: nn.Module) -> str:
    """A model's class, and what it stores."""
    sites, numbers = stored(sites_of(model)), Counter[str]()
    for site in sites:
        if site.format:
            numbers[site.format.name] += site.size
    formats = listing(f"{count:,} in {name}" for name, count in numbers.most_common()) or "none"
    size = decimal(sum(site.bits for site in sites) // 8)
    return f"{type(model).__name__}, which stores {size} of numbers: {formats}"


def data_in_words(inputs: Batch) -> str:
    """How many rows there are, and of what shape."""
    if batches.has_sizes(inputs):
        height, width = batches.tensors(inputs)[0].shape[-2:]
        return f"{batches.count(inputs):,} images, up to {height} pixels high and {width} wide"
    shapes = ("×".join(map(str, each.shape[1:])) or "1" for each in batches.tensors(inputs))
    return f"{batches.count(inputs):,} rows of {' and '.join(shapes)} numbers"
