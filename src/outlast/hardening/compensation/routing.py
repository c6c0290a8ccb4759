"""Which line of a tile each input and output takes, so that its stuck cells do the least harm."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor


def routes(shares: Tensor, harm: Tensor, reaches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A tile's rows, columns and flips. Outputs choose, then inputs, then outputs again.

    Args:
        shares: The weights, as shares of what sound cells can reach.
        harm: What a squared error costs in each.
        reaches: How far each place reaches upwards, and downwards, in whole halves of a sound one's reach.
    """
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
