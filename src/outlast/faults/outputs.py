"""Faults in what a module puts out: its nodes, single activations, or what it writes to a cache."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from outlast.errors import InputError
from outlast.faults.collisions import count_due, without_collisions
from outlast.faults.components import nodes_of
from outlast.faults.hooks import InertInCopies, on_output
from outlast.faults.passes import outlet_of
from outlast.faults.records import Hits, Target
from outlast.faults.targets import require_inside, require_values, require_width
from outlast.faults.words import Decay, Effects, on_device, width


class OutputFaults:
    """Corrupts a module's output on every call, for each input in the batch alike.

    An activation's index counts through the whole sequence, of which a pass with a cache holds only a part.
    """

    def __init__(self, model: nn.Module, target: Target) -> None:
        self.name, self.hits = target.name, target.hits
        self.struck = self.without_effect = self.calls = 0
        self._now = 0.0
        self._rounds: dict[tuple[torch.device, torch.dtype], list[_OutputRound]] = {}
        nodes = nodes_of(model, target.name) if target.site == "node" else None
        self._axis = nodes.axis if nodes else None
        if nodes is None:
            self.source, passes = outlet_of(model, target.site, target.name)
        else:
            self.source, passes = nodes.layer, None
        self._passes = passes
        # A node's value is what leaves its activation function, so that is where it fails.
        self.outlet = nodes.followers[-1] if nodes and nodes.followers else self.source
        self._outlet_calls = sum(follower is self.outlet for follower in nodes.followers) if nodes else 0
        self._countdown = 0
        self._reach = 0  # How far into the sequence the passes with a cache have come.

    @contextmanager
    def attached(self, *, warns: bool = True) -> Iterator[Self]:
        """The faults that are in force act on the model for the length of a `with` block."""
        with (
            self.source.register_forward_hook(InertInCopies(self._after_source)),
            on_output(self.outlet, InertInCopies(self._after_outlet)),
            self._passes.followed() if self._passes else nullcontext(),
        ):
            yield self
        if warns and 0 < self._reach <= (last := self.hits["index"][: self.struck].max(initial=0)):
            warnings.warn(
                f"A fault in the output of {self.name} never struck: its index is {last:,}, and the longest "
                f"sequence ended at {self._reach - 1:,}.",
                stacklevel=2,
            )

    @property
    def was_met(self) -> bool:
        """Whether a pass has come as far as any of the faults."""
        return self.calls > 0 and not 0 < self._reach <= self.hits["index"].min()

    def advance(self, now: float) -> None:
        """Put the hits up to `now` in force."""
        self.struck, self._now = count_due(self.hits, now), now

    def _after_source(self, *_: Any) -> None:
        """Expect the outlet next. An activation module may serve other layers too."""
        self._countdown = max(self._outlet_calls, 1)

    def _after_outlet(self, module: nn.Module, args: Any, output: Any) -> Any:
        """The output with the faults in it."""
        self._countdown -= 1
        if self._countdown:
            return None
        self.calls += 1
        return with_corrupted(output, self.corrupted, self.name) if self.struck else None

    def corrupted(self, output: Tensor) -> Tensor:
        """A copy of the output, with the faults that are in force."""
        result = output.clone(memory_format=torch.contiguous_format)
        places = result.view(len(result), -1) if self._axis is None else result.movedim(self._axis, -1)
        require_values(self.name, output.dtype, self.hits)
        require_width(f"the output of {self.name}", width(output), self.hits[: self.struck])
        if self._passes and (start := self._passes.start(output)) is not None:
            rounds = self._rounds_within(start, start + places.shape[-1], output)
        else:
            require_inside(f"the output of {self.name}", places.shape[-1], self.hits[: self.struck])
            rounds = self._rounds_for(output)
        peaks = None
        if self.hits.uses("peaks"):  # Taken over one input's own values, so that batching changes nothing.
            peaks = places.detach().abs().amax(dim=self._own_axes(places), keepdim=True)
        for each in rounds:
            each.apply(places, peaks, self._now)
        return result

    def _rounds_within(self, start: int, stop: int, output: Tensor) -> list[_OutputRound]:
        self._reach = max(self._reach, stop)
        hits = self.hits[(start <= self.hits["index"]) & (self.hits["index"] < stop)]
        hits["index"] = hits["index"] - start
        return [_OutputRound(each, output) for each in without_collisions(hits) if len(each)]

    def _rounds_for(self, output: Tensor) -> list[_OutputRound]:
        if (key := (output.device, output.dtype)) not in self._rounds:
            with torch.inference_mode(False):  # A later pass may save them for its backward pass.
                self._rounds[key] = [_OutputRound(hits, output) for hits in without_collisions(self.hits)]
        return self._rounds[key]

    def _own_axes(self, places: Tensor) -> tuple[int, ...]:
        return tuple(range(self._axis or -1, 0))


def with_corrupted(output: Any, corrupted: Callable[[Tensor], Tensor], name: str) -> Any:
    """What a module returned, with its tensor replaced, or the first of several."""
    if isinstance(output, Tensor) and output.is_quantized:
        codes = corrupted(output.int_repr())
        return torch._make_per_tensor_quantized_tensor(codes, output.q_scale(), output.q_zero_point())
    if isinstance(output, Tensor):
        return corrupted(output)
    if type(output) in (tuple, list) and isinstance(output[0], Tensor):
        return type(output)([with_corrupted(output[0], corrupted, name), *output[1:]])
    raise InputError(f"{name!r} returns a {type(output).__name__}; name a module that returns a tensor.")


class _OutputRound:
    """Hits on distinct places, kept on the output's device so that a pass copies nothing from the host."""

    def __init__(self, hits: Hits, like: Tensor) -> None:
        self._hits, self._index = hits, on_device(hits["index"], like, torch.int64)
        self._effects, self._decay = Effects(hits, like), Decay(hits, like) if hits.uses("decay") else None

    def apply(self, places: Tensor, peaks: Tensor | None, now: float) -> None:
        rows = slice(count_due(self._hits, now))
        index = self._index[rows]
        values = self._effects.apply(places[..., index], rows, peaks)
        if self._decay is not None:
            values = values * self._decay.share_left(rows, now).to(values.dtype)
        places[..., index] = values
