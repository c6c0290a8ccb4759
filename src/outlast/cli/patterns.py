"""The options that make a fault into bursts or blocks."""

import re

from outlast.errors import InputError
from outlast.faults.kinds import Fault, as_fault
from outlast.faults.patterns import Block, Burst

_LINES = {"row": (1, None), "column": (None, 1)}


def shaped(fault: Fault | str, burst: str | None, interleave: int | None, block: str | None) -> Fault:
    """The fault that --fault, --burst, --interleave and --block describe together."""
    fault = as_fault(fault)
    if burst is not None and block is not None:
        raise InputError("Give only one of --burst and --block.")
    if block is not None:
        fault = Block(fault, _shape(block))
    if burst is not None:
        fault = Burst(burst_sizes(burst), fault=fault.fault if isinstance(fault, Burst) else fault)
    if interleave is None:
        return fault
    if not isinstance(fault, Burst):
        raise InputError("--interleave goes with --burst, or with --fault burst.")
    return Burst(dict(fault.sizes), interleave, fault.fault)


def _shape(text: str) -> tuple[int | None, int | None]:
    if text in _LINES:
        return _LINES[text]
    if found := re.fullmatch(r"(\d+)[x×](\d+)", text):
        return int(found[1]), int(found[2])
    raise InputError(f"--block takes row, column, or rows by columns such as 16x16; got {text!r}.")


def burst_sizes(text: str) -> dict[int, float]:
    """Each size in --burst, with its share."""
    try:
        items = (item.partition(":") for item in text.split(","))
        return {int(size): float(share or 1) for size, _, share in items}
    except ValueError:
        raise InputError(f"--burst takes a size, or shares such as 1:0.9,2:0.1; got {text!r}.") from None
