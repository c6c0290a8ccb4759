"""A model's forward pass as a list of its own operator calls, which can be run in part and on any rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from outlast.errors import is_out_of_memory
from outlast.evaluation.tensors import alike, leaves, tensors_in

aten = torch.ops.aten
BATCH_BYTES = 2**21  # Batches of about this size stay in the processor's cache.
_QUANTISATION_NOISE = 0.1


class OperatorError(Exception):
    """One of the model's own operators refused its arguments."""


@dataclass(frozen=True)
class BatchLayout:
    """Where a batch's rows lie in a tensor: `axis` holds `outer` × rows × `inner` entries."""

    axis: int
    outer: int = 1
    inner: int = 1

    def first(self, tensor: Tensor) -> Tensor:
        """A view with one row at each index of axis 0."""
        if self == LEADING:
            return tensor
        return torch.unflatten(tensor, self.axis, (self.outer, -1, self.inner)).movedim(self.axis + 1, 0)

    def back(self, tensor: Tensor) -> Tensor:
        """The inverse of `first`."""
        if self == LEADING:
            return tensor
        return tensor.movedim(0, self.axis + 1).flatten(self.axis, self.axis + 2)

    def take(self, tensor: Tensor, rows: Tensor | slice) -> Tensor:
        """Some rows. Picking by a tensor makes a copy, in the same memory format."""
        first = self.first(tensor)
        if isinstance(rows, slice):
            return self.back(first[rows])
        if _has_channels_last(first):
            return self.back(first.movedim(1, -1).index_select(0, rows).movedim(-1, 1))
        return self.back(first.index_select(0, rows))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """The rows of several tensors, end to end."""
        return self.back(torch.cat([self.first(tensor) for tensor in tensors]))


LEADING = BatchLayout(0)


@dataclass(eq=False)
class Value:
    """A tensor that the model is given, holds or computes. It is never written to once made."""

    node: Node | None = None
    constant: Tensor | None = None  # The tensor itself, if it is the same for every batch.
    rows: BatchLayout | None = None
    shape: torch.Size = field(default_factory=torch.Size)  # Of one row, as `rows.first` shows it.
    dtype: torch.dtype = torch.float32
    from_weights: bool = False
    from_inputs: bool = False
    is_coarse: bool = False  # Whether it comes from activations that were quantised.

    def agrees(self, ours: Tensor, theirs: Tensor) -> bool:
        """Whether two runs made the same of it.

        A sum in another order can tip a quantiser by one step, which tips others all through later layers.
        """
        if not self.is_coarse or ours.shape != theirs.shape:
            return alike(ours, theirs)
        ours, theirs = (each.float().nan_to_num(0, 0, 0) for each in (ours, theirs))
        return bool((ours - theirs).norm() <= _QUANTISATION_NOISE * ours.norm())

    @property
    def row_bytes(self) -> int:
        """The memory that each row takes."""
        return self.shape.numel() * self.dtype.itemsize if self.rows else 0

    @property
    def is_plain(self) -> bool:
        """Whether it is a constant whose elements can be read one by one."""
        return self.constant is not None and self.constant.layout == torch.strided

    @property
    def tensor(self) -> Tensor:
        """The tensor, for a value that is known to be constant."""
        assert self.constant is not None
        return self.constant

    def read_from(self, known: dict[Value, Tensor]) -> Tensor:
        """Its tensor among the `known` ones, or else its constant."""
        tensor = known.get(self)
        return self.tensor if tensor is None else tensor

    @property
    def layout(self) -> BatchLayout:
        """Where the rows lie, for a value that is known to have them."""
        assert self.rows is not None
        return self.rows


@dataclass(frozen=True)
class Size:
    """An integer argument that is a multiple of the batch size."""

    per_row: int


@dataclass(eq=False)
class Node:
    """One operator call. `args` follows the operator's schema, with Values and Sizes to be filled in."""

    op: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[Value] = field(default_factory=list)
    is_view: bool = False
    place: int = -1

    @cached_property
    def inputs(self) -> list[Value]:
        """The values that it reads, each once."""
        found = leaves([self.args, list(self.kwargs.values())])
        return list(dict.fromkeys(leaf for leaf in found if isinstance(leaf, Value)))

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether each element of its output depends only on the matching element of each input."""
        name = getattr(getattr(self.op, "overloadpacket", None), "__name__", None)
        if name in _ELEMENTWISE or self.op in (tap, aten.to.dtype):
            return True
        return len(self.outputs) == 1 and torch.Tag.pointwise in getattr(self.op, "tags", ())

    @property
    def row_bytes(self) -> int:
        """The memory that its largest value takes for each row."""
        return max(1, *(value.row_bytes for value in self.inputs + self.outputs))

    @cached_property
    def weight_bytes(self) -> int:
        """The size of the largest matrix of weights that it reads."""
        weights = (value.tensor for value in self.inputs if value.from_weights and value.constant is not None)
        return max((weight.nbytes for weight in weights if sum(n > 1 for n in weight.shape) > 1), default=0)

    def run(self, read: Callable[[Value], Tensor], rows: int, *, literal: bool = False) -> list[Tensor]:
        """The output tensors for a batch of `rows`."""
        result = self.call(read, rows, literal=literal)
        return [result] if isinstance(result, Tensor) else tensors_in(result)

    def run_on(self, known: dict[Value, Tensor], rows: int) -> None:
        """Add its outputs to the `known` values, which hold all its inputs but the constants."""
        outputs = self.run(lambda value: value.read_from(known), rows)
        known.update(zip(self.outputs, outputs, strict=True))

    def call(self, read: Callable[[Value], Tensor], rows: int, *, literal: bool = False) -> Any:
        """Whatever the operator returns.

        Convolutions, and the pooling after them, are much faster with channels last, and large products by
        oneDNN, but both then add in another order. A `literal` run keeps the usual order, for numbers so
        large that it decides what overflows.
        """
        args = _filled(self.args, read, rows)
        if literal:
            args = [arg.contiguous() if _has_channels_last(arg) else arg for arg in args]
        elif self.op in _CONVOLUTIONS_2D and args[0].ndim == 4:
            args[0] = args[0].to(memory_format=torch.channels_last)
        operator = self.op
        if self.op in _PRODUCTS and not (literal or self.kwargs):
            x, weight, bias = args if self.op is aten.linear.default else (args[1], args[2].t(), args[0])
            if x.numel() * len(weight) >= _LARGE_PRODUCT and _suits_convolution(x, weight, bias):
                operator, args = _linear_by_convolution, [x, weight, bias]
        try:
            return operator(*args, **{name: _filled(arg, read, rows) for name, arg in self.kwargs.items()})
        except (RuntimeError, IndexError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise OperatorError(f"{self.op}: {error}") from error


def _filled(arg: Any, read: Callable[[Value], Tensor], rows: int) -> Any:
    # As a closure it would refer to itself, and keep gigabytes of values until the next collection.
    kind = type(arg)
    if kind is Value:
        return read(arg)
    if kind is list:
        return [_filled(item, read, rows) for item in arg]
    return arg.per_row * rows if kind is Size else arg


_CONVOLUTIONS_2D = {aten.conv2d.default, aten.conv2d.padding}
_PRODUCTS = {aten.linear.default, aten.addmm.default}
_LARGE_PRODUCT = 2**25  # Multiplications. Batches here come in many sizes, and oneDNN prepares for each.
# PyTorch does not tag these as pointwise.
_ELEMENTWISE = {
    "__and__", "__lshift__", "__or__", "__rshift__", "__xor__", "alias", "contiguous", "detach", "gelu",
    "hardswish", "where", "quantize_per_tensor", "dequantize_per_tensor",
}  # fmt: skip


@dataclass(eq=False)
class Trace:
    """The nodes that lead from `inputs` to `output`.

    `nodes` depend on the batch. `folded` ones do not: they have been run, and their outputs are constants.
    `taps` are the nodes at which each watched module put out its result.
    """

    inputs: list[Value]
    output: Value
    nodes: list[Node]
    folded: list[Node]
    taps: dict[tuple[str, str], list[Node]]

    def __post_init__(self) -> None:
        self.readers: dict[Value, list[Node]] = {}
        for place, node in enumerate(self.nodes):
            node.place = place
            for value in node.inputs:
                self.readers.setdefault(value, []).append(node)
        self.last_read = {value: nodes[-1].place for value, nodes in self.readers.items()}
        self.last_read[self.output] = len(self.nodes)

    def spent_by(self, node: Node) -> list[Value]:
        """The values of a node that no later one reads."""
        return [value for value in node.inputs + node.outputs if self.last_read.get(value, -1) <= node.place]

    @property
    def row_bytes(self) -> int:
        """The memory that keeping every value takes, for each row."""
        return sum(value.row_bytes for node in self.nodes if not node.is_view for value in node.outputs)


def _suits_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_plain = (
        type(weight) in (Tensor, torch.nn.Parameter) and weight.is_cpu and weight.dtype == torch.float32
    )
    return (
        is_plain
        and weight.ndim == 2
        and weight.is_contiguous()
        and (bias is None or bias.shape == weight.shape[:1])
    )


def _linear_by_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch gives convolutions to oneDNN, but products to MKL, which leaves AMD's AVX-512 unused."""
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return torch.conv2d(image, weight[..., None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def _has_channels_last(arg: Any) -> bool:
    return type(arg) is Tensor and arg.ndim == 4 and arg.is_contiguous(memory_format=torch.channels_last)


def tap(tensor: Tensor) -> Tensor:
    """The operator of a node that only marks a module's output."""
    return tensor


def lineage(values: Sequence[Value], known: Callable[[Value], bool] = lambda _: False) -> set[Node]:
    """The nodes needed to make `values` from those that are `known`."""
    nodes, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value.node is not None and value.node not in nodes and not known(value):
            nodes.add(value.node)
            pending += value.node.inputs
    return nodes
