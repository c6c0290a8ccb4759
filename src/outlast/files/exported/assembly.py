"""A graph as a tree of modules, in which each node that has weights holds them."""

from collections import Counter
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from outlast.errors import InputError
from outlast.files.exported import aten
from outlast.files.exported.batching import for_any_rows
from outlast.files.exported.interpreter import operator_named
from outlast.files.exported.naming import Names
from outlast.files.exported.program import CALL, Layer, Program, Routine, parameters_for
from outlast.files.exported.steps import DEVICE, Graph, Step, Value, leading_to, names_in, with_spent

# Floats in these roles are not learned, though ONNX stores them as it does weights.
_MEASURED = ("scale", "running_mean", "running_var")


def assemble(graph: Graph) -> Program:
    """The module that runs a graph. Tensors that no step reads are no part of the model, and are left out."""
    if not graph.inputs:
        raise InputError("The model takes no tensors as inputs.")
    graph, piece = for_any_rows(_pruned(graph))
    names = Names(graph := _pruned(graph))
    steps, layers = _with_layers(graph, names)
    quantised = {
        names.paths[codes]: (names.paths[scale], zero_point and names.paths[zero_point], axis)
        for codes, (scale, zero_point, axis) in graph.quantised.items()
    }
    routine = _routine(parameters_for(graph.inputs), names.paths, steps, graph.result)
    program = Program(graph.inputs, routine, quantised, piece)
    for path in layers:
        _module_at(program, path, layers)
    for name, path in names.paths.items():
        owner, _, attribute = path.rpartition(".")
        is_measured = name not in graph.paths and attribute.rstrip("_0123456789").endswith(_MEASURED)
        _hold(_module_at(program, owner, layers), attribute, graph.stored[name], is_measured)
    return program.eval()


def _pruned(graph: Graph) -> Graph:
    steps = leading_to(names_in(graph.result), graph.steps, _writes)
    read = {*names_in(graph.result), *(name for step in steps for name in step.reads)}
    return replace(
        graph,
        steps=steps,
        stored={name: tensor for name, tensor in graph.stored.items() if name in read},
        quantised={name: rest for name, rest in graph.quantised.items() if {name, rest[0]} <= read},
        paths={name: path for name, path in graph.paths.items() if name in read},
    )


def _writes(step: Step) -> bool:
    return aten.writes(operator_named(step.operator))


def _with_layers(graph: Graph, names: Names) -> tuple[list[Step], dict[str, Layer]]:
    """The steps that are left outside the layers, among them the calls to those; and the layers."""
    readers = Counter([*names_in(graph.result), *(name for step in graph.steps for name in step.reads)])
    steps: dict[int, Step] = {}
    layers: dict[str, Layer] = {}
    # The values that do not depend on the inputs and have one reader, by the place of their step.
    private: dict[str, int] = {}
    for place, step in enumerate(graph.steps):
        steps[place] = step
        if (path := names.layers.get(place)) is not None:
            inside = [steps.pop(each) for each in sorted(_feeding(place, steps, private))]
            steps[place], layers[path] = _layer(path, inside, names.paths)
        elif [readers[name] for name in step.outputs] == [1] and all(
            name in graph.stored or name in private or name == DEVICE.name for name in step.reads
        ):
            private[step.outputs[0]] = place
    return [steps[place] for place in sorted(steps)], layers


def _feeding(place: int, steps: dict[int, Step], private: dict[str, int]) -> list[int]:
    """A step, and those that only prepare its weights."""
    feeders = (private[name] for name in steps[place].reads if name in private)
    return [place, *(each for feeder in feeders for each in _feeding(feeder, steps, private))]


def _layer(path: str, steps: list[Step], paths: dict[str, str]) -> tuple[Step, Layer]:
    """The step that calls a layer, and the layer. Tensors that another holds are passed in."""
    last, made = steps[-1], {name for step in steps for name in step.outputs}
    own = {name: each.removeprefix(f"{path}.") for name, each in paths.items() if each.startswith(f"{path}.")}
    read = dict.fromkeys(name for step in (last, *steps) for name in step.reads)
    parameters = [name for name in read if name not in made and name not in own]
    outputs = tuple(map(Value, last.outputs))
    call = Step(path, CALL, list(map(Value, parameters)), {}, last.outputs, last.spreads)
    return call, Layer(_routine(parameters, own, steps, outputs if last.spreads else outputs[0]))


def _routine(parameters: list[str], paths: dict[str, str], steps: list[Step], result: Any) -> Routine:
    read = [*(name for step in steps for name in step.reads), *names_in(result)]
    held = {name: paths[name] for name in read if name in paths}
    return Routine(parameters, held, with_spent(steps, result), result)


def _module_at(root: nn.Module, path: str, layers: dict[str, Layer]) -> nn.Module:
    """The submodule of that name, which is added if it is not there yet."""
    if not path:
        return root
    owner, _, name = path.rpartition(".")
    parent = _module_at(root, owner, layers)
    if name not in dict(parent.named_children()):
        parent.add_module(name, layers[path] if path in layers else nn.Module())
    return parent.get_submodule(name)


def _hold(module: nn.Module, name: str, tensor: Tensor, is_measured: bool) -> None:
    if not isinstance(tensor, nn.Parameter):
        module.register_buffer(name, tensor)
    elif is_measured:
        module.register_buffer(name, tensor.detach())
    else:
        module.register_parameter(name, tensor)
