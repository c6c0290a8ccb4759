"""State-dict names for a graph's stored tensors: the node that first uses each, and its role there."""

import inspect
import re
from collections.abc import Iterator
from itertools import count

from torch import nn

from outlast.files.exported import aten
from outlast.files.exported.interpreter import operator_named
from outlast.files.exported.steps import Graph, Step, names_in


class Names:
    """The `paths` of stored tensors, and the layer that each step heads, by the step's place."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.paths = dict(graph.paths)
        self.layers: dict[int, str] = {}
        self._taken = {path.rsplit(".", up)[0] for path in self.paths.values() for up in range(len(path))}
        self._companions = {name for each in graph.quantised.values() for name in each[:2]}
        self._makers: dict[str, Step] = {}  # Of the values that do not depend on the inputs.
        varying = {each.name for each in graph.inputs}
        for place, step in enumerate(graph.steps):
            if varying.isdisjoint(step.reads):
                self._makers |= dict.fromkeys(step.outputs, step)
                continue
            varying.update(step.outputs)
            if not step.operator.startswith("sizes."):
                self._name_layer(place, step)
        for name in graph.stored:
            self._place(name, _identifier(name))

    def _name_layer(self, place: int, step: Step) -> None:
        found = [pair for role, name in _arguments(step) for pair in self._sources(name, role)]
        fresh = [(name, role) for name, role in found if name not in self.paths]
        homes = [self._graph.paths[name].rpartition(".")[0] for name, _ in found if name in self._graph.paths]
        if free := [home for home in homes if home and home not in self.layers.values()]:
            self.layers[place] = free[0]
        elif any(name not in self._companions for name, _ in fresh):
            self.layers[place] = self._claim(_identifier(step.name))
        for name, role in fresh:
            if name not in self._companions:
                self._place(name, f"{self.layers[place]}.{role}")

    def _sources(self, name: str, role: str) -> Iterator[tuple[str, str]]:
        """The stored tensors that a value is made from, as a weight is from its codes and scale."""
        if name in self._graph.stored:
            yield name, role
        elif name in self._makers:
            for place, (part, source) in enumerate(_arguments(self._makers[name])):
                yield from self._sources(source, f"{role}_{part}" if place else role)

    def _place(self, name: str, path: str) -> None:
        if name not in self.paths:
            self.paths[name] = path = self._claim(path)
            scale, zero_point, _ = self._graph.quantised.get(name, (None, None, None))
            for companion, suffix in ((scale, "scale"), (zero_point, "zero_point")):
                if companion is not None:
                    self._place(companion, f"{path}_{suffix}")

    def _claim(self, path: str) -> str:
        options = (f"{path}_{number}" if number else path for number in count())
        free = next(each for each in options if each not in self._taken and not _is_reserved(each))
        self._taken.add(free)
        return free


def _arguments(step: Step) -> Iterator[tuple[str, str]]:
    """The values that a step reads, each after the name of its parameter."""
    function = operator_named(step.operator)
    if (roles := aten.parameters(function)) is None:
        roles = list(inspect.signature(function).parameters)
    for place, arg in enumerate(step.args):
        yield from ((roles[min(place, len(roles) - 1)], name) for name in names_in(arg))
    for role, arg in step.kwargs.items():
        yield from ((role, name) for name in names_in(arg))


def _identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_") or "node"


def _is_reserved(path: str) -> bool:
    name = path.rpartition(".")[2]
    return hasattr(nn.Module, name) or name in ("training", "declared_inputs", "quantised_tensors")
