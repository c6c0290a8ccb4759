"""The plots of a mission."""

from collections.abc import Mapping
from dataclasses import astuple

import numpy as np
from matplotlib.figure import Figure

from outlast.report.style import colour, legend, plot
from outlast.stats.estimate import Estimate


def against_limit(name: str, figures: Mapping[str, Estimate], limit: float | None) -> Figure:
    """Each design's wrong answers, or its chance of not surviving, on a logarithmic axis."""
    values = np.array([astuple(each) for each in figures.values()])
    title, label = "Wrong answers with no alarm", "Per million"
    if name == "survival":
        title, label = "Not surviving the mission", "Chance"
        values, limit = 1 - values[:, [0, 2, 1]], limit and 1 - limit
    shown = [each for each in (*values.flat, limit) if each]
    least, most = min(shown, default=1e-3) / 10, max(shown, default=1) * 3
    figure, axes = plot(
        title, f"{label}, with 95% interval (at the left edge: 0)", "", (7.5, 1.6 + 0.4 * len(values))
    )
    value, low, high = values.clip(least).T
    axes.errorbar(value, range(len(values)), xerr=[value - low, high - value], fmt="o", clip_on=False)
    axes.set(xscale="log", xlim=(least, most), ylim=(len(values) - 0.5, -0.5))
    axes.set_yticks(range(len(values)), list(figures))
    if limit:
        axes.axvline(limit, color=colour(1), linestyle="--", label="requirement")
        legend(axes, loc="lower right", bbox_to_anchor=(1.02, 0.97), frameon=False)
    return figure
