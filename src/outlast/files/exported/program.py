"""The modules that an exported model becomes. Saved models name these classes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from outlast.errors import InputError, listing
from outlast.faults.sites import Sites, register_sites
from outlast.files.exported.interpreter import outputs_of
from outlast.files.exported.steps import DEVICE, ROWS, Input, Quantised, Scope, Step, filled, mapped

CALL = "layer"  # The operator of a step that calls the submodule of the step's name.


@dataclass(frozen=True)
class Routine:
    """A module's `forward`. `held` gives the name, within the module, of each stored tensor that it reads."""

    parameters: list[str]
    held: dict[str, str]
    steps: list[Step]
    result: Any

    def run(self, module: nn.Module, arguments: Sequence[Any]) -> Any:
        """The result for these arguments."""
        scope: Scope = dict(zip(self.parameters, arguments, strict=True))
        for name, path in self.held.items():  # Read at each call, since damage and hardening replace them.
            owner, _, attribute = path.rpartition(".")
            scope[name] = getattr(module.get_submodule(owner), attribute)
        for step in self.steps:
            if step.operator == CALL:
                output = module.get_submodule(step.name)(*filled(step.args, scope))
                outputs = output if step.spreads else [output]
            else:
                outputs = outputs_of(step, scope)
            scope.update(zip(step.outputs, outputs, strict=True))
            for name in step.spent:
                del scope[name]
        return filled(self.result, scope)


class Layer(nn.Module):
    """One node of an exported graph, with the tensors that it is the first to use."""

    def __init__(self, routine: Routine) -> None:
        super().__init__()
        self._routine = routine

    def forward(self, *inputs: Any) -> Any:
        """The node's output."""
        return self._routine.run(self, inputs)

    def extra_repr(self) -> str:
        """Its operator."""
        return self._routine.steps[-1].operator


class Program(nn.Module):
    """A model from an ONNX or .pt2 file. It takes the file's inputs, by position or by name.

    One with a `piece` size runs that many rows at a time.
    """

    def __init__(
        self, inputs: list[Input], routine: Routine, quantised: Quantised, piece: int | None
    ) -> None:
        super().__init__()
        # Private names, which leave every other free for the file's layers.
        self._inputs, self._routine, self._quantised, self._piece = inputs, routine, quantised, piece

    def declared_inputs(self) -> list[Input]:
        """The name, type and shape of each input."""
        return list(self._inputs)

    def quantised_tensors(self) -> Quantised:
        """For each tensor of codes, the names of its scale and zero point, and the axis of its channels."""
        return dict(self._quantised)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        """A tensor, or several as the file arranges them."""
        inputs = self._bound(args, kwargs)
        if self._piece is None or len(inputs[0]) == self._piece:
            return self._run(inputs)
        if len(inputs[0]) % self._piece:
            raise InputError(
                f"The model was exported for batches of {self._piece} rows, and cannot be adapted to "
                f"{len(inputs[0])}. Export it for one row, or with a dynamic batch axis."
            )
        pieces = zip(*(each.split(self._piece) for each in inputs), strict=True)
        return _joined([self._run(piece) for piece in pieces], self._piece)

    def _run(self, inputs: Sequence[Tensor]) -> Any:
        rows = inputs[0].shape[0] if inputs[0].ndim else 1
        return self._routine.run(self, [*inputs, rows, inputs[0].device])

    def _bound(self, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> list[Tensor]:
        names = [each.name for each in self._inputs]
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            given = [f"{len(args)} by position"] * bool(args) + list(kwargs)
            raise InputError(f"The model takes the inputs {listing(names)}; got {listing(given) or 'none'}.")
        tensors = [*args, *(kwargs[name] for name in names[len(args) :])]
        return [_fitted(*pair) for pair in zip(tensors, self._inputs, strict=True)]


@register_sites(Program)
def _grids(program: Program, sites: Sites) -> Sites:
    """Tensors are named for their role in an operator, which tells the scales of activations too."""
    for name, site in sites.items():
        if site.kind == "buffer" and (role := re.search(r"[._](scale|zero_point)(_\d+)?$", f".{name}")):
            sites[name] = replace(site, kind=role[1])
        elif name.endswith(".bias") and site.tensor.dtype == torch.int32:  # Added to a sum of codes.
            sites[name] = replace(site, kind="bias")
    return sites


def parameters_for(inputs: Sequence[Input]) -> list[str]:
    """What a Program passes to its routine."""
    return [*(each.name for each in inputs), ROWS.name, DEVICE.name]


def _fitted(tensor: Tensor, declared: Input) -> Tensor:
    """An input in its declared type. Sizes are built into a graph, so another shape could pass unnoticed."""
    fits = tensor.ndim == len(declared.shape) and all(
        wanted is None or wanted == length
        for wanted, length in zip(declared.shape, tensor.shape, strict=True)
    )
    if not fits or (tensor.is_floating_point() and not declared.dtype.is_floating_point):
        shape = " × ".join("any" if length is None else str(length) for length in declared.shape)
        raise InputError(
            f"The model's input {declared.name!r} is {shape} of {declared.dtype}; "
            f"got {' × '.join(map(str, tensor.shape))} of {tensor.dtype}."
        )
    return tensor if tensor.dtype == declared.dtype else tensor.to(declared.dtype)


def _joined(results: list[Any], rows: int) -> Any:
    """The results of several pieces as one."""
    flat: list[list[Any]] = [[] for _ in results]
    for leaves, result in zip(flat, results, strict=True):
        mapped(leaves.append, result)
    columns = zip(*flat, strict=True)

    def join(first: Any) -> Any:
        column = next(columns)
        if first is not None and not (isinstance(first, Tensor) and first.shape[:1] == (rows,)):
            raise InputError(
                f"The model was exported for a batch of {rows}, and an output has no row for each input, so "
                "batches cannot be joined. Export it with the batch as the first axis of every output."
            )
        return None if first is None else torch.cat(column)

    return mapped(join, results[0])
