"""Faults in activations or a cache that come at a rate, so that each input meets its own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outlast.batches import Indices
from outlast.errors import InputError
from outlast.faults.cache import CacheWrites
from outlast.faults.collisions import without_collisions
from outlast.faults.components import Group
from outlast.faults.hooks import on_output
from outlast.faults.outputs import with_corrupted
from outlast.faults.passes import Passes, outlet_of
from outlast.faults.records import Hits
from outlast.faults.targets import require_values
from outlast.faults.timing import Exactly, Poisson
from outlast.faults.wear import Wear
from outlast.faults.words import corrupt, on_device, width
from outlast.modules import uncompiled

type Strike = tuple[Group, Hits | None]  # A hit's time is the row of the input that it strikes.


class Transients:
    """A wear's faults in the `outputs` of a model's layers, which are listed call by call."""

    def __init__(
        self, model: nn.Module, wear: Wear, outputs: Sequence[Group], rng: np.random.Generator
    ) -> None:
        if not isinstance(wear.when, Exactly | Poisson):
            raise InputError(
                f"In activations, `when` counts an input's faults: pass Exactly or Poisson, not {wear.when}."
            )
        self._model, self._wear, self._when, self._rng = model, wear, wear.when, rng
        self._outputs = outputs
        # A layer may be called twice, so its name does not tell one group from another.
        self._groups = [replace(each, name=str(place)) for place, each in enumerate(outputs)]
        self._components = sum(map(wear.components_in, self._groups))

    @contextmanager
    def striking(self, rows: int) -> Iterator[None]:
        """A block for one pass over so many inputs."""
        schedule = self._wear.draw_for_inputs(self._groups, self._counts(rows), self._rng)
        hits = {int(target.name): target.hits for target in schedule.targets()}
        if any(each.uses("decay") for each in hits.values()):
            raise InputError("Drift grows with time, and an activation lasts for none.")
        calls: dict[str, list[Strike]] = defaultdict(list)
        for place, group in enumerate(self._outputs):
            calls[group.name].append((group, hits.get(place)))
        with uncompiled(), ExitStack() as hooks:
            for name, strikes in calls.items():
                if any(own is not None for _, own in strikes):
                    module, passes = outlet_of(self._model, strikes[0][0].site, name)
                    hooks.enter_context(passes.followed())
                    hooks.enter_context(on_output(module, partial(_after_call, strikes, passes, rows)))
            yield

    def _counts(self, rows: int) -> Indices:
        """How many events each input meets."""
        if isinstance(when := self._when, Poisson):
            return self._rng.poisson(when.upsets(self._components, 1), rows)
        mean = when.count or (when.fraction or 0) * self._components
        if mean > self._components:
            raise InputError(f"Cannot fail {mean:,} components: an input has only {self._components:,}.")
        # Rounded at random, so that a fraction which comes to half a fault gives one to half the inputs.
        return np.floor(mean + self._rng.random(rows)).astype(int)


def _after_call(
    strikes: list[Strike], passes: Passes | CacheWrites, rows: int, module: nn.Module, args: Any, output: Any
) -> Any:
    def corrupted(values: Tensor) -> Tensor:
        if (start := passes.start(values)) is not None:  # One of the passes that share a sequence.
            group, hits = strikes[0]
            return values if hits is None else in_rows(group.name, hits, start, values)
        group, hits = strikes.pop(0)
        if hits is None:
            return values
        if (len(values), values[0].numel(), width(values)) != (rows, group.size, group.width):
            raise InputError(
                f"The output of {group.name!r} changes its size or type from pass to pass, so a rate cannot "
                "be spread over it. Leave it out with `exclude`."
            )
        return in_rows(group.name, hits, 0, values)

    return with_corrupted(output, corrupted, strikes[0][0].name) if strikes else None


def in_rows(name: str, hits: Hits, start: int, output: Tensor) -> Tensor:
    """An output, each row of which meets the hits whose time is its number. Its first index is `start`."""
    size = output[0].numel()
    if not len(hits := hits[(start <= hits["index"]) & (hits["index"] < start + size)]):
        return output
    require_values(name, output.dtype, hits)
    result = output.clone(memory_format=torch.contiguous_format)
    hits["index"] = hits["time"].astype(int) * size + hits["index"] - start
    peaks = output.detach().reshape(len(output), -1).abs().amax(1) if hits.uses("peaks") else None
    for each in without_collisions(hits):
        index = on_device(each["index"], output, torch.int64)
        own_peaks = None if peaks is None else peaks[index // size]
        result.view(-1)[index] = corrupt(result.view(-1)[index], each, own_peaks)
    return result
