"""Codes of 1, 2, 4 or 8 bits, several to a byte."""

import torch
from torch import Tensor
from torch.nn import functional as F


def packed(codes: Tensor, bits: int) -> Tensor:
    """`[rows, count]` codes as `[rows, bytes]`."""
    lanes = F.pad(codes.to(torch.uint8), (0, -codes.shape[1] % (8 // bits))).chunk(8 // bits, 1)
    words = lanes[0].clone()
    for place, lane in enumerate(lanes[1:], 1):
        words.add_(lane, alpha=2 ** (place * bits))
    return words


def unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The `count` codes in each row."""
    return torch.cat([words >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 1)[:, :count]
