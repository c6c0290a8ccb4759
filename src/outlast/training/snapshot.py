"""Putting tensors back as they were."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Snapshot:
    """The values that some tensors hold now."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(tensors)
        self._values = [tensor.detach().clone() for tensor in self.tensors]

    def restore(self) -> None:
        """Write those values back."""
        with torch.no_grad():
            for tensor, values in zip(self.tensors, self._values, strict=True):
                tensor.copy_(values)


@contextmanager
def undone_on_error(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Keep what a block writes to these tensors only if it finishes."""
    before = Snapshot(tensors)
    try:
        yield
    except BaseException:
        before.restore()
        raise
