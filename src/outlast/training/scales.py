"""The usual size of each weight, so that steps can be sized whatever the units of inputs and outputs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from outlast.faults.words import computable

_SWEEPS = 6
_SMALLEST = 0.01  # For a tensor of zeros, which has no size of its own.
_RMS_OF_MEAN = 1.25  # Of normal numbers' magnitudes.


class Scales(NamedTuple):
    """Weight `[network, row, column]` is usually about `rows * columns`, which broadcast to that shape."""

    rows: Tensor
    columns: Tensor

    def as_grid(self, tensor: Tensor) -> Tensor:
        """A tensor in the weight's shape, in that one."""
        return tensor.reshape(*self.rows.shape[:2], -1)


def scales_of(layer: nn.Module, networks: int = 1) -> dict[Tensor, Scales]:
    """The scales of a layer's own parameters, which may stack several `networks` along their first axis."""
    plain = (each for each in layer.parameters(recurse=False) if type(each) is nn.Parameter)  # Not codes.
    own = [each for each in plain if each.is_floating_point() and each.numel()]
    sizes = {each: computable(each.detach()).abs() * _RMS_OF_MEAN for each in own}
    found: dict[Tensor, Scales] = {
        each: _factors(sizes[each].reshape(networks, len(each) // networks, -1))
        for each in own
        if each.ndim > 1
    }
    matrices = list(found.values())
    for vector in (each for each in own if each.ndim <= 1):
        grid = sizes[vector].reshape(networks, -1, 1)
        if links := next((each for each in matrices if each.rows.shape == grid.shape), None):
            # A bias is in the unit of its row of links. It must be free to grow from zero, and an offset in
            # it, as of a latitude, says nothing of how far it should move.
            link = links.columns.median(2, keepdim=True).values
            size = (grid / links.rows).mean(1, keepdim=True)
            found[vector] = Scales(links.rows, size.clamp((link / 10).clamp(max=0.1), 10 * link))
        else:
            found[vector] = Scales(torch.ones_like(grid), grid.mean(1, keepdim=True).clamp(min=_SMALLEST))
    return found


def _factors(sizes: Tensor) -> Scales:
    """Sinkhorn's balancing: over these, every row and column has a mean of 1."""
    rows = torch.ones_like(sizes[..., :1])
    for _ in range(_SWEEPS):
        columns = _filled((sizes / rows).mean(1, keepdim=True), _SMALLEST)
        rows = _filled((sizes / columns).mean(2, keepdim=True), 1)
    return Scales(rows, columns)


def _filled(means: Tensor, usual: float) -> Tensor:
    """A row or a column of zeros is taken to be like the others."""
    known = means.where(means > 1e-30, torch.nan)
    return known.where(means > 1e-30, known.flatten(1).nanmedian(1).values[:, None, None]).nan_to_num(usual)
