"""From a table's grids to its rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from typing import Any

from fedloom.config import Config, flag, option_name, validate
from fedloom.config.algorithms import algorithm_info
from fedloom.errors import FedloomError, quoted_list, suggestion
from fedloom.studies.spec import Settings, StudySpec, Table

_NEEDS = {"personal": "personalize", "epsilon": "dp", "exposure": "canaries"}  # the option that a figure comes from


@dataclass(frozen=True)
class Row:
    """Runs that differ only in their seed, and in what is searched for."""

    labels: dict[str, str]  # by axis
    settings: Settings
    candidates: list[Settings] = field(default_factory=lambda: [{}])

    def __str__(self) -> str:
        return ", ".join(f"{axis} {label}" for axis, label in self.labels.items()) or "the base"


def label_of(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(label_of, value))
    if isinstance(value, dict):
        return ", ".join(f"{key} {label_of(each)}" for key, each in value.items()) or "default"
    return (
        ("yes" if value else "no") if isinstance(value, bool) else f"{value:g}" if type(value) is float else f"{value}"
    )


def rows_of(design: StudySpec, table: Table, overrides: Settings) -> list[Row]:
    grids = [_spelt(grid, design) for grid in table.grid]
    rows = _told_apart([(row, grid) for grid in grids for row in _expand(design, dict(grid))], design)
    rows = _overridden(rows, overrides)
    for count in table.count:
        sizes = ({"parties": parties, "rows": each} for parties, each in product(count.parties, count.rows))
        rows += [Row({key: f"{number:,}" for key, number in size.items()}, size) for size in sizes]
    for name, key in _NEEDS.items():
        tried = (row.settings | candidate for row in rows for candidate in row.candidates)
        if name in table.report and not any(_gives(each, key) for each in tried):
            raise FedloomError(
                f"A table reports {name}, and none of its rows sets `{key}`. Set it, or leave {name} out."
            )
    axes = list(dict.fromkeys(axis for row in rows for axis in row.labels))
    for key, axis, allowed in (("x", table.x, [*axes, *["round"] * bool(table.grid)]), ("panels", table.panels, axes)):
        if axis not in (None, *allowed):
            raise FedloomError(
                f"A table's `{key}` is {axis!r}, which is none of its axes. Give {quoted_list(allowed)}."
            )
    return rows


def _told_apart(rows: list[tuple[Row, Settings]], design: StudySpec) -> list[Row]:
    """Each row comes with its grid. An option in which grids differ becomes a label, unless their choices do too."""

    def is_alike(row: Row, other: Row) -> bool:
        shared = design.choices.keys() & row.labels.keys() & other.labels.keys()
        return all(row.labels[axis] == other.labels[axis] for axis in shared)

    def labelled(row: Row) -> Row:
        alike = [(other.settings, grid) for other, grid in rows if is_alike(row, other)]
        stated = (key for key in row.settings if any(key in grid for _, grid in alike))
        differing = (key for key in stated if any(own.get(key) != row.settings[key] for own, _ in alike))
        return replace(row, labels=row.labels | {key: label_of(row.settings[key]) for key in differing})

    return [labelled(row) for row, _ in rows]


def _overridden(rows: list[Row], overrides: Settings) -> list[Row]:
    """A flag may not change what a label says, or all that tells two rows apart."""
    for key in overrides:
        rest = [{name: value for name, value in row.settings.items() if name not in overrides} for row in rows]
        pairs = combinations(zip(rows, rest, strict=True), 2)
        is_all = any(ours == theirs and a.settings.get(key) != b.settings.get(key) for (a, ours), (b, theirs) in pairs)
        if is_all or any(key in row.labels or key in row.candidates[0] for row in rows):
            raise FedloomError(f"The study varies {key}, so {flag(key)} cannot set it. Leave it out.")
    return [replace(row, settings=row.settings | overrides) for row in rows]


def _expand(design: StudySpec, grid: Settings) -> Iterator[Row]:
    search = grid.pop("search", {})
    if not isinstance(search, dict) or not all(isinstance(each, list) and each for each in search.values()):
        raise FedloomError("`search` takes a list for each option, as in search.lr = [1e-5, 1e-4].")
    search = _spelt(search, design)
    axes = {key: value for key, value in grid.items() if isinstance(value, list) or key in design.choices}
    for key in (key for key, values in axes.items() if values == []):
        raise FedloomError(f"The axis {key} is an empty list. Give it values, or leave it out.")
    candidates = [dict(zip(search, values, strict=True)) for values in product(*search.values())]
    for values in product(*map(_listed, axes.values())):
        chosen = dict(zip(axes, values, strict=True))
        bundles = [_choice(design, key, value) for key, value in chosen.items() if key in design.choices]
        own = {key: value for key, value in (grid | chosen).items() if key not in design.choices}
        settings = _merged([_spelt(design.base, design), *bundles, own])
        if {"seed", "seeds"} & {*settings, *search}:
            raise FedloomError("A study sets each run's seed. Give `seeds` at the top of the file, or --seeds.")
        validate(Config, settings["pooled"], "Under `pooled`: ")
        yield Row({key: label_of(value) for key, value in chosen.items()}, settings, candidates)


def _choice(design: StudySpec, axis: str, name: object) -> Settings:
    if (found := design.choices[axis].get(str(name))) is None:
        known = design.choices[axis]
        raise FedloomError(f"{axis} has no choice {name!r}.{suggestion(str(name), known)} It has {quoted_list(known)}.")
    return _spelt(found, design)


def _merged(layers: list[Settings]) -> Settings:
    pooled = [layer.get("pooled", {}) for layer in layers]
    if not all(isinstance(each, dict) for each in pooled):
        raise FedloomError("`pooled` takes the options of the pooled baseline, as in pooled.lr = 1e-5.")
    whole = {key: value for layer in layers for key, value in layer.items()}
    return whole | {"pooled": {option_name(key): value for each in pooled for key, value in each.items()}}


def _spelt(settings: Mapping[str, Any], design: StudySpec) -> Settings:
    """An axis of choices keeps its dashes."""
    return {key if key in design.choices else option_name(key): value for key, value in settings.items()}


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _gives(settings: Settings, option: str) -> bool:
    """Return whether a run with these settings has the figures that come from this option."""
    if option == "personalize" and algorithm_info(str(settings.get("algorithm", "auto"))).is_personal:
        return True
    return settings.get(option) not in (None, 0, "none")
