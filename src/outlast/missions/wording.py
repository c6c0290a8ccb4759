"""A mission's figures as text."""

import math
from dataclasses import astuple

from outlast.stats.estimate import Estimate

_UNITS = {"years": 8760, "days": 24, "hours": 1, "minutes": 1 / 60, "seconds": 1 / 3600}


def as_duration(hours: float) -> str:
    """In the largest unit of which it holds two."""
    unit = next((name for name, length in _UNITS.items() if hours >= 2 * length), "seconds")
    return f"{rounded(hours / _UNITS[unit])} {unit}"


def as_count(figure: Estimate) -> str:
    """With its interval, if that has any width."""
    return _with_interval(*map(rounded, astuple(figure)))


def as_share(figure: Estimate) -> str:
    """In percent, with digits enough to tell it from 100%."""
    digits = (min(max(1, -math.floor(math.log10(1 - end or 1)) - 1), 9) for end in astuple(figure))
    return _with_interval(
        *(f"{100 * end:.{own}f}%" for end, own in zip(astuple(figure), digits, strict=True))
    )


def rounded(number: float) -> str:
    """To three digits, with no exponent if it is large."""
    return f"{float(f'{number:.3g}'):,.10g}"


def _with_interval(value: str, low: str, high: str) -> str:
    return value if low == high else f"{value} ({low} to {high})"
