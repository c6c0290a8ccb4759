"""The pictures of a lifetime."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from outlast.life.lives import Conditions, Lives
from outlast.report.style import colour, legend, plot, plots


def over_time(lives: Sequence[Lives], times: NDArray[np.int64], settings: Conditions) -> Figure:
    """The median score with its quartiles, above the share of runs that still work."""
    figure, (scores, survival) = plots(2, 1, size=(7.5, 7), sharex=True)
    unit, floor = settings.in_units(1), settings.reference - settings.drop
    bottom = max(floor - settings.drop, min(float(np.nanmin(each.scores)) for each in lives) - 0.01)
    for place, each in enumerate(lives):
        # A run is dropped only when far under the floor, so it counts as off the chart.
        low, middle, high = np.quantile(np.nan_to_num(each.scores, nan=bottom - 1), [0.25, 0.5, 0.75], axis=0)
        style = {"color": colour(place), "linestyle": _line(each)}
        scores.plot(times * unit, middle, **style)
        scores.fill_between(times * unit, low, high, color=colour(place), alpha=0.15, linewidth=0)
        ends = np.sort(each.times[~each.censored])
        working = 1 - np.arange(len(ends) + 1) / settings.runs
        steps = np.r_[0, ends, settings.horizon] * unit, np.r_[working, working[-1]]
        survival.step(*steps, where="post", label=each.name, **style)
    top = max(float(np.nanmax(each.scores)) for each in lives) + 0.01
    scores.set(title="Score over time", ylabel=f"median {settings.score}, with quartiles", ylim=(bottom, top))
    if floor > bottom:
        scores.axhline(floor, color="black", linewidth=0.8, linestyle=":")
        scores.annotate(
            "end of life", (1, floor), xycoords=("axes fraction", "data"), ha="right", va="bottom"
        )
    survival.set(title="Survival", xlabel=settings.unit, ylabel="share of runs still working")
    survival.xaxis.set_major_formatter("{x:,g}")
    legend(survival, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3)
    return figure


def against_cost(lives: Sequence[Lives]) -> Figure:
    """Life, with its interval, against storage."""
    figure, axes = plot(
        "Life against storage", "kilobytes", "share failed at the end of life", size=(7.5, 4.5)
    )
    for place, each in enumerate(lives):
        life, marker = each.life, "^" if each.outlived_horizon else "o"
        high = life.value if each.outlived_horizon else life.high
        spread = [[life.value - life.low], [high - life.value]]
        label = f"{each.name}: {each.compute:.1f}× compute"
        ring = each.strategy.teacher or each.strategy.hardening  # Hollow, so as not to hide its plain twin.
        hollow: dict[str, Any] = {"markersize": 12, "fillstyle": "none"} if ring else {}
        axes.errorbar(
            each.storage_bytes / 1000,
            life.value,
            spread,
            fmt=marker,
            color=colour(place),
            label=label,
            **hollow,
        )
    axes.set(xscale="log", ylim=(0, None))
    legend(axes, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _line(lives: Lives) -> str:
    return "--" if lives.strategy.teacher else ":" if lives.strategy.hardening else "-"
