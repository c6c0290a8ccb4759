"""ONNX nodes as steps. Shapes, axes and indices become Python numbers, and all other tensors are stored."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from outlast.errors import InputError, listing
from outlast.files.exported.interpreter import outputs_of
from outlast.files.exported.onnx_codes import quantised_in
from outlast.files.exported.onnx_signatures import DEVICE_PARAMETER, Signature
from outlast.files.exported.onnx_sizes import GENERATORS
from outlast.files.exported.registry import FUNCTIONS
from outlast.files.exported.steps import DEVICE, Graph, Input, Step, Value

# The operators whose meaning changed, and the opset from which it is today's.
_CHANGED = {"Softmax": 13, "LogSoftmax": 13, "Resize": 11, "GroupNormalization": 21}
_MEASURES = ("Shape", "Size")
_WHOLE = (torch.int64, torch.bool)


@dataclass(frozen=True)
class Node:
    """An operator of some `kind`. An input that is left out has an empty name."""

    name: str
    kind: str
    inputs: list[str]
    attributes: dict[str, Any]
    outputs: list[str]


@dataclass(frozen=True)
class Source:
    """An ONNX model, in which float weights are Parameters. `refused` names what could not be read."""

    opset: int
    inputs: list[Input]
    nodes: list[Node]
    outputs: list[str]
    tensors: dict[str, Tensor]
    refused: set[str]


class Translation:
    """Turns a source into a `graph`, and collects all that is `refused` on the way."""

    def __init__(self, source: Source) -> None:
        self._source, self.refused = source, set(source.refused)
        self._tensors = dict(source.tensors)
        self._written: set[str] = set()  # The single numbers that Constant nodes write into the program.
        self._numbers: dict[str, Any] = {}  # Python numbers, or the Values that will be such.
        self._stored: dict[str, Tensor] = {}
        self._first_names: dict[int, str] = {}
        self._steps: list[Step] = []
        self._converted: set[str] = set()
        self._shapes = self._shapes_needed()
        self._read = {*source.outputs, *(name for node in source.nodes for name in node.inputs if name)}
        self._known = {"", *source.tensors, *(each.name for each in source.inputs)}
        for node in source.nodes:
            self._require(node.inputs)
            self._add(node)
            self._known.update(node.outputs)
        self._require(source.outputs)

    def graph(self) -> Graph:
        """One output is returned as it is, and several by name."""
        outputs = {name: self._as_tensor(name) for name in self._source.outputs}
        result = outputs if len(outputs) > 1 else outputs[self._source.outputs[0]]
        graph = Graph(self._source.inputs, self._steps, result, self._stored, {})
        return replace(graph, quantised=quantised_in(graph))

    def _require(self, names: list[str]) -> None:
        if missing := [name for name in names if name not in self._known]:
            raise InputError(
                f"The ONNX graph is damaged or unsorted: nothing gives {listing(missing)} in time."
            )

    def _name_of(self, node: Node) -> str:
        since = _CHANGED.get(node.kind, 0)
        return f"{node.kind} before opset {since}" if self._source.opset < since else node.kind

    def _shapes_needed(self) -> set[str]:
        """The values on the way to an input that is a shape."""
        needed: set[str] = set()
        for node in reversed(self._source.nodes):
            if function := FUNCTIONS.get(f"onnx.{self._name_of(node)}"):
                takes_tensor, is_needed = (
                    Signature(function).takes_tensor,
                    not needed.isdisjoint(node.outputs),
                )
                needed.update(
                    name for at, name in enumerate(node.inputs) if is_needed or not takes_tensor(at)
                )
        return needed

    def _add(self, node: Node) -> None:
        kind = self._name_of(node)
        if kind == "Constant":
            self._add_constant(node)
        elif kind in _MEASURES:
            (name,) = node.inputs
            self._add_sizes(node, [self._numbers[name] if name in self._numbers else self._as_tensor(name)])
        elif f"onnx.{kind}" not in FUNCTIONS:
            self.refused.add(kind)
        elif self._is_on_sizes(node):
            self._add_sizes(node, [self._as_numbers(name) for name in node.inputs])
        elif kind == "Identity" and node.inputs[0] in self._tensors:  # How exporters share equal tensors.
            self._tensors[node.outputs[0]] = self._tensors[node.inputs[0]]
            if node.inputs[0] in self._written:
                self._written.add(node.outputs[0])
        else:
            self._add_operator(node, kind)

    def _add_constant(self, node: Node) -> None:
        ((form, value),) = node.attributes.items()
        if form in ("sparse_value", "value_string", "value_strings"):
            self.refused.add(f"Constant ({form})")
            return
        self._tensors[node.outputs[0]] = tensor = torch.as_tensor(value)
        if not tensor.ndim:
            self._written.add(node.outputs[0])

    def _is_on_sizes(self, node: Node) -> bool:
        def is_whole(name: str) -> bool:
            return (
                not name
                or name in self._numbers
                or (name in self._tensors and self._tensors[name].dtype in _WHOLE)
            )

        if f"sizes.{node.kind}" not in FUNCTIONS or not all(map(is_whole, node.inputs)):
            return False
        if (
            node.kind == "ConstantOfShape"
            and node.attributes.get("value", torch.zeros(1)).dtype not in _WHOLE
        ):
            return False
        if node.kind in GENERATORS:
            return node.outputs[0] in self._shapes
        return node.attributes.get("to", torch.int64) in _WHOLE

    def _add_sizes(self, node: Node, args: list[Any]) -> None:
        step = Step(node.name, f"sizes.{node.kind}", args, _plain(node.attributes), node.outputs)
        if step.reads or self.refused:
            self._steps.append(step)
            self._numbers[node.outputs[0]] = Value(node.outputs[0])
        else:
            self._numbers[node.outputs[0]] = outputs_of(step, {})[0]

    def _add_operator(self, node: Node, kind: str) -> None:
        signature, attributes = Signature(FUNCTIONS[f"onnx.{kind}"]), _plain(node.attributes)
        args = [
            self._as_tensor(name, signature.role(at))
            if signature.takes_tensor(at)
            else self._as_numbers(name)
            for at, name in enumerate(node.inputs)
        ]
        if kind == "Split":
            attributes.setdefault("num_outputs", len(node.outputs))
        objections = signature.objections(args, attributes)
        if not signature.spreads and not self._read.isdisjoint(node.outputs[1:]):
            objections.append("with more than one output")
        self.refused.update(f"{kind} ({objection})" for objection in objections)
        if signature.needs_device:
            attributes[DEVICE_PARAMETER] = DEVICE
        outputs = node.outputs if signature.spreads else node.outputs[:1]
        self._steps.append(Step(node.name, f"onnx.{kind}", args, attributes, outputs, signature.spreads))

    def _as_numbers(self, name: str) -> Any:
        if name in self._tensors:
            return self._tensors[name].tolist()
        if name in self._numbers or not name:
            return self._numbers.get(name)
        return self._convert(f"{name}#numbers", "outlast.numbers", [Value(name)])

    def _as_tensor(self, name: str, role: str = "") -> Value | None:
        if name in self._numbers:
            return self._convert(f"{name}#tensor", "outlast.tensor", [self._numbers[name], None, DEVICE])
        if (tensor := self._tensors.get(name)) is None:
            return Value(name) if name else None
        if tensor.dtype in _WHOLE or (name in self._written and not role.endswith(("scale", "zero_point"))):
            return self._convert(f"{name}#tensor", "outlast.tensor", [tensor.tolist(), tensor.dtype, DEVICE])
        name = self._first_names.setdefault(id(tensor), name)
        self._stored[name] = tensor
        return Value(name)

    def _convert(self, name: str, operator: str, args: list[Any]) -> Value:
        if name not in self._converted:
            self._converted.add(name)
            self._steps.append(Step(name, operator, args, {}, [name]))
        return Value(name)


def _plain(attributes: dict[str, Any]) -> dict[str, Any]:
    """A tensor among the attributes is one number to fill with, which goes as that number and its type."""
    return {
        name: (each.item(), each.dtype) if isinstance(each, Tensor) else each
        for name, each in attributes.items()
    }
