"""Plot a table as lines over one of its axes, as validation curves, or else as bars."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedloom.config import option_name
from fedloom.reporting.format import printable
from fedloom.studies.metrics import figure_title, figure_unit
from fedloom.studies.spec import TableSpec
from fedloom.studies.tables import ResultRow, ResultTable, column_titles

# Text stays text, for a browser to set: a $ starts no formula, and no font of ours needs to have the glyphs.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "fedloom", "font.size": 9, "text.parse_math": False}
_MARKERS = "osD^v<>PX"
_MAX_FIGURES = 3
_MAX_UNROTATED_TICK_CHARS = 35
_CONTEXT_FIGURES = ("pooled", "clients")  # these only explain the others


def plottable_figures(table: ResultTable) -> list[str]:
    """Return the figures that some row has. Those that only give context are left out, unless there are no others."""
    measured = {name for row in table["rows"] for name, stats in row["figures"].items() if stats["mean"] is not None}
    names = [name for name in table["figures"] if name in measured]
    return [name for name in names if name not in _CONTEXT_FIGURES] or names


def plot_table(table: ResultTable, spec: TableSpec, path: Path) -> None:
    """Write an SVG with a row of subplots for each value of the `panels` axis, and a column for each figure."""
    panels = _group_into_panels(table, spec)
    max_figures = 1 if spec.x == "round" else _MAX_FIGURES
    figures = plottable_figures(table)[:max_figures]
    width = 3.5 + 3.6 * len(figures)
    panel_height = 3 if spec.x else 1 + 0.25 * max(map(len, panels.values()))
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")
        canvas = Figure((width, panel_height * len(panels)), layout="constrained")
        subplot_rows = canvas.subplots(len(panels), len(figures), squeeze=False)
        for (title, rows), subplots in zip(panels.items(), subplot_rows, strict=True):
            _plot_panel(subplots, title, table | {"rows": rows}, spec, figures)
        canvas.savefig(path, format="svg", metadata={"Date": None, "Creator": None})


def _group_into_panels(table: ResultTable, spec: TableSpec) -> dict[str, list[ResultRow]]:
    panel_axes = [spec.panels] if spec.panels else []
    panels = defaultdict(list)
    for row in table["rows"]:
        if row["figures"]:
            panels[_row_name(row, panel_axes)].append(row)
    return panels


def _plot_panel(subplots: Sequence[Axes], title: str, table: ResultTable, spec: TableSpec, figures: list[str]) -> None:
    rows = table["rows"]
    names = _series_names(table, spec)
    for figure, axes in zip(figures, subplots, strict=True):
        axes.set(title=title, ylabel=column_titles(table)[figure], axisbelow=True)
        axes.grid(alpha=0.3)
        if spec.x == "round":
            _plot_curves(axes, rows, names)
        elif spec.x:
            _plot_lines(axes, rows, names, figure, spec.x)
        elif axes is subplots[0]:
            _plot_bars(axes, rows, names, figure)
        else:
            _plot_bars(axes, rows, [""] * len(rows), figure)
    handles, labels = subplots[0].get_legend_handles_labels()
    if labels:
        subplots[-1].legend(handles, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _series_names(table: ResultTable, spec: TableSpec) -> list[str]:
    """Name each row of a panel by the axes that vary within it. Rows of one name form one line."""
    # What a search chose may differ along a line.
    searched = {option_name(key) for grid in spec.grid for key in grid.get("search", ())}
    searched -= {option_name(key) for grid in spec.grid for key in grid}
    rows = table["rows"]
    other_axes = [axis for axis in table["axes"] if axis not in (spec.x, spec.panels, *searched)]
    varied_axes = [axis for axis in other_axes if len({row["labels"].get(axis) for row in rows}) > 1]
    if not varied_axes:
        return [""] * len(rows)
    return [_row_name(row, varied_axes) or "the base" for row in rows]


def _row_name(row: ResultRow, axes: list[str]) -> str:
    """Join a row's labels. An option's value follows the option's name, and a choice's name stands alone."""
    parts = []
    for axis in axes:
        if axis in row["labels"]:
            label = row["labels"][axis]
            parts.append(f"{axis} {label}" if axis.islower() else label)
    return printable(", ".join(parts))


def _mean_and_sd(row: ResultRow, figure: str) -> tuple[float, float]:
    scale = figure_unit(figure, row["score"]).scale
    stats = row["figures"][figure]
    mean = math.nan if stats["mean"] is None else stats["mean"]
    return scale * mean, scale * (stats["sd"] or 0)


def _marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def _plot_lines(axes: Axes, rows: list[ResultRow], names: list[str], figure: str, x_axis: str) -> None:
    """Plot a line for each series. A row that has no value on the x-axis becomes a horizontal dashed line."""
    ticks = list(dict.fromkeys(row["labels"][x_axis] for row in rows if x_axis in row["labels"]))
    with suppress(ValueError):  # numbers are sorted, and names stay in the file's order
        ticks = sorted(ticks, key=lambda tick: float(tick.replace(",", "")))
    series: dict[tuple[str, bool], list[ResultRow]] = defaultdict(list)
    for row, name in zip(rows, names, strict=True):
        series[name, x_axis in row["labels"]].append(row)

    for index, ((name, has_x), series_rows) in enumerate(series.items()):
        style: dict[str, Any] = {"color": f"C{index}", "label": name}
        if has_x:
            points = sorted((ticks.index(row["labels"][x_axis]), *_mean_and_sd(row, figure)) for row in series_rows)
            positions, means, sds = zip(*points, strict=True)
            axes.errorbar(positions, means, sds, marker=_marker(index), markersize=4, capsize=2, **style)
        else:
            if (name, True) in series:
                style["label"] = ", ".join(filter(None, [name, f"default {printable(x_axis)}"]))
            mean, _ = _mean_and_sd(series_rows[0], figure)
            axes.axhline(mean, linestyle="--", **style)

    tick_style: dict[str, Any] = {}
    if sum(map(len, ticks)) > _MAX_UNROTATED_TICK_CHARS:
        tick_style = {"rotation": 30, "ha": "right"}
    axes.set_xticks(range(len(ticks)), map(printable, ticks), **tick_style)
    axes.set_xlabel(printable(x_axis))


def _plot_curves(axes: Axes, rows: list[ResultRow], names: list[str]) -> None:
    for index, (row, name) in enumerate(zip(rows, names, strict=True)):
        scale = figure_unit("score", row["curve_score"]).scale
        rounds = [round for round, _ in row["curve"]]
        scores = [scale * score for _, score in row["curve"]]
        axes.plot(rounds, scores, marker=_marker(index), markersize=3, label=name)
    score_title = figure_title("score", {row["curve_score"] for row in rows})
    axes.set(xlabel="Round", ylabel=f"Validation {score_title}")
    axes.locator_params("x", integer=True, min_n_ticks=1)


def _plot_bars(axes: Axes, rows: list[ResultRow], names: list[str], figure: str) -> None:
    means, sds = zip(*(_mean_and_sd(row, figure) for row in rows), strict=True)
    axes.barh(range(len(rows)), means, xerr=sds, tick_label=names)
    axes.set(xlabel=axes.get_ylabel(), ylabel="")
    axes.invert_yaxis()
