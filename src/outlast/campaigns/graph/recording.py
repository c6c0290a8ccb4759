"""Watching one forward pass, and writing it down as nodes that never change a tensor in place.

Unlike `torch.export`, this takes milliseconds, imports nothing, and sees the path that the model really runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from outlast.campaigns.graph.quantisation import spelt_out
from outlast.campaigns.graph.recurrent import is_stacked, layer_by_layer
from outlast.campaigns.graph.trace import Node, Value, aten, tap
from outlast.evaluation.audit import Watcher
from outlast.evaluation.tensors import memory_of, tensors_in

# These leave PyTorch, so what is done with the numbers cannot be followed.
_ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__", "__repr__", "__format__"}
# The shapes that these give, or the memory that they read, depend on more than their arguments' shapes.
_UNSTEADY = {
    "_pack_padded_sequence", "_unique2", "argwhere", "as_strided", "bincount", "masked_select", "nonzero",
    "nonzero_numpy", "unique_consecutive", "unique_dim",
}  # fmt: skip
# A replayed tensor may lie in memory in another order, which `view` would refuse.
_STAND_INS = {aten.view.default: aten.reshape.default, aten.view_as.default: aten.reshape_as.default}


@dataclass(eq=False)
class _Memory:
    """A piece of memory: the value that it holds now, and every value that shows it."""

    value: Value
    tensor: Tensor
    shown: list[Value] = field(default_factory=list)


@dataclass(eq=False)
class _Handle:
    """A live tensor: the views that lead to it from its memory, and its value when that held `base`."""

    tensor: Tensor
    memory: _Memory
    views: tuple[tuple[Node, Value, int], ...]  # Each is a node, the argument viewed, and the output taken.
    base: Value
    value: Value


class Recorder(Watcher):
    """The nodes of whatever runs inside `watch`, and what each value `seen` came to."""

    inputs: list[Value]
    output: Value

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self.held: list[Value] = []  # Tensors that were there before: weights, buffers and literals.
        self.seen: dict[Value, Tensor] = {}
        self.decisions: list[tuple[Node, Any]] = []  # Numbers that went to Python, which may branch on them.
        self.taps: dict[tuple[str, str], list[Node]] = {}
        self.refusal: str | None = None
        self._handles: dict[int, _Handle] = {}
        self._live: dict[Value, Tensor] = {}  # Unlike `seen`, these show later writes.

    def watch(self, function: Callable[[], Tensor], inputs: Sequence[Tensor]) -> None:
        """Record a function of these tensors."""
        self.inputs = [self._adopt(tensor, Value(from_inputs=True)) for tensor in inputs]
        # In inference mode, whole operators such as `linear` arrive here before they are split up.
        with torch.inference_mode(), _Escapes(self), self:
            result = function()
        self.output = self._value_of(result)

    def tap(self, key: tuple[str, str], output: Tensor) -> Tensor:
        """Mark a module's output. The model must go on with the tensor returned."""
        copy = output.clone(memory_format=torch.contiguous_format)
        node = self.nodes[-1]
        node.op, node.kwargs, node.is_view = tap, {}, True
        self.taps.setdefault(key, []).append(node)
        return copy

    def see(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # A literal, which the model may go on to write to.
            op = aten.clone.default
        if steps := partial(layer_by_layer, op) if is_stacked(op, args) else spelt_out(op):
            with self:
                return steps(*args, **kwargs)
        if (place := _example_of_type(op)) is not None:  # Its numbers are not read, so they must not count.
            args = [*args[:place], args[place].new_empty(0), *args[place + 1 :]]
        node = self._node(op, args, kwargs)
        if _is_unsteady(op, args):
            self.refusal = f"it calls {op.overloadpacket.__name__}, whose result depends on the data's layout"
        written = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
        if written == ["self"] and isinstance(args[0], Tensor) and torch.Tag.inplace_view not in op.tags:
            return self._write(node, args[0], lambda: op(*args, **kwargs))
        if written and op is not aten.detach_.default:
            self.refusal = f"it calls {op.__name__}, which changes a tensor's shape or fills one given to it"
        result = op(*args, **kwargs)
        if outputs := tensors_in(result):
            self._note(node, outputs, tensors_in(args))
        elif result is not None:
            self.decisions.append((node, result))
        return result

    def _node(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        def described(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return [described(item) for item in arg]
            return self._value_of(arg) if isinstance(arg, Tensor) else arg

        omitted = [a.default_value for a in op._schema.arguments[len(args) :] if not a.kwarg_only]
        if op is aten.squeeze.default:  # Otherwise a batch of one would lose its rows' axis.
            op, args = aten.squeeze.dims, [args[0], [axis for axis, n in enumerate(args[0].shape) if n == 1]]
        keywords = {name: described(arg) for name, arg in kwargs.items()}
        return Node(_STAND_INS.get(op, op), described([*args, *omitted]), keywords)

    def _note(self, node: Node, outputs: list[Tensor], arguments: list[Tensor]) -> None:
        if len(outputs) == 1 and any(outputs[0] is argument for argument in arguments):
            return  # It gave back what it was given, as dropout does.
        self._add(node, len(outputs))
        sources = {memory_of(argument): argument for argument in reversed(arguments)}
        for place, (output, value) in enumerate(zip(outputs, node.outputs, strict=True)):
            if (source := sources.get(memory_of(output))) is None:
                self._adopt(output, value)
                continue
            parent, node.is_view = self._handles[id(source)], True
            views = (*parent.views, (node, parent.value, place))
            self._handles[id(output)] = _Handle(output, parent.memory, views, parent.base, value)
            self._show(parent.memory, value, output)

    def _write(self, node: Node, target: Tensor, act: Callable[[], Any]) -> Any:
        """An in-place operator becomes a node that makes a new value for the whole piece of memory."""
        handle = self._handles[id(target)]
        memory = handle.memory
        if memory.value.constant is not None:
            self.refusal = "it changes its own state as it runs"
            return target  # Unwritten, since it may be the user's.
        for value in memory.shown:
            self.seen[value] = self.seen[value].clone()
        memory.shown.clear()
        result = act()
        if handle.views:
            order = sorted(range(memory.tensor.ndim), key=memory.tensor.stride, reverse=True)
            calls = [(view.op, view.args.index(source), place) for view, source, place in handle.views]
            rest = [[None if arg is source else arg for arg in view.args] for view, source, _ in handle.views]
            writer = partial(_written_through, node.op, order, calls)
            node = Node(writer, [memory.value, rest, *node.args[1:]], node.kwargs)
        else:
            node = replace(node, op=_out_of_place(node.op, {self.seen[value].dtype for value in node.inputs}))
        memory.value = self._add(node, 1)[0]
        self._show(memory, memory.value, memory.tensor)
        return result

    def _value_of(self, tensor: Tensor) -> Value:
        if (handle := self._handles.get(id(tensor))) is None:
            self.held.append(self._adopt(tensor, Value(constant=tensor)))
            return self.held[-1]
        if handle.base is not handle.memory.value:  # Its memory has been written to: take the views again.
            handle.base = handle.value = handle.memory.value
            for view, source, place in handle.views:
                args = [handle.value if arg is source else arg for arg in view.args]
                again = Node(view.op, args, view.kwargs, is_view=True)
                handle.value = self._add(again, len(view.outputs))[place]
                for old, new in zip(view.outputs, again.outputs, strict=True):
                    self._show(handle.memory, new, self._live[old])
        return handle.value

    def _add(self, node: Node, outputs: int) -> list[Value]:
        node.outputs = [Value(node) for _ in range(outputs)]
        self.nodes.append(node)
        return node.outputs

    def _adopt(self, tensor: Tensor, value: Value) -> Value:
        memory = _Memory(value, tensor)
        self._handles[id(tensor)] = _Handle(tensor, memory, (), value, value)
        self._show(memory, value, tensor)
        return value

    def _show(self, memory: _Memory, value: Value, tensor: Tensor) -> None:
        self.seen[value] = self._live[value] = tensor
        memory.shown.append(value)


class _Escapes(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in _ESCAPES:
            self._recorder.refusal = f"it takes numbers out of PyTorch with `{name}`"
        return function(*args, **(kwargs or {}))


def _example_of_type(op: Any) -> int | None:
    """The place of an argument that only gives the result its type and device."""
    if op in (aten.type_as.default, aten.to.other):
        return 1
    return 0 if op.overloadpacket.__name__ in ("new_empty", "new_full", "new_ones", "new_zeros") else None


def _is_unsteady(op: Any, args: Sequence[Any]) -> bool:
    name = op.overloadpacket.__name__
    if name == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    if name == "repeat_interleave":
        return not isinstance(args[-1 if len(args) == 1 else 1], int)
    return name in _UNSTEADY or op is aten.where.default


def _out_of_place(op: Any, types: set[torch.dtype]) -> Callable[..., Tensor]:
    twin = getattr(getattr(aten, op.overloadpacket.__name__[:-1], None), op._overloadname, None)
    keeps_type = len(types) == 1 and types.pop().is_floating_point
    return twin if twin and keeps_type and torch.Tag.pointwise in twin.tags else partial(_written_to_copy, op)


def _written_to_copy(op: Callable[..., Tensor], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return op(target.clone(), *args, **kwargs)


def _written_through(
    op: Callable[..., Tensor],
    order: list[int],
    views: list[tuple[Callable[..., Any], int, int]],
    base: Tensor,
    view_args: list[list[Any]],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """A copy of `base` with one view of it written to. It is laid out as recorded, so that views stay so."""
    copy = torch.empty_permuted(base.shape, order, dtype=base.dtype, device=base.device).copy_(base)
    target = copy
    for (view, source, place), rest in zip(views, view_args, strict=True):
        target = tensors_in(view(*rest[:source], target, *rest[source + 1 :]))[place]
    op(target, *args, **kwargs)
    return copy
