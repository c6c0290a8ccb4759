"""What became of (fault, input) pairs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CHANGED, NON_FINITE, WITHOUT_EFFECT, UNUSED, RAN_PLAINLY, RAISED = (1 << bit for bit in range(6))
ALARMED, CORRECTED = 1 << 6, 1 << 7

# `lost` is how much more the row gets wrong under the fault, which is 0 with no labels.
OUTCOME = np.dtype([("flags", np.uint8), ("lost", np.float32)])

type Records = NDArray[Any]
type Judged = tuple[Tensor, Tensor | None]  # Each row's flags, and what it lost.


@dataclass(frozen=True)
class Outcomes:
    """The outcomes of one task's pairs, as `[faults, rows of each]`, on the model's device."""

    flags: Tensor
    lost: Tensor

    @classmethod
    def blank(cls, shape: tuple[int, int], device: torch.device) -> Outcomes:
        """Every pair is masked until it is found not to be."""
        return cls(
            *(torch.zeros(shape, dtype=dtype, device=device) for dtype in (torch.uint8, torch.float32))
        )

    def record(self, ids: Tensor, flags: Tensor | int, lost: Tensor | None = None) -> None:
        """Fill in some pairs, which are numbered row by row."""
        self.flags.view(-1)[ids] = flags
        if lost is not None:
            self.lost.view(-1)[ids] = lost.float()

    def records(self) -> Records:
        """The same as an array of OUTCOME."""
        return np.rec.fromarrays([self.flags.cpu().numpy(), self.lost.cpu().numpy()], dtype=OUTCOME).view(
            np.ndarray
        )
