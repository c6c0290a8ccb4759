"""Faults in one weight tensor, written into it in place, so that a forward pass pays nothing for them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from torch import Tensor, nn

from outlast.errors import InputError
from outlast.faults.analog import AnalogWeights
from outlast.faults.collisions import count_due
from outlast.faults.flat import FlatView
from outlast.faults.records import Hits
from outlast.faults.rounds import is_analog, rounds_of
from outlast.faults.sites import Site

_PROBED_WORDS = 16
_UNMASKED: list[Callable[[], set[int]]] = []  # Not by thread: a device runs the backward pass in its own.


@contextmanager
def unmasked(model: nn.Module) -> Iterator[None]:
    """A block in which gradients are those of the weights as they read, and so tell of no failure."""
    _UNMASKED.append(tensors := cache(lambda: set(map(id, model.parameters()))))
    try:
        yield
    finally:
        _UNMASKED.remove(tensors)


class WeightFaults:
    """Applies a tensor's hits as they fall due, holds the permanent ones, and takes them all back."""

    def __init__(self, site: Site, hits: Hits) -> None:
        self.site, self.name, self.tensor, self.hits = site, site.name, site.tensor, hits
        self.is_overlaid = False  # By a later block's faults, whose writes are no learning.
        self._now, self._changes_gradient = 0.0, hits.uses("gain")
        self._view_memory()
        self._rounds = rounds_of(hits, self._view)
        self._analog = AnalogWeights(self._rounds, self._view.stored) if is_analog(hits).any() else None
        self._settled: object = None  # The fingerprint when the faults were last known to be in force.

    @property
    def struck(self) -> int:
        """How many hits are in force."""
        return sum(each.struck for each in self._rounds)

    @property
    def without_effect(self) -> int:
        """How many hits have left their number as it was."""
        return sum(each.count_without_effect() for each in self._rounds)

    def advance(self, now: float) -> None:
        """Apply the hits up to `now`."""
        self.settle_if_written()
        self._now, analog = now, self._analog
        due = [(each, count) for each in self._rounds if (count := count_due(each.hits, now)) > each.struck]
        if not (due or (analog and analog.drifts)):
            return
        if analog:
            analog.absorb(self._view)
            self._hold()
        for each, count in due:
            each.strike(count)
        if analog:
            analog.show(self._view, now)
        self._write_back()
        self._settled = self._fingerprint()

    def settle(self, *, is_step: bool = True) -> None:
        """Put the faults back in force after a write: a step of learning, or else the clean values again."""
        self._follow_memory()
        if self._analog is None or self.is_overlaid:
            self._hold()
        else:
            self._analog.absorb(self._view, is_step=is_step)
            self._analog.show(self._view, self._now)
        self._settled = self._fingerprint()

    def settle_if_written(self) -> None:
        """`settle`, unless the tensor is known to be as it was left."""
        if self._settled is None or self._settled != self._fingerprint():
            self.settle()

    def scale_gradient(self, gradient: Tensor) -> Tensor:
        """The gradient of the clean weight, given that of the damaged one."""
        self._settled = None  # A hand-written step through `.data` may follow, and leave no other trace.
        if not (self._changes_gradient and self.struck) or gradient.is_sparse:
            return gradient
        if any(id(self.tensor) in tensors() for tensors in tuple(_UNMASKED)):
            return gradient
        scaled = gradient.flatten()
        for each in self._rounds:
            scaled = each.scaled(scaled)
        return scaled.view_as(gradient)

    def restore(self) -> None:
        """Give every failed element its clean value back, in whatever type the tensor has by now."""
        first = self._rounds[0]
        clean = first.before[: first.struck].view(self._view.stored.dtype)
        if self._analog is not None:
            if not self._is_converted():
                self._follow_memory()
                self._analog.absorb(self._view)
            clean = self._analog.with_learning(clean)
        view = FlatView(stored := self.tensor.data)
        view.write(view.offsets(first.index[: first.struck].to(stored.device)), clean.to(stored))
        self._write_back()

    def _write_back(self) -> None:
        if self.site.write_back:
            self.site.write_back()

    def _hold(self) -> None:
        for each in self._rounds:
            each.hold()

    def _fingerprint(self) -> object:
        """A value that changes when the tensor is written to, or None where looking would stall a device."""
        if self._probe is None:
            return None
        # A write through `.data` leaves the version alone, but shows in the probed words.
        version = 0 if self.tensor.is_inference() else self.tensor._version
        return version, self.tensor.data_ptr(), self._probe.tolist()

    def _follow_memory(self) -> None:
        """Assigning to `.data` moves a tensor's memory."""
        if self.tensor.data_ptr() == self._view.stored.data_ptr():
            return
        if self._is_converted():
            raise InputError(f"{self.name} changed type or device while damaged. Convert the model first.")
        self._view_memory()
        for each in self._rounds:
            each.point_at(self._view)

    def _view_memory(self) -> None:
        self._view = FlatView(self.tensor.data)
        words = self._view.words
        self._probe = words[len(words) // 2 :][:_PROBED_WORDS] if words.is_cpu else None

    def _is_converted(self) -> bool:
        now, then = self.tensor, self._view.stored
        return (now.dtype, now.device) != (then.dtype, then.device)
