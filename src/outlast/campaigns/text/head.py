"""Finding the best token without scoring the whole vocabulary, which takes up to half of a pass."""

from typing import Any

import torch
from torch import Tensor

from outlast.campaigns.text.trials import is_plain_linear
from outlast.faults.words import computable
from outlast.tasks.writing import best

_SHORTLIST = 8
_ROWS_AT_ONCE = 1024


class Head:
    """A model's last linear `layer`, whose inputs are `like` these.

    Only the tokens that the healthy model ranked highest are scored. The rest scored at most a `floor`, and
    by the Cauchy-Schwarz inequality cannot have gained more than a multiple of how far the input has moved.
    """

    def __init__(self, layer: Any, like: Tensor) -> None:
        self.layer = layer
        if is_plain_linear(layer):
            self._weight, self._bias = layer.weight, layer.bias
        else:  # Quantised, in a layout of its own.
            width = like.shape[-1]
            columns = layer(torch.eye(width + 1, width, dtype=like.dtype, device=like.device))
            self._weight, self._bias = (columns[:-1] - columns[-1]).T.contiguous(), columns[-1].clone()
        # The bound holds for any centre and spread. These make it tight, though a few inputs are outliers.
        self._spread, self._centre = torch.std_mean(computable(self._weight[::16]), 0, correction=0)
        self._spread = self._spread.where(self._spread > 0, 1)
        parts = ((each - self._centre) / self._spread for each in self._weight.split(_ROWS_AT_ONCE))
        self._reach = max(float(each.norm(dim=1).max()) for each in parts)

    @staticmethod
    def shortlist(logits: Tensor) -> dict[str, Tensor]:
        """For each position, the best few `tokens`, and the `floor` that is the best score of the others."""
        scores, tokens = logits.topk(min(_SHORTLIST + 1, logits.shape[-1]))
        return {"shortlist": tokens[..., :-1], "floor": scores[..., -1]}

    def scores(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """The logits of some tokens at each position."""
        found = (computable(self._weight[tokens]) @ computable(hidden)[..., None])[..., 0]
        return (found if self._bias is None else found + self._bias[tokens]).to(hidden.dtype)

    def best(self, hidden: Tensor, healthy: dict[str, Tensor], units: Tensor | None) -> Tensor:
        """The best token at each position of each row, which is right up to the first that has changed.

        `units` are the tokens whose weights are struck.
        """
        tokens, answers = healthy["shortlist"], healthy["answers"]
        if units is not None:
            tokens = torch.cat([tokens, units.expand(*answers.shape, -1)], -1)
        tokens = tokens.sort().values  # A tie goes to the first.
        highest, place = self.scores(hidden, tokens).max(-1)
        found = tokens.gather(-1, place[..., None])[..., 0].float().where(highest.isfinite(), torch.nan)
        moved = computable(hidden) - computable(healthy["hidden"])
        ceiling = healthy["floor"] + moved @ self._centre + self._reach * (moved * self._spread).norm(dim=-1)
        has_lost = differs(found, healthy)
        matters = (answers >= 0) & (has_lost.cumsum(1) <= has_lost.long())
        if (in_doubt := matters & ~(highest.isfinite() & (highest > ceiling))).any():
            found[in_doubt] = best(self.layer(hidden[in_doubt]))
        return found


def differs(tokens: Tensor, healthy: dict[str, Tensor]) -> Tensor:
    """Where tokens leave the healthy answers. One pass may break a tie otherwise than many steps did."""
    return (healthy["answers"] >= 0) & (tokens != healthy["answers"]) & (tokens != healthy["best"])
