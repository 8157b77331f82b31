"""A table as a picture: lines over one of its axes, validation curves, or else bars."""

import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedloom.config import option_name
from fedloom.reporting.format import printable
from fedloom.studies.metrics import title_of, unit_of
from fedloom.studies.spec import Table
from fedloom.studies.tables import Tabled, titles

Rows = list[dict[str, Any]]
# Text stays text, for a browser to set: a $ starts no formula, and no font of ours need have the letters.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "fedloom", "font.size": 9, "text.parse_math": False}
_MARKERS = "osD^v<>PX"
_MOST_FIGURES = 3


def drawable(table: Tabled) -> list[str]:
    """The figures that some row has. Those that only explain the others are left out."""
    known = {name for row in table["rows"] for name, each in row["figures"].items() if each["mean"] is not None}
    names = [name for name in table["figures"] if name in known]
    return [name for name in names if name not in ("pooled", "clients")] or names


def draw(table: Tabled, design: Table, path: Path) -> None:
    panels: dict[str, Rows] = defaultdict(list)
    for row in (row for row in table["rows"] if row["figures"]):
        panels[_name(row, [design.panels] if design.panels else [])].append(row)
    drawn = drawable(table)[: 1 if design.x == "round" else _MOST_FIGURES]
    # What a search chose may differ along a line.
    searched = {option_name(key) for grid in design.grid for key in grid.get("search", ())}
    searched -= {option_name(key) for grid in design.grid for key in grid}
    others = [axis for axis in table["axes"] if axis not in (design.x, design.panels, *searched)]
    height = 3 if design.x else 1 + 0.25 * max(map(len, panels.values()))
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")
        figure = Figure((3.5 + 3.6 * len(drawn), height * len(panels)), layout="constrained")
        for (panel, rows), line in zip(
            panels.items(), figure.subplots(len(panels), len(drawn), squeeze=False), strict=True
        ):
            varied = [axis for axis in others if len({row["labels"].get(axis) for row in rows}) > 1]
            names = [_name(row, varied) or "the base" * bool(varied) for row in rows]
            for name, axes in zip(drawn, line, strict=True):
                axes.set(title=panel, ylabel=titles(table | {"rows": rows})[name], axisbelow=True)
                axes.grid(alpha=0.3)
                if design.x == "round":
                    _curves(axes, rows, names)
                elif design.x:
                    _lines(axes, rows, names, name, design.x)
                else:
                    _bars(axes, rows, names if axes is line[0] else [""] * len(rows), name)
            handles, labels = line[0].get_legend_handles_labels()
            if labels:
                line[-1].legend(handles, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})


def _name(row: dict[str, Any], axes: list[str]) -> str:
    """A choice's name speaks for itself, and an option's value does not."""
    labels = ((axis, row["labels"][axis]) for axis in axes if axis in row["labels"])
    return printable(", ".join(f"{axis} {label}" if axis.islower() else label for axis, label in labels))


def _point(row: dict[str, Any], name: str) -> tuple[float, float]:
    factor, runtime_factory = unit_of(name, row["score"])[0], row["figures"][name]
    return float("nan") if runtime_factory["mean"] is None else factor * runtime_factory["mean"], factor * (
        runtime_factory["sd"] or 0
    )


def _lines(axes: Axes, rows: Rows, names: list[str], figure: str, x: str) -> None:
    ticks = list(dict.fromkeys(row["labels"][x] for row in rows if x in row["labels"]))
    with suppress(ValueError):  # names stay in the file's order
        ticks = sorted(ticks, key=lambda tick: float(tick.replace(",", "")))
    series: dict[tuple[str, bool], Rows] = defaultdict(list)
    for row, name in zip(rows, names, strict=True):
        series[name, x in row["labels"]].append(row)
    for at, ((name, has_x), own) in enumerate(series.items()):
        if not has_x and (name, True) in series:
            name = f"{name}, " * bool(name) + f"default {printable(x)}"
        style: dict[str, Any] = {"color": f"C{at}", "label": name}
        if has_x:
            points = sorted((ticks.index(row["labels"][x]), *_point(row, figure)) for row in own)
            places, means, spreads = zip(*points, strict=True)
            axes.errorbar(places, means, spreads, marker=_MARKERS[at % len(_MARKERS)], markersize=4, capsize=2, **style)
        else:
            axes.axhline(_point(own[0], figure)[0], linestyle="--", **style)
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if sum(map(len, ticks)) > 35 else {}
    axes.set_xticks(range(len(ticks)), map(printable, ticks), **slant)
    axes.set_xlabel(printable(x))


def _curves(axes: Axes, rows: Rows, names: list[str]) -> None:
    for at, (row, name) in enumerate(zip(rows, names, strict=True)):
        factor = unit_of("score", row["curve_score"])[0]
        points = [round for round, _ in row["curve"]], [factor * score for _, score in row["curve"]]
        axes.plot(*points, marker=_MARKERS[at % len(_MARKERS)], markersize=3, label=name)
    axes.set(xlabel="Round", ylabel=f"Validation {title_of('score', {row['curve_score'] for row in rows})}")
    axes.locator_params("x", integer=True, min_n_ticks=1)


def _bars(axes: Axes, rows: Rows, names: list[str], figure: str) -> None:
    means, spreads = zip(*(_point(row, figure) for row in rows), strict=True)
    axes.barh(range(len(rows)), means, xerr=spreads, tick_label=names)
    axes.set(xlabel=axes.get_ylabel(), ylabel="")
    axes.invert_yaxis()
