"""Refusing work that cannot fit in memory."""

from pathlib import Path

import psutil
from rich.filesize import decimal

from outlast.errors import InputError

_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_TRIFLE = 2**25  # Bytes. A job that needs no more is over in little more time than it takes to ask.


def memory_limit() -> int:
    """The bytes that this process can still take: what is free, within its container's or batch job's cap."""
    in_use = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(cap - in_use for cap in _caps())]))


def require_memory(what: str, needed: float) -> None:
    """Refuse something that needs more bytes than there are, and state the limit."""
    if needed > _TRIFLE and needed > (limit := memory_limit()):
        raise InputError(
            f"{what[:1].upper()}{what[1:]} would need about {decimal(int(needed))} of memory; "
            f"the limit is the {decimal(limit)} that is free."
        )


def fitting(wanted: int, each: int) -> int:
    """How many of the `wanted` workers fit, at `each` bytes apiece. One always may try."""
    if wanted == 1 or wanted * each <= _TRIFLE:
        return wanted
    return max(1, min(wanted, memory_limit() // each))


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
