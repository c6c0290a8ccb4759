"""Small questions about tensors: where they lie, and whether they agree."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def leaves(nested: Any) -> Iterator[Any]:
    """The items of nested lists and tuples."""
    if isinstance(nested, list | tuple):
        for item in nested:
            yield from leaves(item)
    else:
        yield nested


def tensors_in(nested: Any) -> list[Tensor]:
    """The tensors in nested lists and tuples."""
    return [leaf for leaf in leaves(nested) if isinstance(leaf, Tensor)]


def memory_of(tensor: Tensor) -> int:
    """A number that tensors have in common if they share memory."""
    if hasattr(tensor, "__tensor_flatten__"):
        return memory_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
    return (tensor.layout == torch.strided and tensor.untyped_storage().data_ptr()) or id(tensor)


def moved_to(memory: torch.UntypedStorage, view: Tensor) -> Tensor:
    """The same view, of this memory."""
    return view.new_empty(0).set_(memory, view.storage_offset(), view.shape, view.stride())


def is_same(ours: Tensor, theirs: Tensor) -> bool:
    """`torch.equal`, which float8 lacks."""
    return torch.equal(*(each.view(torch.uint8) if each.itemsize == 1 else each for each in (ours, theirs)))


def alike(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two tensors differ by no more than sums taken in another order do."""
    if ours.shape != theirs.shape:
        return False
    if is_same(ours, theirs):
        return True
    if ours.itemsize == 1 or not (ours.is_floating_point() or ours.is_complex()):
        return False
    ours, theirs = ours.nan_to_num(0, 0, 0), theirs.nan_to_num(0, 0, 0)
    tolerance = max(1e-4, 8 * torch.finfo(ours.dtype).eps) * float(ours.abs().max())
    return bool((ours - theirs).abs().max() <= tolerance)
