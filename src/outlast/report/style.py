"""The one look of every plot."""

import io
import warnings
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter, LogFormatterMathtext

# After Okabe and Ito: these stay apart under the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255", "#999933")

_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#888888",
    "axes.formatter.use_mathtext": False,
    "axes.grid": True,
    "axes.prop_cycle": f"cycler(color={list(_COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 11,
    "grid.color": "#e6e6e6",
    "text.parse_math": False,
    "text.usetex": False,
}


class _Plot(Figure):
    """A figure whose text is never read as a formula, whoever draws it and under whatever settings."""

    def draw(self, renderer: RendererBase) -> None:
        with mpl.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables beside a plot hold the name.
            for axis in (axis for axes in self.axes for axis in (axes.xaxis, axes.yaxis)):
                if isinstance(axis.get_major_formatter(), LogFormatterMathtext):
                    axis.set_major_formatter("{x:g}")
                if isinstance(axis.get_minor_formatter(), LogFormatterMathtext):
                    axis.set_minor_formatter(_MinorLogLabels())
            for axes in self.axes:
                axes.title.set_fontweight("bold")
            for text in self.findobj(Text):
                text.set(parse_math=False, usetex=False)
            super().draw(renderer)

    def _repr_png_(self) -> bytes:
        return as_png(self, dpi=100)


class _MinorLogLabels(LogFormatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def plots(
    rows: int = 1, columns: int = 1, size: tuple[float, float] | None = None, **shared: Any
) -> tuple[Figure, Any]:
    """A figure and its grid of axes, as from `pyplot.subplots`, but with no global state."""
    with mpl.rc_context(_STYLE):
        figure = _Plot(size or (2.4 + 4.2 * columns, 0.8 + 3.2 * rows), layout="constrained")
        return figure, figure.subplots(rows, columns, **shared)


def plot(
    title: str, x_label: str, y_label: str, size: tuple[float, float] | None = None
) -> tuple[Figure, Axes]:
    """A figure with one labelled pair of axes. `size` is in inches."""
    figure, axes = plots(size=size)
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    return figure, axes


def colour(series: int) -> str:
    """The colour of the series at this place."""
    return _COLOURS[series % len(_COLOURS)]


def legend(axes: Axes, **placing: Any) -> None:
    """A legend of every labelled line. Matplotlib's own leaves out names that begin with an underscore."""
    artists: list[Any] = [*axes.lines, *axes.collections, *axes.patches, *axes.containers]
    named = [a for a in artists if not str(a.get_label()).startswith(("_child", "_container", "_nolegend"))]
    named = [artist for artist in named if artist.get_label()]
    box = axes.legend(named, ["name"] * len(named), **{"fontsize": 10, "edgecolor": "none", **placing})
    for text, artist in zip(box.get_texts(), named, strict=True):
        text.set_text(str(artist.get_label()))


def as_png(figure: Figure, dpi: int = 150) -> bytes:
    """A figure as the bytes of a PNG file."""
    picture = io.BytesIO()
    figure.set_dpi(dpi)
    FigureCanvasAgg(figure).print_png(picture)  # type: ignore[no-untyped-call]  # `savefig` draws twice.
    return picture.getvalue()
