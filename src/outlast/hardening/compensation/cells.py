"""Weights on a crossbar, some of whose cells are stuck: their places, signs and gains."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from outlast.crossbars.tiles import Tiles
from outlast.hardening.compensation.solver import Memory

_CLIPS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 1.0)  # As shares of an output's largest weight.
_UNAVOIDED = 0.2  # About the share of their harm that weights pinned far from 0 still do after routing.


class Cells(Memory):
    """Some `outputs` of a crossbar whose cells each lie between `least` and `most`."""

    def __init__(self, tiles: Tiles, least: Tensor, most: Tensor, outputs: slice, reroutes: bool) -> None:
        self._tiles, self._least, self._outputs, self._reroutes = tiles, least, outputs, reroutes
        self._low, self._high = tiles.held(least, most), tiles.held(most, least)

    def arrange(self, wanted: Tensor, harm: Tensor) -> None:
        tiles, outputs = self._tiles, self._outputs
        self._harm, self._gain = harm, self._first_gain(wanted, harm)
        if self._reroutes:
            shares = _as_matrix(wanted / (self._gain * tiles.reach))
            self._route(shares, _as_matrix((harm * self._gain**2).expand_as(wanted)))
        self._places, self._signs = (each[:, outputs] for each in tiles.placement())
        one, other = (
            _in_groups(end.take(self._places) * self._signs, len(wanted)) for end in (self._low, self._high)
        )
        self._ends = one.minimum(other).contiguous(), one.maximum(other).contiguous()

    def bounds(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        # A Newton step for each gain: clipped weights pull it up, and pinned ones and rounding pull it down.
        shares = wanted / self._gain
        ends = shares.clamp(*self._ends)
        ends *= ends != shares
        rounding = self._harm.sum(1, keepdim=True) / (12 * (self._tiles.levels - 1) ** 2)
        best = self._harm.mT @ (ends * wanted) / (self._harm.mT @ ends.square_() + rounding)
        self._gain = best.clamp(min=0.8 * self._gain)
        self.step = self._gain / (self._tiles.levels - 1)
        return self._ends[0] * self._gain, self._ends[1] * self._gain

    def write(self, weights: Tensor) -> None:
        by_place = torch.empty_like(self._low).put_(
            self._places, _as_matrix(weights / self._gain) * self._signs
        )
        self._tiles.write(by_place[:, self._outputs], self._least, self._outputs)
        self._tiles.gain.data[self._outputs] = self._gain.flatten()

    def _first_gain(self, wanted: Tensor, harm: Tensor) -> Tensor:
        """For each output, the gain with the least expected harm, wherever its weights come to lie."""
        tiles, sizes = self._tiles, wanted.abs()
        pinned = (self._low.relu() + self._high.clamp(max=0)).square().mean()
        noise = (1 / (12 * (tiles.levels - 1) ** 2) + _UNAVOIDED * pinned) * harm.sum(1, keepdim=True)
        peaks = sizes.amax(1, keepdim=True).clamp(min=1e-12) / tiles.reach
        gains = [clip * peaks for clip in _CLIPS]
        costs = [harm.mT @ (sizes - gain * tiles.reach).relu_().square_() + noise * gain**2 for gain in gains]
        return torch.stack(gains).gather(0, torch.stack(costs).argmin(0, keepdim=True))[0]

    def _route(self, shares: Tensor, harm: Tensor) -> None:
        """In each tile, give the outputs columns and signs, then the inputs rows, then the outputs again."""
        tiles, first = self._tiles, self._outputs.start
        for down, across, inputs, outputs in tiles.spans():
            if first <= outputs.start < self._outputs.stop:
                own = inputs, slice(outputs.start - first, outputs.stop - first)
                # How far each place reaches upwards and downwards, in halves of a sound one's reach.
                ends = torch.stack([self._high[inputs, outputs], -self._low[inputs, outputs]])
                routes = _routes(shares[own], harm[own], (2 / tiles.reach * ends).round_())
                tiles.rows[inputs, across], tiles.columns[down, outputs], tiles.flipped[down, outputs] = (
                    routes
                )


def _routes(shares: Tensor, harm: Tensor, reaches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One tile's rows, columns and flips."""
    short = [reach for reach in range(-2, 2) if (reaches == reach).any()]
    if not short:
        rows, columns = (torch.arange(size, device=shares.device) for size in shares.shape)
        return rows, columns, torch.zeros_like(columns, dtype=torch.bool)
    both = torch.stack([shares, -shares])
    clipped = (both - 1).relu_().square_()
    # What a weight loses at a place that falls short upwards and downwards, and the places that do.
    up, down = torch.stack([((both - reach / 2).relu_().square_() - clipped) * harm for reach in short], 1)
    above, below = torch.stack([reaches == reach for reach in short], 1).to(shares.dtype)
    # A flip swaps the two directions, so it keeps the cost's even part and negates its odd part.
    even, odd, is_even, is_odd = up + down, up - down, above + below, above - below

    def columns_under(rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        common = even.flatten(0, 1).T @ is_even[:, rows].flatten(0, 1)
        signed = odd.flatten(0, 1).T @ is_odd[:, rows].flatten(0, 1)
        columns = _assigned(common - signed.abs())
        return columns, signed.gather(1, columns[:, None])[:, 0] > 0

    columns, flipped = columns_under(slice(None))
    costs = even @ is_even[..., columns].mT + (odd * (1 - 2 * flipped)) @ is_odd[..., columns].mT
    rows = _assigned(costs.sum(0))
    return rows, *columns_under(rows)


def _assigned(costs: Tensor) -> Tensor:
    """The column for each row in the cheapest matching."""
    costs = costs - costs.mean(1, keepdim=True)  # This changes no choice, and shortens the search.
    costs -= costs.mean(0)
    return torch.from_numpy(linear_sum_assignment(costs.cpu().numpy())[1]).to(costs.device)


def _as_matrix(weights: Tensor) -> Tensor:
    return weights.transpose(0, 1).flatten(1)


def _in_groups(matrix: Tensor, groups: int) -> Tensor:
    return matrix.unflatten(1, (groups, -1)).transpose(0, 1)
