"""The graph of a module from `torch.export` or PT2E as steps, and back.

PyTorch turns a graph into Python source. So that a file cannot write to that source, every name and argument
is checked before it enters a graph.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from outlast.files.exported import aten
from outlast.files.exported.program import Routine
from outlast.files.exported.steps import Step, Value, filled

_GUARDS = "_guards_fn"  # Export's check of the inputs' shapes, which is compiled Python.
_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.layout, torch.memory_format, torch.device)
_ARITHMETIC = {function: name for name, function in aten.ARITHMETIC.items()}


def is_export_machinery(value: Any) -> bool:
    """Whether this is a module or a hook with which `torch.export` checks inputs."""
    return getattr(value, "__module__", None) == "torch.export._unlift" and not isinstance(
        value, fx.GraphModule
    )


def routine_of(module: nn.Module) -> Routine | None:
    """What a graph module does, or None if it is none, or calls more than PyTorch's operators."""
    if not isinstance(module, fx.GraphModule):
        return None
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    try:
        parameters = _parameters(module, inputs)
        names = {node: Value(node.name) for node in graph.nodes} | dict(
            zip(inputs, map(Value, parameters), strict=True)
        )
        steps = [step for node in graph.nodes for step in _steps(node, names)]
        if _GUARDS in module._modules or getattr(module, "validate_inputs", False):
            steps = [*_shape_checks(inputs, names), *steps]
        result = _plain(graph.process_outputs(graph.output_node().args[0]), names)
    except ValueError:
        return None
    held = {node.name: str(node.target) for node in graph.find_nodes(op="get_attr")}
    return Routine(parameters, held, steps, result)


def graph_of(routine: Routine, module: nn.Module) -> fx.Graph:
    """The graph that runs a routine on a module's tensors."""
    graph = fx.Graph()
    nodes = {name: graph.placeholder(_word(name)) for name in routine.parameters}
    for name, path in routine.held.items():
        owner, _, attribute = ".".join(map(_word, path.split("."))).rpartition(".")
        if not isinstance(getattr(module.get_submodule(owner), attribute), Tensor):
            raise ValueError(f"{path} is no tensor")
        nodes[name] = graph.get_attr(path)
    for step in routine.steps:
        if (operator := aten.find(step.operator)) is None:
            raise ValueError(f"{step.operator} is no operator of PyTorch")
        args, kwargs = filled(_plain([step.args, step.kwargs], {}), nodes)
        node = graph.call_function(operator, tuple(args), {_word(key): arg for key, arg in kwargs.items()})
        nodes.update(dict.fromkeys(step.outputs, node))
    graph.output(filled(_plain(routine.result, {}), nodes))
    return graph


def _word(name: str) -> str:
    if not re.fullmatch(r"\w+", name):
        raise ValueError(f"{name!r} is no name")
    return name


def _parameters(module: fx.GraphModule, inputs: list[fx.Node]) -> list[str]:
    args, kwargs = module._in_spec.unflatten(inputs) if "_in_spec" in vars(module) else (inputs, {})
    if not all(isinstance(each, fx.Node) and not each.args for each in (*args, *kwargs.values())):
        raise ValueError("an input is nested, or has a default")
    return [_word(name) for name in (*(str(each.target) for each in args), *kwargs)]


def _steps(node: fx.Node, names: Mapping[fx.Node, Value]) -> Iterator[Step]:
    if node.op in ("placeholder", "get_attr", "output") or node.target == _GUARDS:
        return
    operator = _ARITHMETIC.get(node.target) or str(node.target)  # type: ignore[arg-type]
    if node.op != "call_function" or aten.find(operator) is None:
        raise ValueError(f"{operator} is no operator of PyTorch")
    yield Step(node.name, operator, _plain(list(node.args), names), _plain(node.kwargs, names), [node.name])


def _shape_checks(inputs: list[fx.Node], names: Mapping[fx.Node, Value]) -> Iterator[Step]:
    """In place of export's guards. A graph for one fixed shape could give wrong answers for another."""
    for node in inputs:
        example = node.meta.get("val")
        if isinstance(example, Tensor) and all(type(length) is int for length in example.shape):
            yield Step(
                "check", "aten._assert_tensor_metadata.default", [names[node], list(example.shape)], {}, []
            )


def _plain(tree: Any, names: Mapping[fx.Node, Value]) -> Any:
    """Arguments as plain containers of Values and literals."""
    if isinstance(tree, Mapping) and all(type(key) in (str, int) for key in tree):
        return {key: _plain(item, names) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_plain(item, names) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, fx.Node):
        return names[tree]
    if type(tree) not in (Value, *_LITERALS):
        raise ValueError(f"a graph cannot hold a {type(tree).__name__}")
    return torch.device("cpu") if isinstance(tree, torch.device) else tree
