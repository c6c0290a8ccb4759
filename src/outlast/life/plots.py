"""The pictures of a lifetime."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from outlast.life.lives import Conditions, Lives
from outlast.report.style import colour, legend, plot, plots
from outlast.stats.rates import share_of

_WIDEST_LINEAR = 10  # The longest life over the shortest.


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
        working = 1 - np.r_[: len(ends) + 1, len(ends)] / settings.runs
        steps = np.r_[0, ends, settings.horizon] * unit, working
        survival.step(*steps, where="post", label=each.name, **style)
        chances = [share_of(share, settings.runs) for share in working]
        band = [chance.low for chance in chances], [chance.high for chance in chances]
        survival.fill_between(steps[0], *band, step="post", color=colour(place), alpha=0.1, linewidth=0)
    top = max(float(np.nanmax(each.scores)) for each in lives) + 0.01
    scores.set(title="Score over time", ylabel=f"median {settings.score}, with quartiles", ylim=(bottom, top))
    if floor > bottom:
        scores.axhline(floor, color="black", linewidth=0.8, linestyle=":")
        scores.annotate(
            "end of life", (1, floor), xycoords=("axes fraction", "data"), ha="right", va="bottom"
        )
    survival.set(title="Survival", xlabel=settings.unit, ylabel="chance of working, with 95% band")
    if _spans_orders(each.time.value for each in lives):
        first = min(min(each.times[each.times > 0], default=settings.horizon) for each in lives)
        survival.set(xscale="log", xlim=(first * unit / 2, settings.horizon * unit))
    survival.xaxis.set_major_formatter(lambda time, _: f"{time:,.0f}" if time >= 1000 else f"{time:g}")
    legend(survival, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3)
    return figure


def against_cost(lives: Sequence[Lives], settings: Conditions) -> Figure:
    """Life, with its interval, against storage."""
    name = settings.unit if settings.upsets else "share failed at the end of life"
    bounds = " (▲: at least)" * any(each.outlived_horizon for each in lives)
    figure, axes = plot("Life against storage", "kilobytes", name + bounds, size=(7.5, 4.5))
    figures = [settings.estimate_in_units(each.time) if settings.upsets else each.life for each in lives]
    for place, (each, life) in enumerate(zip(lives, figures, strict=True)):
        marker = "^" if each.outlived_horizon else "o"
        high = life.value if each.outlived_horizon else life.high
        high = settings.in_units(settings.horizon) if high == np.inf else high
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
    axes.set(xscale="log")
    axes.set(**{"yscale": "log"} if _spans_orders(life.value for life in figures) else {"ylim": (0, None)})
    legend(axes, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _spans_orders(values: Iterable[float]) -> bool:
    positive = [value for value in values if value > 0]
    return bool(positive) and max(positive) > _WIDEST_LINEAR * min(positive)


def _line(lives: Lives) -> str:
    return "--" if lives.strategy.teacher else ":" if lives.strategy.hardening else "-"
