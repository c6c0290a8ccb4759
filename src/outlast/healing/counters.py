"""An optimiser that keeps four bits for each weight, and seldom writes one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from outlast.crossbars.layers import tiles_of
from outlast.faults.words import computable
from outlast.healing.packing import packed, unpacked
from outlast.healing.polyak import Polyak, State, sizes_of
from outlast.training.scales import Scales

_BITS, _ZERO = 4, 8  # A counter holds -7 to 7 ticks.
# A move is worth this many ticks, and comes at the eighth. That leaves it six short of being taken back.
_TICKS = 10
_LINK_MOVE, _BIAS_MOVE = 0.4, 0.13  # Of a number's usual size, where the cells set no levels.
_CAUTION = 0.25  # More hangs on each number of a small tensor: its pace is its share of the largest, to this.
_GOLDEN = (5**0.5 - 1) / 2


class Counters(Polyak):
    """Steps add up in a counter for each weight, which moves by a whole level when that overflows.

    Rounding each step to a level would lose it, or at random drown it in noise. The direction is the
    gradient over its tensor's root mean square, which needs no memory. A tensor with `levels` in its state
    holds so many values, evenly spaced over its `reach` on either side of its `centre`.
    """

    forgetting, boldness = 1.0, 2.5  # The counters do the averaging.

    @classmethod
    def fresh_state(cls, model: nn.Module, weights: Sequence[Tensor], runs: int) -> State:
        state = super().fresh_state(model, weights, runs)
        levels: dict[Tensor, int] = {tiles.cells: tiles.levels for tiles in tiles_of(model).values()}
        for weight, own in zip(weights, state["tensors"], strict=True):
            if weight in levels:
                own.update(levels=levels[weight], centre=0.5, reach=weight.new_full((1,), 0.5))
        return state

    def round_links(self, levels: int) -> None:
        """Give the links that have no levels so many, and put each on the nearest."""

        def write() -> None:
            for weight, own in self._tensors():
                if "reach" in own and "levels" not in own:
                    own.update(levels=levels, centre=0.0)
                    links, reach = weight.reshape(len(own["reach"]), -1), own["reach"][:, None]
                    weight.copy_(_on_levels(links, reach, levels).view_as(weight))

        self.step(write=write)

    @classmethod
    def _fresh(cls, weight: Tensor, scales: Scales) -> State:
        zeros = torch.full_like(scales.as_grid(weight).flatten(1), _ZERO)
        short = Scales(*(each.bfloat16() for each in scales))
        return sizes_of(weight, short) | {"counters": packed(zeros, _BITS)}

    def _direction(self, own: State, gradient: Tensor, fast: Tensor, slow: Tensor) -> tuple[Tensor, Tensor]:
        by_network = gradient.view(len(own["counters"]), -1)
        count, most = by_network.shape[1], max(each["counters"].shape[1] for _, each in self._tensors())
        pace = (own["counters"].shape[1] / most) ** _CAUTION
        size = by_network.norm(dim=1, keepdim=True).clamp_(min=1e-12) / count**0.5
        slope = size.view(len(gradient), -1).sum(1) * (count * pace)
        return by_network.mul_(pace / size).view_as(gradient), slope

    def _write(self, weight: Tensor, own: State, step: Tensor, active: Tensor) -> Tensor:
        usual = own["rows"].to(step) * own["columns"]
        if levels := own.get("levels"):
            move = _spacing(own["reach"], levels).view(-1, 1, 1)
            step.view_as(usual).mul_(usual).div_(move)
        else:
            move = usual * (share := _LINK_MOVE if "reach" in own else _BIAS_MOVE)
            step.div_(share)
        places, moves = self._overflows(own, step)
        old = weight.take(places)
        new = old - moves * move.expand_as(usual).take(places)
        if "reach" in own:
            reach = own["reach"][places // (weight.numel() // len(usual))]
            if levels:
                new = _on_levels(new - own["centre"], reach, levels) + own["centre"]
            else:
                new = new.clamp(-reach, reach)
        weight.put_(places, new := new.to(weight))
        return (new != old).sum()

    def _overflows(self, own: State, step: Tensor) -> tuple[Tensor, Tensor]:
        """Add a step, given in moves, to the counters. Return where moves fall due, and how many."""
        # Fractions of a tick count by a dither, which covers its range evenly over the steps.
        dither = (self.defaults["steps"][:, None] * _GOLDEN).frac_().clamp_(max=0.999)
        ticks = step.mul_(_TICKS).add_(dither).floor_().view(len(own["counters"]), -1)
        ticks.add_(unpacked(own["counters"], _BITS, ticks.shape[1]))
        places = (ticks - _ZERO).div_(_ZERO).int().flatten().nonzero()[:, 0]
        due = ticks.take(places) - _ZERO
        moves = (due + due.sign() * (_TICKS - _ZERO)).div_(_TICKS, rounding_mode="trunc")
        own["counters"].copy_(packed(ticks.put_(places, -_TICKS * moves, accumulate=True), _BITS))
        return places, moves


def _spacing(reach: Tensor, levels: int) -> Tensor:
    return (2 * computable(reach) / (levels - 1)).clamp(min=1e-30)


def _on_levels(weights: Tensor, reach: Tensor, levels: int) -> Tensor:
    """The nearest of so many levels from `-reach` to `reach`."""
    step, top = _spacing(reach, levels), (levels - 1) / 2
    return (weights / step).add_(top).round_().clamp_(0, 2 * top).sub_(top).mul_(step)
