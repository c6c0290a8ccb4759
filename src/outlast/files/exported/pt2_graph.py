"""An exported program's JSON as steps."""

import json
from collections.abc import Iterator
from typing import Any

import torch

from outlast.files.exported import aten
from outlast.files.exported.pt2_codes import with_plain_quantisation
from outlast.files.exported.pt2_file import DTYPES, Archive
from outlast.files.exported.steps import DEVICE, Graph, Input, Step, Value, names_in

_STATE = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
_STRIDED = 7
# With other rows or strides than at export, a view may have to be a copy.
_STAND_INS = {
    "aten.view.default": "aten.reshape.default",
    "aten._unsafe_view.default": "aten.reshape.default",
}
_INNER = "export.access_subclass_inner_tensor.default"
_WITHOUT_GRADIENTS = "higher_order.wrap_with_set_grad_enabled"
_TRAINING = "training mode (export the model after `eval()`)"
_STATEFUL = "changes to its own state as it runs"


class Translation:
    """Turns an archive into a `graph`, and collects all that is `refused` on the way."""

    def __init__(self, archive: Archive) -> None:
        self._archive, self._module = archive, archive.program["graph_module"]
        self.refused: set[str] = set()
        self._inputs: list[Input] = []
        self._paths: dict[str, str] = {}
        self._aliases: dict[str, Any] = {}
        for spec in self._module["signature"]["input_specs"]:
            self._add_input(*_union(spec))
        self._steps = list(self._steps_of(self._module["graph"], ""))
        specs = [_union(spec) for spec in self._module["signature"]["output_specs"]]
        self._outputs = [self._argument(spec["arg"], "") for kind, spec in specs if kind == "user_output"]
        if self._writes_state() or {kind for kind, _ in specs} - {"user_output", "user_input_mutation"}:
            self.refused.add(_STATEFUL)

    def graph(self) -> Graph:
        """Outputs are arranged as they were, with dicts and tuples for classes of the user's own."""
        read = {*names_in(self._outputs), *(name for step in self._steps for name in step.reads)}
        paths = {name: path for name, path in self._paths.items() if name in read}
        stored = {name: self._archive.tensor(path) for name, path in paths.items()}
        _, spec = json.loads(self._module["module_call_graph"][0]["signature"]["out_spec"])
        result = _arranged(spec, iter(self._outputs))
        return with_plain_quantisation(Graph(self._inputs, self._steps, result, stored, {}, paths))

    def _add_input(self, kind: str, spec: dict[str, Any]) -> None:
        if kind in _STATE:
            self._paths[spec["arg"]["name"]] = spec[_STATE[kind]]
        elif kind == "user_input" and "as_tensor" in spec["arg"]:
            name = spec["arg"]["as_tensor"]["name"]
            meta = self._module["graph"]["tensor_values"][name]
            self._inputs.append(Input(name, DTYPES[meta["dtype"]], [n.get("as_int") for n in meta["sizes"]]))
        elif kind != "constant_input" and "as_none" not in spec["arg"]:  # Those are built into the graph.
            self.refused.add(f"an input that is no tensor ({kind})")

    def _steps_of(self, graph: dict[str, Any], scope: str) -> Iterator[Step]:
        """`scope` comes before the names of a nested graph's values, which may repeat those outside."""
        for node in graph["nodes"]:
            operator = node["target"].removeprefix("torch.ops.")
            operator = _STAND_INS.get(operator, operator)
            if operator == _WITHOUT_GRADIENTS:
                yield from self._inlined(node, scope)
            elif operator == _INNER:
                yield self._step(node, "outlast.inner", scope)
            elif aten.find(operator) is None:
                self.refused.add(operator)
            elif operator.split(".")[1] not in aten.CHECKS:
                yield self._step(node, operator, scope)

    def _step(self, node: dict[str, Any], operator: str, scope: str) -> Step:
        named = {each["name"]: self._argument(each["arg"], scope) for each in node["inputs"]}
        if (named.get("train") or named.get("training")) and named.get("p", named.get("dropout")) != 0:
            self.refused.add(_TRAINING)
        keywords = {each["name"] for each in node["inputs"] if each.get("kind") == 2}
        args = [self._argument(each["arg"], scope) for each in node["inputs"] if each["name"] not in keywords]
        outputs, spreads = self._outputs_of(node, scope)
        kwargs = {name: arg for name, arg in named.items() if name in keywords}
        return Step(node.get("name") or outputs[0], operator, args, kwargs, outputs, spreads)

    def _outputs_of(self, node: dict[str, Any], scope: str) -> tuple[list[str], bool]:
        outputs = [self._argument(each, scope) for each in node["outputs"]]
        spreads = len(outputs) > 1 or isinstance(outputs[0], list)
        flat = outputs[0] if spreads and len(outputs) == 1 else outputs
        return [each.name if isinstance(each, Value) else "" for each in flat], spreads

    def _inlined(self, node: dict[str, Any], scope: str) -> Iterator[Step]:
        _, body, *operands = (each["arg"] for each in node["inputs"])
        graph, inner = body["as_graph"]["graph"], f"{scope}{body['as_graph']['name']}/"
        for parameter, operand in zip(graph["inputs"], operands, strict=True):
            self._aliases[self._argument(parameter, inner).name] = self._argument(operand, scope)
        yield from self._steps_of(graph, inner)
        for name, output in zip(self._outputs_of(node, scope)[0], graph["outputs"], strict=False):
            self._aliases[name] = self._argument(output, inner)

    def _argument(self, argument: dict[str, Any], scope: str) -> Any:
        match _union(argument):
            case "as_none", _:
                return None
            case "as_tensor", {"name": name}:
                return self._argument({"as_name": name}, scope)
            case "as_name", name:
                return self._aliases.get(scope + name, Value(scope + name))
            case "as_tensors", items:
                return [self._argument({"as_tensor": item}, scope) for item in items]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor", inner:
                return self._argument(inner, scope)
            case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors", items:
                return [self._argument(item, scope) for item in items]
            case kind, value:
                return self._literal(kind, value)

    def _literal(self, kind: str, value: Any) -> Any:
        match kind:
            case "as_int" | "as_ints" | "as_bool" | "as_bools" | "as_string" | "as_strings" | "as_int_lists":
                return value
            case "as_float":  # Infinities are written as text.
                return float(value)
            case "as_floats":
                return list(map(float, value))
            case "as_scalar_type":
                return DTYPES[value]
            case "as_memory_format":
                return _FORMATS[value]
            case "as_layout" if value == _STRIDED:
                return torch.strided
            case "as_device":
                return DEVICE
        self.refused.add(f"an argument of the kind {kind}")
        return None

    def _writes_state(self) -> bool:
        state = set(self._paths)
        for step in self._steps:
            operator = aten.find(step.operator)
            if aten.aliases(operator) and not state.isdisjoint(names_in(step.args[:1])):
                if aten.writes(operator):
                    return True
                state.update(step.outputs)
        return False


def _union(value: dict[str, Any]) -> tuple[str, Any]:
    ((kind, content),) = value.items()
    return kind, content


def _arranged(spec: dict[str, Any], leaves: Iterator[Any]) -> Any:
    if spec["type"] is None:
        return next(leaves)
    items = [_arranged(child, leaves) for child in spec["children_spec"]]
    keys = json.loads(spec["context"]) if spec["context"].startswith("[") else None
    if keys and len(keys) == len(items) and all(isinstance(key, str | int) for key in keys):
        return dict(zip(keys, items, strict=True))
    return items if spec["type"] == "builtins.list" else tuple(items)
