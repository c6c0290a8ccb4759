"""Keeping a graph's protections in its copies. PyTorch rebuilds those from the graph alone."""

import copy
from typing import Any, NoReturn, Self

import torch
from torch import fx

from outlast.errors import InputError


class ProtectedGraph(fx.GraphModule):
    """A graph whose copies hold all of its attributes, check bits and decoders among them."""

    @property
    def graph(self) -> fx.Graph:
        """`torch.export` would interpret this, and so skip the `forward` that decodes."""
        if torch.compiler.is_exporting():
            raise InputError(
                "torch.export would drop this graph's codes and guards. Export it within a module that calls "
                "it, such as torch.nn.Sequential(model), or use outlast.export_onnx."
            )
        return super().graph

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        vars(fx.GraphModule)["graph"].fset(self, graph)

    def __deepcopy__(self, memo: dict[int, Any]) -> fx.GraphModule:
        twin = super().__deepcopy__(memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "PyTorch folds a pickled graph's weights, and their codes with them. Use outlast.save."
        )


def keep_whole(graph: fx.GraphModule) -> None:
    """Make a graph a `ProtectedGraph`, in place."""
    if not isinstance(graph, ProtectedGraph):
        name = type(graph).__name__
        graph.__class__ = type(ProtectedGraph.__new__(ProtectedGraph))  # Each has a class for its `forward`.
        type(graph).__name__ = name
        graph.recompile()
