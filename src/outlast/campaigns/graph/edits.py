"""Following a fault in a stored weight to the constants made from it: transposed, cast or decoded."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outlast.campaigns.graph.trace import Node, Value, aten


@dataclass(frozen=True)
class Edits:
    """For each fault, the one element of a tensor that it reaches (-1 for none), and its value there."""

    index: Tensor
    values: Tensor

    def seen_in(self, view: Tensor, tensor: Tensor) -> Edits | None:
        """These edits to `tensor`, as another view of its memory shows them, unless that repeats elements."""
        if view.element_size() != tensor.element_size():
            return None
        if (view.shape, view.stride(), view.data_ptr()) == (tensor.shape, tensor.stride(), tensor.data_ptr()):
            return Edits(self.index, self.values.view(view.dtype))
        address = torch.full_like(self.index, int(tensor.storage_offset() - view.storage_offset()))
        for axis, stride in enumerate(tensor.stride()):
            address += self.index // tensor.shape[axis + 1 :].numel() % tensor.shape[axis] * stride
        index = torch.zeros_like(address)
        inside = (self.index >= 0) & (address >= 0)
        span = None  # The stride of the axis before, within which the next must fit.
        for axis in sorted(range(view.ndim), key=view.stride, reverse=True):
            size, stride = view.shape[axis], view.stride(axis)
            if size > 1:
                if not stride or (span is not None and size * stride > span):
                    return None
                inside &= address < size * stride
                index += address // stride * view.shape[axis + 1 :].numel()
                address, span = address % stride, stride
        return Edits(index.where(inside & (address == 0), -1), self.values.view(view.dtype))


def follow(
    stored: Tensor, edits: Edits, views: Sequence[Value], nodes: Sequence[Node]
) -> dict[Value, Edits | None]:
    """The edits to the `views` of a stored weight and to the outputs of the `nodes` that depend on them.

    None stands for a value in which a fault may reach more than one element.
    """
    found = {value: edits.seen_in(value.tensor, stored) if value.is_plain else None for value in views}
    for node in nodes:
        sources = {value: found[value] for value in node.inputs if value in found}
        known = {value: edit for value, edit in sources.items() if edit and value.is_plain}
        for output in node.outputs:
            if output not in found:
                found[output] = _through(node, output, known) if len(known) == len(sources) else None
    return found


def _through(node: Node, output: Value, sources: dict[Value, Edits]) -> Edits | None:
    (source, first), *_ = sources.items()
    made = output.tensor
    if node.is_view:
        return first.seen_in(made, source.tensor) if source is node.args[0] else None
    places = [0, source] if node.op is aten.index_select.default else [[source]]
    is_lookup = node.op in (aten.index.Tensor, aten.index_select.default) and list(node.args[1:]) == places
    table = node.args[0] if is_lookup else None
    if not (node.is_elementwise or table) or "memory_format" in node.kwargs or table in sources:
        return None
    if any(v.tensor.shape != made.shape or not edit.index.equal(first.index) for v, edit in sources.items()):
        return None

    def operand(value: Value) -> Tensor:
        if value in sources:
            return sources[value].values
        tensor = value.tensor
        return tensor if value is table or not tensor.ndim else tensor.expand(made.shape).take(first.index)

    return Edits(first.index, node.run(operand, 0)[0])
