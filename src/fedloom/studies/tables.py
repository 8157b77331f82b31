"""A study's results: means over seeds, as JSON, Markdown and CSV."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean, stdev
from typing import Any

from fedloom.reporting.format import TITLES
from fedloom.studies.grid import label_of
from fedloom.studies.metrics import MEASURES, Result, title_of, unit_of
from fedloom.studies.queue import JobQueue, Line, Trial
from fedloom.studies.spec import Table

Tabled = dict[str, Any]  # a table, as study.json holds it


def tabulate(agenda: JobQueue, table: Table, lines: list[Line]) -> Tabled:
    rows = [_row(agenda, table, line) for line in lines]
    axes, figures = (list(dict.fromkeys(key for row in rows for key in row[part])) for part in ("labels", "figures"))
    return {"title": table.title, "axes": axes, "figures": figures, "rows": rows}


def _row(agenda: JobQueue, table: Table, line: Line) -> dict[str, Any]:
    winner = agenda.winner(line)
    trials = [] if winner is None else line.trials[winner]
    done = {trial.job.name: result for trial in trials if (result := agenda.outcome(trial))}
    values: dict[str, list[float | None]] = defaultdict(list)
    for result in done.values():
        for figures in [result.record] if table.count else (MEASURES[name](result) for name in table.report):
            for name, value in figures.items():
                values[name].append(value)
    searched = {} if winner is None else line.row.candidates[winner]
    runs = {} if table.count else done
    return {
        "labels": line.row.labels | {key: label_of(value) for key, value in searched.items()},
        "score": next((result.score for result in runs.values()), None),
        "figures": {name: _spread(own) for name, own in values.items()},
        "curve": _curve(list(runs.values())),
        "curve_score": next((result.curve_score for result in runs.values()), None),
        "runs": list(runs),
        "notes": list(_notes(agenda, table, trials or line.trials[0], list(done.values()))),
    }


def _notes(agenda: JobQueue, table: Table, trials: list[Trial], done: list[Result]) -> Iterator[str]:
    failed, pooled = sum(each.job.name in agenda.failed for each in trials), [each.pooled for each in done]
    counts = Counter({"not run": len(trials) - len(done) - failed, "failed": failed})
    counts["diverged"] = sum(each.summary.get("status") == "diverged" for each in done)
    counts.update(what for each in done if not table.count for what in _oddities(each, table))
    if "gap" in table.report:
        counts["without a baseline"] = sum(not each.get("status") for each in pooled)
        counts["with a baseline that diverged"] = sum(each.get("status") == "diverged" for each in pooled)
    for what in filter(counts.get, counts):
        yield what if counts[what] == len(trials) else f"{counts[what]} of {len(trials)} {what}"


def _oddities(result: Result, table: Table) -> Iterator[str]:
    """Why a run's figures are not those that its labels promise."""
    summary, rounds = result.summary, len(result.summary["rounds"])
    if rounds != result.record.get("rounds", rounds):
        yield "trained further since"
    if summary["status"] == "diverged":
        return
    if not summary["best_round"]:
        yield "best before any round" if rounds > 1 else "without rounds"
    if not summary["test"]:
        yield "without test rows"
    else:
        yield from (
            f"without {TITLES[name]}" for name in table.report if name in TITLES.keys() - summary["test"].keys()
        )


def _spread(values: list[float | None]) -> dict[str, Any]:
    known = [value for value in values if value is not None]
    return {"mean": fmean(known) if known else None, "sd": stdev(known) if len(known) > 1 else None, "values": values}


def _curve(results: list[Result]) -> list[tuple[int, float]]:
    """The mean validation score in each round that every seed was validated in."""
    found: dict[int, list[float]] = defaultdict(list)
    for result in results:
        for each in (each for each in result.summary["rounds"] if each["val"]):
            found[each["round"]].append(each["val"][result.curve_score])
    return [(round, fmean(own)) for round, own in found.items() if len(own) == len(results)]


def method(seeds: list[int]) -> str:
    runtime_factory = (
        f"the mean ± the standard deviation over {len(seeds)} seeds" if len(seeds) > 1 else f"from seed {seeds[0]}"
    )
    return f"Each figure is {runtime_factory}. Scores are on test rows, and shares are in percent."


def titles(table: Tabled) -> dict[str, str]:
    scores = {row["score"] for row in table["rows"]}
    return {name: re.sub("^[a-z]", lambda first: first[0].upper(), title_of(name, scores)) for name in table["figures"]}


def cells(table: Tabled) -> list[list[str]]:
    """As a person reads it, with the titles first."""
    notes = ["; ".join(row["notes"]) for row in table["rows"]]
    found = [[*table["axes"], *titles(table).values(), "Note"]]
    for row, note in zip(table["rows"], notes, strict=True):
        labels = [row["labels"].get(axis, "") for axis in table["axes"]]
        found.append([*labels, *(_cell(row, name) for name in table["figures"]), note])
    return found if any(notes) else [row[:-1] for row in found]


def _cell(row: dict[str, Any], name: str) -> str:
    (factor, spec), runtime_factory = unit_of(name, row["score"]), row["figures"].get(name, {})
    shown = [
        format(factor * runtime_factory[key], "z" + spec)
        for key in ("mean", "sd")
        if runtime_factory.get(key) is not None
    ]
    return " ± ".join(shown) or "-"


def markdown(table: Tabled) -> str:
    head, *rows = [[as_markdown(cell) for cell in row] for row in cells(table)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


def as_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def spreadsheet(table: Tabled) -> list[dict[str, object]]:
    """Unrounded, with scores as fractions of 1."""
    return [
        {axis: row["labels"].get(axis, "") for axis in table["axes"]}
        | {
            f"{name}_{key}": row["figures"].get(name, {}).get(key)
            for name in table["figures"]
            for key in ("mean", "sd")
        }
        | {"score_name": row["score"], "notes": "; ".join(row["notes"])}
        for row in table["rows"]
    ]
