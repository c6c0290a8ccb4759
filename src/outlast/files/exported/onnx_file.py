"""An ONNX file as nodes and tensors. This is the only module that needs the `onnx` package."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper, inliner, numpy_helper
from torch import Tensor, nn

from outlast.errors import InputError
from outlast.files.exported.onnx_graph import Node, Source
from outlast.files.exported.steps import Input

_OLDEST_OPSET = 7  # Before it, broadcasting meant something else.
# fmt: off
_DTYPES = {
    "FLOAT": torch.float32, "FLOAT16": torch.float16, "BFLOAT16": torch.bfloat16, "DOUBLE": torch.float64,
    "INT8": torch.int8, "INT16": torch.int16, "INT32": torch.int32, "INT64": torch.int64,
    "UINT8": torch.uint8, "UINT16": torch.uint16, "BOOL": torch.bool,
}
# fmt: on
_TYPE_ATTRIBUTES = {"to", "output_dtype"}


def parse(path: Path) -> Source:
    """What a file holds, and what in it cannot be read."""
    try:
        # `onnx` refuses external data that lies outside the file's folder, or behind a link.
        model = onnx.load(path, format="protobuf")
        if model.functions:
            model = inliner.inline_local_functions(model)
    except (DecodeError, onnx.checker.ValidationError, OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as an ONNX model: {error}") from error
    if not model.graph.output:
        raise InputError(f"Cannot read {path} as an ONNX model: it has no outputs.")
    return _Parser(model.graph, set()).source(model)


@dataclass
class _Parser:
    graph: onnx.GraphProto
    refused: set[str]

    def source(self, model: onnx.ModelProto) -> Source:
        opset = max(
            (each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0
        )
        if 0 < opset < _OLDEST_OPSET:
            self.refused.add(f"opset {opset}")
        if self.graph.sparse_initializer:
            self.refused.add("sparse tensors")
        tensors = {each.name: self._tensor(each) for each in self.graph.initializer}
        tensors = {
            name: nn.Parameter(tensor) if tensor.is_floating_point() and tensor.ndim else tensor
            for name, tensor in tensors.items()
        }
        nodes = [self._node(node, place) for place, node in enumerate(self.graph.node)]
        inputs = [self._input(each) for each in self.graph.input if each.name not in tensors]
        return Source(opset, inputs, nodes, [each.name for each in self.graph.output], tensors, self.refused)

    def _dtype(self, number: int) -> torch.dtype:
        if (name := TensorProto.DataType.Name(number)) not in _DTYPES:  # type: ignore[arg-type, unused-ignore]
            self.refused.add(f"tensors of {name.lower()}")
        return _DTYPES.get(name, torch.float32)

    def _tensor(self, proto: TensorProto) -> Tensor:
        dtype = self._dtype(proto.data_type)
        if self.refused:
            return torch.zeros((), dtype=dtype)
        array = np.array(numpy_helper.to_array(proto))
        return torch.from_numpy(array.view(np.int16) if dtype == torch.bfloat16 else array).view(dtype)

    def _input(self, proto: onnx.ValueInfoProto) -> Input:
        kind = proto.type.tensor_type
        if not kind.HasField("shape"):
            self.refused.add(f"the input {proto.name!r}, which is no tensor of known rank")
        shape = [each.dim_value if each.dim_value > 0 else None for each in kind.shape.dim]
        return Input(proto.name, self._dtype(kind.elem_type), shape)

    def _node(self, proto: onnx.NodeProto, place: int) -> Node:
        kind = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        attributes = {each.name: self._attribute(each) for each in proto.attribute}
        return Node(
            proto.name or f"{proto.op_type}_{place}", kind, list(proto.input), attributes, list(proto.output)
        )

    def _attribute(self, proto: AttributeProto) -> Any:
        value = helper.get_attribute_value(proto)
        if proto.name in _TYPE_ATTRIBUTES and isinstance(value, int):
            return self._dtype(value) if value else None
        if isinstance(value, TensorProto):
            return self._tensor(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value
