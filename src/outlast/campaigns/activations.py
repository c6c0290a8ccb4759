"""The layers whose outputs can suffer transient faults."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn.quantized.modules.utils import WeightedQuantizedModule
from torch.nn.utils import parametrize

from outlast import batches
from outlast.campaigns.workload import Workload
from outlast.errors import InputError, listing
from outlast.evaluation.model_copy import ModelCopy
from outlast.faults.components import Group, fits
from outlast.faults.words import width
from outlast.modules import evaluating, seeded


@evaluating()
def activations(
    workload: Workload, match: Sequence[str] = (), exclude: Sequence[str] = ()
) -> tuple[list[Group], list[str]]:
    """The outputs of the layers that hold weights, or of any that `match`; and the layers out of reach."""
    names = _layers(workload.model, match, exclude)
    calls: dict[str, list[Group | None]] = defaultdict(list)
    with seeded(0):
        model_copy = ModelCopy(workload.model, workload.inputs, workload.task.run)
        for rows in (2, 3):  # No axis but the batch's can have both lengths.
            with ExitStack() as hooks:
                for name in names:
                    hook = partial(_note_output, calls, name, rows)
                    hooks.enter_context(model_copy.model.get_submodule(name).register_forward_hook(hook))
                try:
                    model_copy.run(batches.take(workload.inputs, torch.arange(rows) % len(workload)))
                except (RuntimeError, ValueError, IndexError) as error:
                    raise InputError(
                        f"To find activations, the model must take {rows} rows: {error}"
                    ) from error
    skipped = [name for name, outputs in calls.items() if None in outputs]
    groups = [
        min(filter(None, outputs), key=lambda group: group.size)
        for name, outputs in calls.items()
        if name not in skipped
    ]
    if not groups:
        raise InputError(f"None of these layers puts out floats with a row for each input: {listing(names)}.")
    return groups, skipped


def _layers(model: nn.Module, match: Sequence[str], exclude: Sequence[str]) -> list[str]:
    names = [
        name
        for name, module in model.named_modules()
        if "parametrizations" not in name.split(".")
        and (_holds_weights(module) or (match and not any(module.children())))
    ]
    for pattern in (*match, *exclude):
        if not fits(names, [pattern]):
            raise InputError(f"The pattern {pattern!r} fits no layer. These could match: {listing(names)}.")
    return [name for name in names if (not match or fits([name], match)) and not fits([name], exclude)]


def _holds_weights(module: nn.Module) -> bool:
    has_own = next(module.parameters(recurse=False), None) is not None
    return has_own or parametrize.is_parametrized(module) or isinstance(module, WeightedQuantizedModule)


def _note_output(
    calls: dict[str, list[Group | None]], name: str, rows: int, module: nn.Module, args: Any, output: Any
) -> None:
    first = output[0] if type(output) in (tuple, list) else output
    is_tensor = isinstance(first, Tensor) and not first.is_nested
    has_rows = is_tensor and (first.is_floating_point() or first.is_quantized) and first.shape[:1] == (rows,)
    calls[name].append(Group(name, "activation", first.shape[1:].numel(), width(first)) if has_rows else None)
