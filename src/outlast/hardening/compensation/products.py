"""Finding where a running model multiplies by its stored weights, whatever its layers' classes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from outlast.faults.sites import sites_of

# The place of the inputs among each product's arguments. The weight comes next.
_PRODUCTS = {"mm": 0, "_int_mm": 0, "bmm": 0, "addmm": 1, "convolution": 0}
# These keep each number in its place, and at most scale and shift it, as dequantising does.
_AFFINE = {"_to_copy", "clone", "sub", "mul", "dequantize_per_tensor", "dequantize_per_channel"}
_RESHAPES = {"_unsafe_view"}


class Origin(NamedTuple):
    """How a tensor comes from the stored one of that `name`: its values from those, and their places."""

    name: str
    values: Callable[[Tensor], Tensor]
    moves: Callable[[Tensor], Tensor]

    @classmethod
    def stored(cls, name: str) -> Origin:
        """That of the stored tensor itself."""
        return cls(name, _same, _same)


@dataclass(frozen=True)
class Window:
    """How a convolution slides over its inputs."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int


@dataclass(frozen=True)
class Product:
    """One multiplication of `inputs` by a weight. `part` tells apart the pieces of one stored tensor."""

    origin: Origin
    part: tuple[int, ...]
    inputs: Tensor
    window: Window | None = None

    @property
    def key(self) -> tuple[str, tuple[int, ...]]:
        """What all multiplications by the same weights have in common."""
        return self.origin.name, self.part

    def weights(self, stored: Tensor) -> Tensor:
        """The weights as `[groups, inputs, outputs]`, if the stored tensor held these numbers."""
        return self._in_groups(self.origin.values(stored)).float()

    def index(self, stored: Tensor) -> Tensor:
        """The row-major place of each of those in the stored tensor."""
        places = torch.empty_like(stored, dtype=torch.long, device="cpu")  # In its layout, which views need.
        places.copy_(torch.arange(stored.numel()).view(stored.shape))
        return self._in_groups(self.origin.moves(places))

    def samples(self, most: int, seed: int) -> Tensor:
        """`[groups, samples, inputs]`: what the weights meet, at up to so many random positions."""
        inputs, groups, axes = self.inputs, 1, 1
        if window := self.window:
            groups, axes = window.groups, 1 + len(window.size)
            inputs = F.pad(inputs, [each for each in reversed(window.padding) for _ in range(2)])
            sliding = zip(window.size, window.stride, window.dilation, strict=True)
            for axis, (size, stride, gap) in enumerate(sliding):
                inputs = inputs.unfold(2 + axis, gap * (size - 1) + 1, stride)[..., ::gap]
            inputs = inputs.movedim(1, axes)
        positions = inputs.shape[:-axes]
        order = torch.randperm(math.prod(positions), generator=torch.Generator().manual_seed(seed))
        chosen = inputs[torch.unravel_index(order[:most].sort().values.to(inputs.device), positions)]
        return torch.unflatten(chosen.float().flatten(1), 1, (groups, -1)).transpose(0, 1)

    def _in_groups(self, weight: Tensor) -> Tensor:
        if self.window is None:
            return (weight[:1] if weight.ndim == 3 else weight[None]).contiguous()
        return torch.unflatten(weight.flatten(1), 0, (self.window.groups, -1)).mT.contiguous()


class Products(TorchDispatchMode):
    """Calls `meet` before each product with one of the `stored` tensors, which `meet` may change.

    Those that anything else reads, as a table of embeddings is read, are noted in `read_otherwise`.
    """

    def __init__(self, stored: Mapping[str, Tensor], meet: Callable[[Product], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stored, self._meet = stored, meet
        self._origins = WeakTensorKeyDictionary({each: Origin.stored(name) for name, each in stored.items()})
        self.read_otherwise: set[str] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A wrapper, such as torchao's, comes back here with its plain tensors.
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        read = [each for each in _tensors([*args, *kwargs.values()]) if each in self._origins]
        if not read:
            return operator(*args, **kwargs)
        if name in _PRODUCTS and (product := self._product(name, args)) and len(read) == 1:
            self._meet(product)
            place, origin = _PRODUCTS[name] + 1, product.origin
            weight = origin.values(self._stored[origin.name])
            return operator(*args[:place], weight, *args[place + 1 :], **kwargs)
        result = operator(*args, **kwargs)
        moves = operator.is_view or name in _RESHAPES
        keeps_numbers = moves or (name in _AFFINE and result.shape == read[0].shape)
        if keeps_numbers and len(read) == 1 and read[0] is args[0]:
            self._follow(result, self._origins[args[0]], _bound(operator, args[1:], kwargs), moves)
        else:
            self.read_otherwise.update(self._origins[each].name for each in read)
        return result

    def _follow(self, result: Any, origin: Origin, step: Callable[[Tensor], Any], moves: bool) -> None:
        if not isinstance(result, Tensor):
            for place, part in enumerate(result):
                self._follow(part, origin, _then(step, itemgetter(place)), moves)
            return
        moved = _then(origin.moves, step) if moves else origin.moves
        self._origins[result] = Origin(origin.name, _then(origin.values, step), moved)

    def _product(self, name: str, args: Sequence[Any]) -> Product | None:
        inputs, weight, *rest = args[_PRODUCTS[name] :]
        if weight not in self._origins or (name == "bmm" and weight.stride(0) and len(weight) > 1):
            return None
        window = None
        if name == "convolution":
            _, *sliding, transposed, _, groups = rest
            if transposed:
                return None
            size = weight.shape[2:]
            stride, padding, dilation = ([*each] * (len(size) // len(each)) for each in sliding)
            window = Window(size, stride, padding, dilation, groups)
        shape = weight.shape[1:] if name == "bmm" else weight.shape
        return Product(self._origins[weight], (weight.storage_offset(), *shape), inputs, window)


@contextmanager
def unpacking(model: nn.Module, stored: Mapping[str, Tensor]) -> Iterator[None]:
    """Have the opaque layers of `torch.ao` first multiply by their `stored` codes where that can be seen."""

    def multiply(codes: Tensor, zeros: Tensor, layer: Any, args: tuple[Tensor, ...]) -> None:
        inputs, weight = args[0].dequantize(), codes.float() - zeros
        if weight.ndim == 2:
            F.linear(inputs, weight)
        else:
            sliding = layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding
            torch.convolution(inputs, weight, None, *sliding, layer.groups)

    sites = sites_of(model)
    with ExitStack() as undo:
        for name, codes in stored.items():
            if sites[name].write_back and (zeros := sites[name].zeros):
                layer = model.get_submodule(name.rpartition(".")[0])
                undo.enter_context(layer.register_forward_pre_hook(partial(multiply, codes, zeros())))
        yield


def _tensors(arguments: Sequence[Any]) -> list[Tensor]:
    items = (item for each in arguments for item in (each if isinstance(each, list | tuple) else [each]))
    return [item for item in items if isinstance(item, Tensor)]


def _bound(operator: Any, rest: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[Tensor], Any]:
    return lambda tensor: operator(tensor, *rest, **kwargs)


def _then(first: Callable[[Any], Any], second: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda tensor: second(first(tensor))


def _same(tensor: Tensor) -> Tensor:
    return tensor
