"""The layers whose outputs can suffer transient faults."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn.quantized.modules.utils import WeightedQuantizedModule
from torch.nn.utils import parametrize

from outlast.errors import InputError, listing
from outlast.faults.components import Group, fits, require_called, rows_in
from outlast.faults.sites import sites_of
from outlast.faults.wear import Wear
from outlast.faults.words import width
from outlast.modules import evaluating, seeded

type Run = Callable[[Tensor], Any]  # Runs a model on the rows with these numbers.
type Calls = dict[str, list[Group | None]]  # None for an output that has no row of values for each input.

_INDICES = torch.int64, torch.bool  # Narrower integers are codes, or their sums.


@dataclass(frozen=True)
class Activations:
    """What layers put out for one input, in each of their `calls`; and the layers that are out of reach."""

    calls: list[Group]
    spared: list[str]

    @property
    def left_out(self) -> str:
        """A sentence on the layers that are spared, if any are."""
        sentence = f"Left out, as they put out no row for each input: {listing(self.spared)}."
        return sentence if self.spared else ""

    @property
    def layers(self) -> list[Group]:
        """For each layer, the numbers that all its calls have."""
        least: dict[str, Group] = {}
        for call in self.calls:
            least[call.name] = min(least.get(call.name, call), call, key=lambda group: group.size)
        return list(least.values())


@evaluating()
def activations(model: nn.Module, wear: Wear, run: Run, rows: int) -> Activations:
    """The outputs of the layers that hold weights, or of any that the wear matches, on data of `rows`."""
    names = _layers(model, wear.match, wear.exclude)
    # No axis but the batch's can have both lengths.
    two, three = (_calls(model, names, run, torch.arange(count) % rows) for count in (2, 3))
    spared = [name for name in three if None in two[name] + three[name]]
    calls = [call for name in three if name not in spared for call in three[name] if call]
    if not calls:
        raise InputError(f"None of these layers puts out a row of values for each input: {listing(names)}.")
    return Activations(wear.among(calls), spared)


def _calls(model: nn.Module, names: list[str], run: Run, rows: Tensor) -> Calls:
    calls: Calls = defaultdict(list)
    with seeded(0), ExitStack() as hooks:
        for name in names:
            hook = partial(_note_output, calls, name, len(rows))
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
        try:
            run(rows)
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"To find activations, the model must take {len(rows)} rows: {error}") from error
    return calls


def _layers(model: nn.Module, match: Sequence[str], exclude: Sequence[str]) -> list[str]:
    coded = {holder for site in sites_of(model).values() if site.zeros for holder, _ in site.holders}
    names = [
        name
        for name, module in model.named_modules()
        if "parametrizations" not in name.split(".")
        and (_holds_weights(module) or ((match or module in coded) and not any(module.children())))
    ]
    for pattern in (*match, *exclude):
        if not fits(names, [pattern]):
            raise InputError(f"The pattern {pattern!r} fits no layer. These could match: {listing(names)}.")
    names = [name for name in names if (not match or fits([name], match)) and not fits([name], exclude)]
    require_called(model, names, "activations")
    return names


def _holds_weights(module: nn.Module) -> bool:
    has_own = next(module.parameters(recurse=False), None) is not None
    return has_own or parametrize.is_parametrized(module) or isinstance(module, WeightedQuantizedModule)


def _note_output(calls: Calls, name: str, rows: int, module: nn.Module, args: Any, output: Any) -> None:
    first = output[0] if type(output) in (tuple, list) else output
    is_tensor = isinstance(first, Tensor) and not first.is_nested
    if is_tensor and first.dtype not in _INDICES and first.shape[:1] == (rows,):
        shape = first.shape[1:]
        calls[name].append(Group(name, "activation", shape.numel(), width(first), rows_in(shape)))
    else:
        calls[name].append(None)
