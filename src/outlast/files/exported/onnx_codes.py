"""Which of an ONNX graph's stored tensors are codes, and which scale and zero point go with each."""

from collections.abc import Iterator

from outlast.files.exported.interpreter import operator_named
from outlast.files.exported.onnx_signatures import Signature
from outlast.files.exported.steps import Graph, Quantised, Step, Value

_WEIGHT_AXES = {
    "onnx.QLinearConv": 0,
    "onnx.ConvInteger": 0,
    "onnx.QLinearMatMul": -1,
    "onnx.MatMulInteger": -1,
}
# These pass codes on unchanged, as from a table of embeddings.
_MOVES = {"onnx.Gather", "onnx.Reshape", "onnx.Transpose"}


def quantised_in(graph: Graph) -> Quantised:
    """The stored codes whose scale and zero point are stored too."""
    makers = {name: step for step in graph.steps for name in step.outputs}
    found: Quantised = {}
    for step in graph.steps:
        for codes, scale, zero_point in _triples(step, graph, makers):
            is_per_channel = scale in graph.stored and graph.stored[scale].numel() > 1
            while not is_per_channel and codes in makers and makers[codes].operator in _MOVES:
                codes = makers[codes].args[0].name
            if all(name in graph.stored for name in (codes, scale, zero_point or scale)):
                axis = _axis(step) % graph.stored[codes].ndim if is_per_channel else None
                found.setdefault(codes, (scale, zero_point, axis))
    return found


def _triples(step: Step, graph: Graph, makers: dict[str, Step]) -> Iterator[tuple[str, str, str | None]]:
    """Inputs called `x`, `x_scale` and `x_zero_point` belong together."""
    if not step.operator.startswith("onnx."):
        return
    signature = Signature(operator_named(step.operator))
    named = {signature.role(place): arg.name for place, arg in enumerate(step.args) if isinstance(arg, Value)}
    if step.operator.endswith("Integer"):
        named["weight_scale"] = _later_scale(step, graph, makers)
    for role, name in named.items():
        if scale := named.get(f"{role}_scale"):
            yield name, scale, named.get(f"{role}_zero_point")


def _later_scale(product: Step, graph: Graph, makers: dict[str, Step]) -> str:
    """Dynamic quantisation casts a product's sums, and multiplies them by the product of two scales."""
    for step in graph.steps:
        if step.operator == "onnx.Mul" and len(step.reads) == 2:
            cast, scales = (makers.get(name) for name in step.reads)
            if cast and scales and cast.reads == product.outputs and scales.operator == "onnx.Mul":
                return next((name for name in scales.reads if name in graph.stored), "")
    return ""


def _axis(step: Step) -> int:
    if step.operator.endswith("QGemm"):
        return 0 if step.kwargs.get("transB") else 1
    return int(_WEIGHT_AXES.get(step.operator, step.kwargs.get("axis", 1)))
