"""Weights in digital memory, some of whose bits are stuck."""

import math
from functools import cached_property

import torch
from torch import Tensor

from outlast.faults.records import Hits
from outlast.faults.sites import Site
from outlast.hardening.compensation.holder import Holder, read_back
from outlast.hardening.compensation.products import Product
from outlast.hardening.compensation.runs import Runs, StuckBits
from outlast.hardening.compensation.solver import Memory, write_nearest

_CLIPS = (1.0, 0.85, 0.7, 0.55, 0.4)  # As shares of an output's scale.
_HOPELESS = 1000  # No weight can make up for one that is stuck at so many times the largest.


class InWords(Holder):
    """A tensor of numbers. They keep to their healthy range, which saturated ones are pinned to.

    If it `rescales`, each output's scale may shrink, so that stuck bits weigh less. If it also `flips`, the
    scale may change sign.
    """

    def __init__(self, site: Site, hits: Hits, *, rescales: bool, flips: bool) -> None:
        super().__init__(site, hits, site.tensor)
        assert site.format is not None
        self.number = site.format
        self.factors = [sign * clip for clip in _CLIPS for sign in (1, -1)[: 1 + flips]] if rescales else []

    def memory(self, product: Product) -> Memory:
        zero, one = (product.weights(torch.full_like(self.stored, number)) for number in (0, 1))
        return _Words(self, product.index(self.stored), zero, one - zero, self.factors)

    def write_nearest(self) -> None:
        lanes = torch.arange(self.number.per_word)
        index = (torch.tensor(self.hits["index"]).unique()[:, None] * len(lanes) + lanes).view(1, 1, -1)
        wanted = self._numbers(index)
        write_nearest(_Words(self, index, wanted.new_zeros(()), wanted.new_ones(()), []), wanted)

    def finish(self, clean: Tensor) -> None:
        if self.number.is_native and self.stored.is_floating_point():
            # What is stored in a lost number is never read, and must not raise the range.
            lost = torch.tensor(self.hits["index"][self.hits["gain"] == 0], device=self.stored.device)
            self.stored.data.put_(lost, self.stored.take(lost).nan_to_num().clamp(*self.limits))

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The least and the most that a free number may be."""
        numbers = self.stored if self.number.is_native else self._numbers(torch.arange(self.site.size))
        low, high = float(numbers.min()), float(numbers.max())
        peak = max(-low, high)
        return (-peak, peak) if self.stored.is_floating_point() and self.is_weight else (low, high)

    def stuck_bits(self, index: Tensor) -> StuckBits:
        """Those of some numbers."""
        zeros, ones = (self.number.read(read_back(self.site, self.hits, word), index) for word in (0, -1))
        return StuckBits(~(zeros ^ ones) & self.number.field, zeros)

    def _numbers(self, index: Tensor) -> Tensor:
        return self.number.decode(self.number.read(self.stored.detach(), index))


class _Words(Memory):
    """The numbers at `index`, each of which stands for the weight `zero + unit * number`."""

    def __init__(
        self, holder: InWords, index: Tensor, zero: Tensor, unit: Tensor, factors: list[float]
    ) -> None:
        self._holder, self._index, self._zero, self._unit = holder, index, zero, unit
        self._stuck, self._limits = holder.stuck_bits(index), holder.limits
        self._runs = Runs(holder.number, self._stuck)
        self._channels = self._channels_of_outputs() if factors else None
        self._factors, self._factor = factors, unit.new_ones(())

    def arrange(self, wanted: Tensor, harm: Tensor) -> None:
        # Each weight keeps to the run that is nearest now. Letting it move between runs gained little.
        if self._channels is not None:
            costs = torch.stack([harm.mT @ self._errors(wanted, each).square_() for each in self._factors])
            self._factor = wanted.new_tensor(self._factors)[costs.argmin(0)]
        one, other = (
            self._as_weights(end, self._factor) for end in self._ends(self._as_numbers(wanted, self._factor))
        )
        self._bounds = one.minimum(other), one.maximum(other)
        self.step = None if self._holder.stored.is_floating_point() else (self._unit * self._factor).abs()

    def bounds(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        return self._bounds

    def write(self, weights: Tensor) -> None:
        site, number, (hold, held) = self._holder.site, self._holder.number, self._stuck
        patterns = number.encode(self._as_numbers(weights, self._factor)) & ~hold | held
        number.write(site.tensor.detach(), self._index.flatten(), patterns.flatten())
        if self._channels is not None and site.scales:
            scales = site.scales.tensor.detach()
            scales[self._channels] *= self._factor.view(-1, *[1] * (scales.ndim - 1)).to(scales)
        if site.write_back:
            site.write_back()

    def _errors(self, wanted: Tensor, factor: float) -> Tensor:
        numbers = self._as_numbers(wanted, factor)
        return self._as_weights(numbers.round().clamp_(*self._ends(numbers)), factor).sub_(wanted)

    def _ends(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the nearest runs, cut to the limits as far as each allows."""
        least, most = self._limits
        farthest = _HOPELESS * max(-least, most, 1)
        low, high = (
            end.clamp_(-farthest, farthest) for end in self._runs.nearest(numbers.clamp(least, most))
        )
        return low.clamp(min=least).clamp_(max=high), high.clamp(max=most).clamp_(min=low)

    def _as_numbers(self, weights: Tensor, factor: Tensor | float) -> Tensor:
        return (weights / factor).sub_(self._zero).div_(self._unit).nan_to_num_(0, 0, 0).cpu()

    def _as_weights(self, numbers: Tensor, factor: Tensor | float) -> Tensor:
        return torch.addcmul(self._zero, self._unit, numbers.to(self._unit)).mul_(factor)

    def _channels_of_outputs(self) -> Tensor | None:
        """For each output, the number of its scale, if it has one to itself."""
        site = self._holder.site
        assert site.scales is not None
        shape, axis = site.tensor.shape, site.scales.axis
        channels = self._index // math.prod(shape[axis + 1 :]) % shape[axis]
        is_own = (channels == channels[:, :1]).all() and channels[:, 0].unique().numel() == channels[
            :, 0
        ].numel()
        return channels[:, 0].flatten() if is_own and shape[axis] * channels.shape[1] == site.size else None
