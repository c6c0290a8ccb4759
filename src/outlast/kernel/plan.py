"""Which networks the kernel can take, and where their numbers lie in its memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from outlast.errors import InputError
from outlast.faults.records import Hits
from outlast.kernel.logistic import Logistic
from outlast.modules import is_altered

LANES = 16
_MOST_WEIGHTS = 2**22  # Past this, memory traffic is all that counts, and PyTorch does as well.

# A run's state is these planes, each with one cell for every weight and every node.
WEIGHTS, GAINS, VELOCITY, CLEAN, SHOWN = PLANES = range(5)


class UnsuitableError(InputError):
    """The kernel cannot do this. The PyTorch path can."""


class Activation(NamedTuple):
    """A sigmoid from `low` to 1 of steepness `slope` or, unless it `squashes`, x with that slope below 0."""

    squashes: bool
    slope: float
    low: float = 0.0


_IDENTITY = Activation(False, 1.0)
_ACTIVATIONS: dict[type[nn.Module], Callable[[Any], Activation]] = {
    nn.Identity: lambda _: _IDENTITY,
    nn.ReLU: lambda _: Activation(False, 0.0),
    nn.LeakyReLU: lambda module: Activation(False, module.negative_slope),
    nn.Sigmoid: lambda _: Activation(True, 1.0),
    nn.Tanh: lambda _: Activation(True, 2.0, -1.0),
    Logistic: lambda module: Activation(True, module.steepness),
}
Shape = tuple[tuple[int, int, Activation], ...]  # Each layer's inputs, units and activation.


@dataclass(frozen=True)
class DenseNetwork:
    """A model as the kernel sees it: `members` networks of one `shape`, and each one's weights and biases."""

    shape: Shape
    members: int
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, model: nn.Module) -> DenseNetwork:
        """Read an nn.Sequential, or a module that holds several alike, such as an nn.ModuleList."""
        shapes: list[Shape] = []
        tensors: dict[str, Tensor] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            if is_altered(module):
                raise UnsuitableError(f"The kernel cannot run the hooks on {name or 'the model'}.")
            if type(module) is nn.Sequential:
                shapes.append(_shape(module))
            elif type(module) is nn.Linear:
                prefix = f"{name}." if name else ""
                tensors |= {f"{prefix}weight": module.weight, f"{prefix}bias": module.bias}
        if len(set(shapes)) != 1 or len(set(map(id, tensors.values()))) != 2 * sum(map(len, shapes)):
            raise UnsuitableError(
                "The kernel takes nn.Sequential networks of one shape that share no weights."
            )
        if not all(map(_is_plain, tensors.values())) or len(list(model.parameters())) > len(tensors):
            raise UnsuitableError("The kernel takes trainable float32 weights and biases on the CPU.")
        if sum(tensor.numel() for tensor in tensors.values()) > _MOST_WEIGHTS:
            raise UnsuitableError(f"The kernel takes at most {_MOST_WEIGHTS:,} weights in a model.")
        return cls(shapes[0], len(shapes), tensors)

    def read(self) -> NDArray[np.float32]:
        """All the weights and biases, end to end."""
        return np.concatenate([tensor.detach().numpy().ravel() for tensor in self.tensors.values()])

    def write(self, numbers: NDArray[np.float32]) -> None:
        """The inverse of `read`."""
        parts = torch.from_numpy(numbers).split([tensor.numel() for tensor in self.tensors.values()])
        for tensor, part in zip(self.tensors.values(), parts, strict=True):
            tensor.detach().copy_(part.view(tensor.shape))


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is nn.Parameter
        and tensor.dtype == torch.float32
        and tensor.is_cpu
        and tensor.requires_grad
        and tensor.numel() > 0
        and not tensor._backward_hooks
    )


def _shape(network: nn.Sequential) -> Shape:
    layers: list[tuple[int, int, Activation]] = []
    for module in network:
        if type(module) is nn.Linear and (not layers or layers[-1][1] == module.weight.shape[1]):
            layers.append((module.weight.shape[1], module.weight.shape[0], _IDENTITY))
        elif type(module) in _ACTIVATIONS and layers and layers[-1][2] == _IDENTITY:
            layers[-1] = (*layers[-1][:2], _ACTIVATIONS[type(module)](module))
        else:
            raise UnsuitableError(
                f"The kernel takes Linear layers with one activation each, not {module} there."
            )
    if not layers:
        raise UnsuitableError("The kernel needs at least one Linear layer.")
    return tuple(layers)


# Input 0 of a layer is the constant 1 that carries its biases, and `fan` counts it. From `cell` on, each of
# its `vectors` of units has a vector of weights for every input in turn. The units' values start at `unit`,
# just after that constant for the next layer, and their own cells, for failures of nodes, at `node`.
_LAYER = np.dtype(
    [(name, "i8") for name in ("units", "vectors", "fan", "unit", "cell", "node", "squashes")]
    + [("slope", "f4"), ("low", "f4")]
)


@dataclass(frozen=True)
class MemoryLayout:
    """A vector holds `width` runs or `span` units. Each member has `cells` cells and `units` values."""

    width: int
    span: int
    members: int
    layers: NDArray[np.void]
    cells: int
    units: int
    weight_cells: list[NDArray[np.intp]]  # For each tensor of a `DenseNetwork`, the cell of each element.
    node_cells: list[NDArray[np.intp]]  # For each tensor, the cell of each unit in its layer.


def lanes_for(dense: DenseNetwork, runs: int) -> tuple[int, int]:
    """The width and span that should be fastest, by rough costs of a step in nanoseconds."""
    sizes = [(inputs + 1, units) for inputs, units, _ in dense.shape]
    weights = sum(fan * units for fan, units in sizes)
    vectors = sum(fan * math.ceil(units / LANES) for fan, units in sizes)
    sums_across = sum(fan for fan, _ in sizes[1:])
    together, alone = 60 + 2 * weights, 40 + 0.6 * vectors + 2 * sums_across
    if math.ceil(runs / LANES) * together < runs * alone:
        # Twice the lanes halve a tiny network's loop overhead, if they leave enough blocks for the threads.
        return 2 * LANES if runs >= 128 and weights * dense.members <= 128 else LANES, 1
    # A sum across a short vector takes fewer steps, and a tiny network waits on little else.
    return 1, 4 if all(units <= 4 for _, units in sizes) else LANES


@cache
def lay_out(shape: Shape, members: int, width: int, span: int) -> MemoryLayout:
    """Give every number its place."""
    padded = [math.ceil(units / span) * span for _, units, _ in shape]
    first_node = sum((inputs + 1) * room for (inputs, _, _), room in zip(shape, padded, strict=True))
    layers, weight_cells, node_cells = [], [], []
    cell, unit = 0, span
    for (inputs, units, activation), room in zip(shape, padded, strict=True):
        fan = inputs + 1
        vector, lane = np.divmod(np.arange(units)[:, None], span)
        layers.append((units, room // span, fan, unit, cell, first_node + unit, *activation))
        grid = cell + (vector * fan + np.arange(fan)) * span + lane
        weight_cells += [grid[:, 1:].ravel(), grid[:, 0]]
        node_cells += [first_node + unit + np.arange(units)] * 2
        cell += fan * room
        unit += room + span
    cells = first_node + unit
    return MemoryLayout(
        width,
        span,
        members,
        np.array(layers, _LAYER),
        cells,
        unit,
        [member * cells + places for member in range(members) for places in weight_cells],
        [member * cells + places for member in range(members) for places in node_cells],
    )


def is_affine(hits: Hits) -> bool:
    """Whether the hits only scale and shift numbers, with no bits and no drift."""
    return not (hits.uses("flip") or hits.uses("hold") or hits.uses("decay"))
