"""Drawing Plot blocks with matplotlib."""

import textwrap
import warnings
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from aurora.common.files import write_file
from evals.reports.blocks import Plot, Series

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # Okabe-Ito, safe for color blindness
GRAYS = ("#8c8c8c", "#b3b3b3", "#d4d4d4", "#ededed")
MARKERS = "osD^vP"
HATCHES = ("///", "\\\\\\", "...", "xxx")
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # "$x$" in a name is text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "hatch.linewidth": 0.5,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Embedded TrueType, so that text stays text. Many venues reject the default, Type 3.
    "svg.hashsalt": "geneval2",
}
LEGEND: Any = {"loc": "lower right", "bbox_to_anchor": (1, 1), "fontsize": 8, "borderaxespad": 0.2}  # Above the axes.
FOOTNOTE_LINE_LENGTH = 115  # Characters.
FOOTNOTE_LINE_HEIGHT = 0.14  # Inches.


def write_plot(plot: Plot, paths: Sequence[Path], description: str) -> None:
    """Write the plot to each of `paths`, in the format of its suffix, with `description` in the file's metadata."""
    metadata: dict[str, dict[str, str | None]] = {
        ".png": {"Description": description},
        ".svg": {"Description": description, "Date": None},  # Without a date, the same plot gives the same file.
        ".pdf": {"Subject": description, "CreationDate": None},
    }
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _draw_figure(plot)
        for path in paths:
            buffer = BytesIO()
            figure.savefig(buffer, format=path.suffix[1:], dpi=250, metadata=metadata[path.suffix])
            figure.set_layout_engine("none")  # Later formats keep the layout of the first.
            write_file(path, buffer.getvalue())


def _draw_figure(plot: Plot) -> Figure:
    figure = _create_figure(plot)
    axes = figure.subplots()
    figure.suptitle(plot.title, x=0.01, ha="left", fontweight="bold", fontsize=10)
    if plot.kind == "grid":
        _draw_grid(axes, plot)
    elif plot.kind == "points":
        axes.legend(_draw_points(axes, plot), [textwrap.fill(label, 42) for label in plot.labels], ncols=6, **LEGEND)
    else:
        handles = {"bars": _draw_bars, "rows": _draw_rows, "curve": _draw_curve}[plot.kind](axes, plot)
        names = [textwrap.fill(series.name, 42) for series in (*plot.series, plot.bands) if series]
        axes.legend(handles, names, ncols=2, **LEGEND)
    return figure


def _create_figure(plot: Plot) -> Figure:
    """Return a figure with the footnote. The legend is inside `plot.size`, and the caveats extend it downward."""
    width, height = plot.size
    figure = Figure(figsize=(width, height + _measure_footnote(plot.note.caveats)))
    top = 0.0  # In figure coordinates.
    for text in filter(None, [plot.note.caveats, plot.note.legend]):
        top += _measure_footnote(text) / figure.get_figheight()
        figure.text(0.01, top - 0.003, textwrap.fill(text, FOOTNOTE_LINE_LENGTH), va="top", fontsize=7, color="#555555")
    figure.set_layout_engine("constrained", rect=(0, top, 1, 1 - top))
    return figure


def _measure_footnote(text: str) -> float:
    """Return the height of the wrapped `text` in inches."""
    return FOOTNOTE_LINE_HEIGHT * len(textwrap.wrap(text, FOOTNOTE_LINE_LENGTH))


def _to_arrays(series: Series) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the values (labels,) and the lower and upper error bar lengths (2, labels), with NaN if missing."""
    values = np.array(series.values, dtype=float)
    if series.intervals is None:
        return values, None
    ends = np.array([interval or (np.nan, np.nan) for interval in series.intervals]).T
    return values, abs(ends - values)


def _compute_offsets(count: int, span: float) -> np.ndarray:
    """Return the offsets from a label's position that center `count` series side by side within `span`."""
    return (np.arange(count) - (count - 1) / 2) * span / count


def _draw_bars(axes: Axes, plot: Plot) -> list[Any]:
    positions = np.arange(len(plot.labels))
    handles = []
    for index, (series, offset) in enumerate(zip(plot.series, _compute_offsets(len(plot.series), 0.8), strict=True)):
        # Published series are gray and the others are colored, so each kind is counted on its own.
        rank = sum(other.published == series.published for other in plot.series[:index])
        style: dict[str, Any] = {"color": COLORS[rank % len(COLORS)]}
        if series.published:
            style = {"color": GRAYS[rank % len(GRAYS)], "hatch": HATCHES[rank % len(HATCHES)], "edgecolor": "#555555"}
        values, errors = _to_arrays(series)
        width = 0.74 / len(plot.series)
        caps = {"lw": 0.9, "capsize": 2.5, "capthick": 0.9}
        handles.append(axes.bar(positions + offset, values, width, yerr=errors, lw=0.4, error_kw=caps, **style))
    axes.set_xticks(positions, [textwrap.fill(label, 14) for label in plot.labels])
    axes.set(ylabel=plot.axis, xlabel=plot.label_axis, ylim=(0, None))
    axes.grid(axis="y")
    return handles


def _draw_curve(axes: Axes, plot: Plot) -> list[Any]:
    positions = np.array(plot.labels, dtype=float)
    handles = list[Any]()
    for series, color in zip(plot.series, COLORS, strict=False):
        low, high = np.array(series.intervals).T
        handles += axes.plot(positions, np.array(series.values), "o-", color=color, ms=3.5, lw=1.2)
        axes.fill_between(positions, low, high, color=color, alpha=0.15, lw=0)
    axes.set(ylabel=plot.axis, xlabel=plot.label_axis, xlim=(0, None), ylim=(0, None))
    axes.grid(axis="y")
    return handles


def _draw_grid(axes: Axes, plot: Plot) -> None:
    """Shade each cell by its fraction of the row's total, and box the cells whose row and column names match."""
    names = [series.name for series in plot.series]
    numbers = np.array([series.values for series in plot.series], dtype=float)  # (series, labels)
    fractions = numbers / numbers.sum(1, keepdims=True)
    axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1, edgecolors="white", lw=1)
    for (row, column), number in np.ndenumerate(numbers):
        if number:
            color = "white" if fractions[row, column] > 0.55 else "black"
            axes.text(column + 0.5, row + 0.5, f"{number:.0f}", ha="center", va="center", color=color, fontsize=8)
        if names[row] == plot.labels[column]:
            axes.add_patch(Rectangle((column, row), 1, 1, fill=False, edgecolor=COLORS[1], lw=1.4, clip_on=False))
    axes.set_xticks(np.arange(len(plot.labels)) + 0.5, plot.labels)
    axes.set_yticks(np.arange(len(names)) + 0.5, names)
    axes.set(xlabel=plot.label_axis, ylabel=plot.axis, ylim=(len(names), 0))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _draw_points(axes: Axes, plot: Plot) -> list[Any]:
    x_series, y_series = plot.series
    x, x_errors = _to_arrays(x_series)
    y, y_errors = _to_arrays(y_series)
    assert x_errors is not None and y_errors is not None
    axes.set(xlabel=plot.label_axis, ylabel=plot.axis)
    axes.grid()
    handles = []
    for i in range(len(x)):
        style: Any = {"fmt": MARKERS[i % len(MARKERS)], "color": COLORS[i % len(COLORS)], "lw": 1, "capsize": 2}
        marker, _, _ = axes.errorbar(x[i], y[i], yerr=y_errors[:, [i]], xerr=x_errors[:, [i]], **style).lines
        handles.append(marker)  # In a legend, the error bars would obscure its shape.
    return handles


def _draw_rows(axes: Axes, plot: Plot) -> list[Any]:
    positions = np.arange(len(plot.labels))
    handles = list[Any]()
    for index, (series, offset) in enumerate(zip(plot.series, _compute_offsets(len(plot.series), 0.6), strict=True)):
        values, errors = _to_arrays(series)
        marker = {"fmt": "D", "mfc": "white"} if series.published else {"fmt": "o"}
        style: Any = {"color": COLORS[index % len(COLORS)], "ms": 4.5, "lw": 1, "capsize": 2, **marker}
        handles.append(axes.errorbar(values, positions + offset, xerr=errors, **style))
    if plot.bands and plot.bands.intervals:
        low, high = np.array(plot.bands.intervals).T
        axes.use_sticky_edges = False
        handles.append(axes.barh(positions, high - low, 0.7, low, color="#d9d9d9"))
    axes.axvline(0, color="#555555", lw=0.7)
    axes.set_yticks(positions, [textwrap.fill(label, 48) for label in plot.labels])
    axes.set(xlabel=plot.axis, ylim=(len(positions) - 0.5, -0.5))
    axes.grid(axis="x")
    return handles
