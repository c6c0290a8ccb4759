"""Running one step."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from outlast.errors import InputError
from outlast.files.exported import (  # noqa: F401  (They register their functions.)
    aten,
    onnx_arithmetic,
    onnx_layers,
    onnx_quantised,
    onnx_sizes,
    onnx_tensors,
    quantising,
)
from outlast.files.exported.registry import FUNCTIONS
from outlast.files.exported.steps import ROWS, ByRow, Layout, Step, filled


@cache
def operator_named(name: str) -> Callable[..., Any]:
    """The function that a step names. Nothing else can be reached from a file."""
    if (found := FUNCTIONS.get(name) or aten.find(name)) is None:
        raise InputError(f"The model calls {name}, which this Outlast does not run.")
    return found


def outputs_of(step: Step, scope: Mapping[str, Any]) -> list[Any]:
    """What a step gives, for each of its outputs."""
    return _call(step, scope) if step.by_row is None else _call_by_row(step, step.by_row, scope)


def _call(step: Step, scope: Mapping[str, Any]) -> list[Any]:
    result = operator_named(step.operator)(*filled(step.args, scope), **filled(step.kwargs, scope))
    return list(result[: len(step.outputs)]) if step.spreads else [result]


def _call_by_row(step: Step, how: ByRow, scope: Mapping[str, Any]) -> list[Any]:
    """With `vmap`, and not a loop, so that the operators called are the same for any number of rows."""

    def alone(row: dict[str, Tensor]) -> list[Tensor]:
        batch = {
            name: how.layouts[name].join(each.expand(how.batch, *each.shape)) for name, each in row.items()
        }
        return [Layout().split(output, how.batch)[0] for output in _call(step, {**scope, **batch})]

    stacks = {name: layout.split(scope[name], scope[ROWS.name]) for name, layout in how.layouts.items()}
    return [Layout().join(stack) for stack in torch.vmap(alone)(stacks)]
