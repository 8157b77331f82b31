"""Expand a table's grids into its rows.

A key of a grid is an axis if its value is a list, or if it names one of the study's `[choices]`. The grid has one row
for each combination of its axes' values.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from typing import Any

from fedloom.config import Config, flag, option_name, validate
from fedloom.config.algorithms import algorithm_info
from fedloom.errors import FedloomError, quoted_list, suggestion
from fedloom.studies.spec import Settings, StudySpec, TableSpec

# The option that a run must set to have each of these metrics.
_REQUIRED_OPTIONS = {"personal": "personalize", "epsilon": "dp", "exposure": "canaries"}


@dataclass(frozen=True)
class GridRow:
    """One row of a table: runs that differ only in their seed, and in the hyperparameters that are searched."""

    labels: dict[str, str]  # by axis
    settings: Settings
    candidates: list[Settings] = field(default_factory=lambda: [{}])  # the points of the search

    def __str__(self) -> str:
        return ", ".join(f"{axis} {label}" for axis, label in self.labels.items()) or "the base"


def format_label(value: object) -> str:
    """Return an option's value as a table shows it."""
    if isinstance(value, list):
        return ", ".join(map(format_label, value))
    if isinstance(value, dict):
        return ", ".join(f"{key} {format_label(item)}" for key, item in value.items()) or "default"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:g}"
    return str(value)


def expand_table(spec: StudySpec, table: TableSpec, overrides: Settings) -> list[GridRow]:
    """Return a table's rows with the overrides applied, and raise if the table asks for something that they lack."""
    grids = [_normalize_keys(grid, spec) for grid in table.grid]
    rows_with_grids = [(row, grid) for grid in grids for row in _expand_grid(spec, grid)]
    rows = [_add_distinguishing_labels(row, rows_with_grids, spec) for row, _ in rows_with_grids]
    _check_overrides(rows, overrides)
    rows = [replace(row, settings=row.settings | overrides) for row in rows]
    for benchmark in table.count:
        for parties, row_count in product(benchmark.parties, benchmark.rows):
            labels = {"parties": f"{parties:,}", "rows": f"{row_count:,}"}
            rows.append(GridRow(labels, {"parties": parties, "rows": row_count}))
    _check_metrics(table, rows)
    _check_plot_axes(table, rows)
    return rows


def _expand_grid(spec: StudySpec, grid: Settings) -> Iterator[GridRow]:
    search = grid.get("search", {})
    if not isinstance(search, dict) or not all(isinstance(values, list) and values for values in search.values()):
        raise FedloomError("`search` takes a list for each option, as in search.lr = [1e-5, 1e-4].")
    search = _normalize_keys(search, spec)
    candidates = _cartesian_product(search)

    options = {key: value for key, value in grid.items() if key != "search"}
    for point in _cartesian_product(_axes(spec, options)):
        layers = [_normalize_keys(spec.base, spec)]
        layers += [_choice_settings(spec, axis, name) for axis, name in point.items() if axis in spec.choices]
        layers.append({key: value for key, value in (options | point).items() if key not in spec.choices})
        settings = _merge_layers(layers)
        if {"seed", "seeds"} & {*settings, *search}:
            raise FedloomError("A study sets each run's seed. Give `seeds` at the top of the file, or --seeds.")
        validate(Config, settings["pooled"], "Under `pooled`: ")
        labels = {axis: format_label(value) for axis, value in point.items()}
        yield GridRow(labels, settings, candidates)


def _axes(spec: StudySpec, options: Settings) -> dict[str, list[Any]]:
    axes = {}
    for key, value in options.items():
        if value == []:
            raise FedloomError(f"The axis {key} is an empty list. Give it values, or leave it out.")
        if isinstance(value, list):
            axes[key] = value
        elif key in spec.choices:
            axes[key] = [value]
    return axes


def _cartesian_product(axes: Mapping[str, list[Any]]) -> list[Settings]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _choice_settings(spec: StudySpec, axis: str, name: object) -> Settings:
    choices = spec.choices[axis]
    if str(name) not in choices:
        hint = suggestion(str(name), choices)
        raise FedloomError(f"{axis} has no choice {name!r}.{hint} It has {quoted_list(choices)}.")
    return _normalize_keys(choices[str(name)], spec)


def _merge_layers(layers: list[Settings]) -> Settings:
    """Merge settings so that later layers win. The options under `pooled` are merged one by one."""
    merged: Settings = {}
    pooled: Settings = {}
    for layer in layers:
        layer_pooled = layer.get("pooled", {})
        if not isinstance(layer_pooled, dict):
            raise FedloomError("`pooled` takes the options of the pooled baseline, as in pooled.lr = 1e-5.")
        merged |= layer
        pooled |= {option_name(key): value for key, value in layer_pooled.items()}
    return merged | {"pooled": pooled}


def _normalize_keys(settings: Mapping[str, Any], spec: StudySpec) -> Settings:
    """Spell each option as its Python name. An axis of choices keeps its dashes."""
    return {key if key in spec.choices else option_name(key): value for key, value in settings.items()}


def _add_distinguishing_labels(row: GridRow, all_rows: list[tuple[GridRow, Settings]], spec: StudySpec) -> GridRow:
    """Label the row with each option that a grid sets, and that differs among the rows with the same choices."""
    peers = [(other, grid) for other, grid in all_rows if _have_same_choices(row, other, spec)]
    labels = dict(row.labels)
    for key, value in row.settings.items():
        is_set_by_grid = any(key in grid for _, grid in peers)
        if is_set_by_grid and any(other.settings.get(key) != value for other, _ in peers):
            labels[key] = format_label(value)
    return replace(row, labels=labels)


def _have_same_choices(row: GridRow, other: GridRow, spec: StudySpec) -> bool:
    shared_axes = spec.choices.keys() & row.labels.keys() & other.labels.keys()
    return all(row.labels[axis] == other.labels[axis] for axis in shared_axes)


def _check_overrides(rows: list[GridRow], overrides: Settings) -> None:
    """Raise if a flag would change what a label says, or would make two different rows the same."""

    def other_settings(row: GridRow) -> Settings:
        return {key: value for key, value in row.settings.items() if key not in overrides}

    for key in overrides:
        is_varied = any(key in row.labels or key in row.candidates[0] for row in rows)
        merges_rows = any(
            first.settings.get(key) != second.settings.get(key) and other_settings(first) == other_settings(second)
            for first, second in combinations(rows, 2)
        )
        if is_varied or merges_rows:
            raise FedloomError(f"The study varies {key}, so {flag(key)} cannot set it. Leave it out.")


def _check_metrics(table: TableSpec, rows: list[GridRow]) -> None:
    """Raise if the table reports a metric that none of its runs will have."""
    run_settings = [row.settings | candidate for row in rows for candidate in row.candidates]
    for metric, option in _REQUIRED_OPTIONS.items():
        if metric in table.report and not any(_enables(settings, option) for settings in run_settings):
            raise FedloomError(
                f"A table reports {metric}, and none of its rows sets `{option}`. Set it, or leave {metric} out."
            )


def _enables(settings: Settings, option: str) -> bool:
    """Return whether a run with these settings has the metrics that come from this option."""
    if option == "personalize" and algorithm_info(str(settings.get("algorithm", "auto"))).is_personal:
        return True
    return settings.get(option) not in (None, 0, "none")


def _check_plot_axes(table: TableSpec, rows: list[GridRow]) -> None:
    axes = list(dict.fromkeys(axis for row in rows for axis in row.labels))
    x_axes = [*axes, "round"] if table.grid else axes
    for key, axis, allowed in (("x", table.x, x_axes), ("panels", table.panels, axes)):
        if axis is not None and axis not in allowed:
            raise FedloomError(
                f"A table's `{key}` is {axis!r}, which is none of its axes. Give {quoted_list(allowed)}."
            )
