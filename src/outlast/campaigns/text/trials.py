"""Batches in which each row suffers its own fault."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from outlast.campaigns.strikes import OutputStrikes, Strikes, WeightPatches
from outlast.faults.cache import CacheWrites
from outlast.faults.hooks import on_output
from outlast.faults.outputs import with_corrupted
from outlast.faults.passes import Passes, outlet_of
from outlast.faults.records import Hits
from outlast.faults.transients import in_rows

type RowsByFault = dict[tuple[WeightPatches, int], list[int]]


@dataclass(frozen=True)
class Trial:
    """One `fault` of some `strikes` on one `row`. It leaves the decoder's positions before `start` alone."""

    id: int
    row: int
    strikes: Strikes
    fault: int
    start: int


def rows_by_fault(trials: Sequence[Trial]) -> RowsByFault:
    """The rows of a batch that each fault in a weight strikes."""
    rows: RowsByFault = defaultdict(list)
    for row, trial in enumerate(trials):
        if isinstance(trial.strikes, WeightPatches):
            rows[trial.strikes, trial.fault].append(row)
    return rows


def hits_by_outlet(trials: Sequence[Trial]) -> dict[tuple[str, str], Hits]:
    """The transient hits on each (site, name). A hit's time is its row of the batch."""
    found = defaultdict(list)
    for row, trial in enumerate(trials):
        if isinstance(trial.strikes, OutputStrikes):
            hits = trial.strikes.hits(trial.fault).copy()
            hits["time"] = row
            found[trial.strikes.target.site, trial.strikes.target.name].append(hits)
    return {outlet: Hits.join(tables) for outlet, tables in found.items()}


def struck_units(patches: WeightPatches, fault: int, layer: nn.Module) -> Tensor | None:
    """The outputs of a plain linear layer that a fault can change; None for any other layer."""
    if not (is_plain_linear(layer) and patches.site.tensor is layer.weight):
        return None
    units: Tensor = (patches.index_of(fault) // patches.stored.shape[1]).unique()
    return units


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether each row of its weight makes one of its outputs."""
    return type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and not layer._forward_pre_hooks


@contextmanager
def each_in_force(model: nn.Module, trials: Sequence[Trial]) -> Iterator[None]:
    """A block in which row k of every batch suffers the fault of `trials[k]`."""
    by_fault, by_layer = rows_by_fault(trials), defaultdict[nn.Module, RowsByFault](dict)
    with ExitStack() as stack:
        for (patches, fault), rows in by_fault.items():
            if len(rows) == len(trials):
                stack.enter_context(patches.in_force(fault))
                break
            for layer, _ in patches.site.holders:
                by_layer[layer][patches, fault] = rows
        for layer, own in by_layer.items():
            stack.enter_context(layer.register_forward_hook(partial(_run_again, own), prepend=True))
        for (site, name), hits in hits_by_outlet(trials).items():
            module, passes = outlet_of(model, site, name)
            stack.enter_context(passes.followed())
            stack.enter_context(on_output(module, partial(_strike, name, hits, passes)))
        yield


def _run_again(by_fault: RowsByFault, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
    """Only the struck layer runs once for each fault. The rest of the model serves all of them at once."""
    for (patches, fault), rows in by_fault.items():
        units, own = struck_units(patches, fault, layer), torch.tensor(rows, device=output.device)
        with patches.in_force(fault):
            torch.clear_autocast_cache()
            if units is None:
                output[own] = layer.forward(*(each[own] for each in args))
            else:
                bias = None if layer.bias is None else layer.bias[units]
                values = F.linear(args[0][own], layer.weight[units], bias)
                output.movedim(-1, 1)[own[:, None], units] = values.movedim(-1, 1)
    torch.clear_autocast_cache()


def _strike(name: str, hits: Hits, passes: Passes | CacheWrites, module: Any, args: Any, output: Any) -> Any:
    return with_corrupted(output, lambda each: in_rows(name, hits, passes.start(each) or 0, each), name)
