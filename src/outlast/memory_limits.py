"""Refusing work that cannot fit in memory."""

import sys
from pathlib import Path

import psutil
import torch
from rich.filesize import decimal

from outlast.errors import InputError

_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_WITH_OWN_MEMORY = ("cuda", "xpu")  # Apple's GPUs use main memory.
_TRIFLE = 2**25  # Bytes. A job that needs no more is over in little more time than it takes to ask.


def memory_limit(device: torch.device | None = None) -> int:
    """The bytes that this process can still take, on a `device` or else in main memory."""
    if device is not None and device.type in _WITH_OWN_MEMORY:
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return torch.accelerator.get_memory_info(device)[0] + cached
    in_use = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(cap - in_use for cap in _caps()), *_ulimits()]))


def require_memory(what: str, needed: float, device: torch.device | None = None) -> None:
    """Refuse something that needs more bytes than there are, and state the limit."""
    if needed > _TRIFLE and needed > (limit := memory_limit(device)):
        where = f" on {device}" if device is not None and device.type in _WITH_OWN_MEMORY else ""
        raise InputError(
            f"{what[:1].upper()}{what[1:]} would need about {decimal(int(needed))} of memory; "
            f"the limit is the {decimal(limit)} that is free{where}."
        )


def fitting(wanted: int, each: int, device: torch.device | None = None) -> int:
    """How many of the `wanted` workers fit, at `each` bytes apiece. One always may try."""
    return max(1, min(wanted, memory_limit(device) // max(each, 1)))


def _ulimits() -> list[int]:
    """The bytes left under `ulimit -v` and `ulimit -d`, which count memory that is only reserved."""
    if sys.platform != "linux":
        return []
    process = psutil.Process()
    in_use = {psutil.RLIMIT_AS: process.memory_info().vms, psutil.RLIMIT_DATA: process.memory_info().data}
    limits = {kind: process.rlimit(kind)[0] for kind in in_use}
    return [limit - in_use[kind] for kind, limit in limits.items() if limit != psutil.RLIM_INFINITY]


def _caps() -> list[int]:
    """The memory caps of this process's Linux control group and of those above it. psutil ignores them."""
    files = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        path = Path(group.lstrip("/"))
        files += [_GROUPS / controller / folder / name for folder in (path, *path.parents)]
    caps = [file.read_text().strip() for file in files if file.exists()]
    return [int(cap) for cap in caps if cap.isdigit()]
