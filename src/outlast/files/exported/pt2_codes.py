"""PT2E's quantisation as Outlast's own steps, with every scale and zero point a stored tensor."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from outlast.files.exported import aten
from outlast.files.exported.steps import Graph, Quantised, Step, Value, mapped, names_in

_STEPS = {
    f"quantized_decomposed.{verb}_{kind}": f"outlast.{ours}"
    for verb, ours in (("quantize", "quantise"), ("dequantize", "dequantise"))
    for kind in ("per_tensor.default", "per_tensor.tensor", "per_channel.default")
}


def with_plain_quantisation(graph: Graph) -> Graph:
    """The graph with its quantising operators replaced, and with tied tensors under one name."""
    return _Rewriter(_untied(graph)).graph()


def _untied(graph: Graph) -> Graph:
    firsts = {id(tensor): name for name, tensor in reversed(graph.stored.items())}

    def first(leaf: Any) -> Any:
        is_stored = isinstance(leaf, Value) and leaf.name in graph.stored
        return Value(firsts[id(graph.stored[leaf.name])]) if is_stored else leaf

    steps = [replace(s, args=mapped(first, s.args), kwargs=mapped(first, s.kwargs)) for s in graph.steps]
    return replace(graph, steps=steps, result=mapped(first, graph.result))


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._stored = graph, dict(graph.stored)
        self._quantised: Quantised = {}
        # By the name of some codes and a number that the graph writes beside them.
        self._lifted: dict[tuple[str, str, float], Value] = {}

    def graph(self) -> Graph:
        steps = [self._rewritten(step) if step.operator in _STEPS else step for step in self._graph.steps]
        # PT2E calls these `_frozen_param0` and `_scale_0`. They are better named after their layer.
        parts = {name for codes, rest in self._quantised.items() for name in (codes, *rest[:2])}
        paths = {name: path for name, path in self._graph.paths.items() if name not in parts or "." in path}
        return replace(self._graph, steps=steps, stored=self._stored, quantised=self._quantised, paths=paths)

    def _rewritten(self, step: Step) -> Step:
        roles = aten.parameters(aten.find(step.operator)) or []
        given = dict(zip(roles, step.args, strict=False)) | step.kwargs
        x, scale, zero_point = (given[role] for role in roles[:3])
        operator, axis, dtype = _STEPS[step.operator], given.get("axis"), given["dtype"]
        if dtype.is_floating_point:  # Float8 is not rounded to whole numbers.
            return step
        codes = step.outputs[0] if operator == "outlast.quantise" else x.name
        if not isinstance(scale, Value):
            fits = torch.iinfo(dtype).min <= zero_point <= torch.iinfo(dtype).max
            scale = self._lift(codes, "scale", scale, torch.float32)
            zero_point = self._lift(codes, "zero_point", zero_point, dtype if fits else torch.int32)
        if operator == "outlast.quantise":
            rest = [given["quant_min"], given["quant_max"], dtype]
        else:
            rest = [given.get("out_dtype") or torch.float32]
            if all(name in self._stored for name in names_in([x, scale, zero_point])):
                stored: Tensor = self._stored[codes]
                channels = None if axis is None else axis % stored.ndim
                self._quantised.setdefault(codes, (scale.name, zero_point and zero_point.name, channels))
        return replace(step, operator=operator, args=[x, scale, zero_point, axis, *rest], kwargs={})

    def _lift(self, codes: str, role: str, number: float, dtype: torch.dtype) -> Value:
        """One tensor serves the step that makes some codes and all that read them, as on a device."""
        if (key := (codes, role, number)) not in self._lifted:
            self._lifted[key] = Value(f"{codes}#{role}{len(self._lifted)}")
            self._stored[self._lifted[key].name] = torch.tensor(number, dtype=dtype)
        return self._lifted[key]
