"""What became of (fault, input) pairs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CHANGED, NON_FINITE, WITHOUT_EFFECT, UNUSED, RAN_PLAINLY, RAISED = (1 << bit for bit in range(6))
ALARMED, CORRECTED = 1 << 6, 1 << 7

type Records = NDArray[Any]
type Judged = tuple[Tensor, Tensor | None, Tensor | None]  # Each row's flags, what it lost, and differences.


def blank_records(shape: tuple[int, ...], kinds: int) -> Records:
    """`lost` is how much more a row gets wrong, given labels. `differences` are of the task's `kinds`."""
    return np.zeros(shape, [("flags", np.uint8), ("lost", np.float32), ("differences", np.int16, (kinds,))])


@dataclass(frozen=True)
class Outcomes:
    """The outcomes of one task's pairs, as `[faults, rows of each]`, on the model's device."""

    flags: Tensor
    lost: Tensor
    differences: Tensor

    @classmethod
    def blank(cls, shape: tuple[int, int], kinds: int, device: torch.device) -> Outcomes:
        """Every pair is masked until it is found not to be."""
        flags = torch.zeros(shape, dtype=torch.uint8, device=device)
        return cls(flags, flags.float(), flags.new_zeros((*shape, kinds), dtype=torch.int16))

    def record(
        self, ids: Tensor, flags: Tensor | int, lost: Tensor | None = None, differences: Tensor | None = None
    ) -> None:
        """Fill in some pairs, which are numbered row by row."""
        self.flags.view(-1)[ids] = flags
        if lost is not None:
            self.lost.view(-1)[ids] = lost.float()
        if differences is not None:
            self.differences.flatten(0, 1)[ids] = differences.clamp(max=2**15 - 1).short()

    def records(self) -> Records:
        """The same as one array."""
        records = blank_records(tuple(self.flags.shape), self.differences.shape[-1])
        for name, values in vars(self).items():
            records[name] = values.cpu().numpy()
        return records
