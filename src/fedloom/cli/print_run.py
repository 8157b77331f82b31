"""Results for people. Each function takes the object that --json would print."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedloom.cli import print_analysis
from fedloom.cli.tables import MOST_ROWS, grid, paragraph, say, table
from fedloom.errors import counted
from fedloom.reporting import summary_text
from fedloom.reporting.format import TITLES, format_number, format_score, points, roles, score_names
from fedloom.runs.damage import model_damage, results_damage
from fedloom.runs.folder import ENDED, RunFolder

_LABEL_MIX = "Label mix"
_CLUSTER_MIX = "Cluster mix"


def _title(name: str) -> str:
    return TITLES[name][0].upper() + TITLES[name][1:]


def _mix(labels: Mapping[str, int]) -> str:
    commonest = sorted((name for name in labels if labels[name]), key=lambda name: -labels[name])
    shares = [f"{name} {labels[name] / sum(labels.values()):.0%}" for name in commonest[:3]]
    return ", ".join(shares + ([f"{len(commonest) - 3} more"] if len(commonest) > 3 else []))


def _scores(test: Mapping[str, Any], labels: Sequence[str]) -> None:
    bounds, names = test["intervals"], [name for name in score_names(test) if test[name] is not None]
    rows = [
        (_title(n), format_score(test, n), " to ".join(format_number(n, end) for end in bounds.get(n, ())))
        for n in names
    ]
    grid([f"On {counted(test['rows'], 'test row')}", "Score", "95% interval"], rows)
    classes = dict(test.get("classes", {}))
    if len(classes) > MOST_ROWS:
        classes = dict(sorted(classes.items(), key=lambda entry: entry[1]["f1"]))
    columns: dict[str, Sequence[object]] = {"Label" + ", weakest first" * (len(classes) > MOST_ROWS): list(classes)}
    columns |= {key.title(): [each.get(key, "") for each in classes.values()] for key in ("rows", "spans")}
    table(
        columns
        | {key.title(): [format_score(each, key) for each in classes.values()] for key in ("precision", "recall", "f1")}
    )
    if "confusion" in test and len(labels) <= 6:
        grid(
            ["True \\ predicted", *labels], [(name, *row) for name, row in zip(labels, test["confusion"], strict=True)]
        )


def print_evaluation(result: dict[str, Any]) -> None:
    _scores(result["test"], result["labels"])


def print_inspection(found: dict[str, Any]) -> None:
    for source in found["sources"]:
        how = ", ".join(
            f"{key.replace('_', ' ')} {source[key]!r}"
            for key in ("encoding", "separator", "sheet", "header_row")
            if key in source
        )
        say(
            f"{source['source']}: {counted(source['rows'], 'row')} of {source['format']}"
            + (f" ({how})." if how else ".")
        )
        if columns := roles(source):
            say(f"  {columns[0].upper()}{columns[1:]}.")
    splits, words, tokens, repeats = (found[key] for key in ("splits", "words", "tokens", "repeats"))
    say(f"Task: {found['task']}. Rows by split: {', '.join(f'{name} {rows:,}' for name, rows in splits.items())}.")
    say(f"Words in a text: median {words['median']:,}, 95% within {words['p95']:,}, longest {words['max']:,}.")
    if tokens:
        cut = f"{counted(tokens['truncated_rows'], 'text')} would be cut at --max-length {tokens['max_length']}"
        say(f"Tokens: median {tokens['median']:,}, 95% within {tokens['p95']:,}, longest {tokens['max']:,}; {cut}.")
    say(
        f"Repeats: {counted(repeats['rows'], 'row')}. Texts with several labels: "
        f"{repeats['texts_with_several_labels']:,}. Texts in several clients: {repeats['texts_in_several_clients']:,}."
    )
    labels, clients = sorted(found["labels"].items(), key=lambda entry: -entry[1]), found["clients"]
    unit = found["form"].title() if found["task"] == "tag" else "Rows"
    whole = found["rows"] if unit == "Rows" else max(sum(found["labels"].values()), 1)
    grid(["Label", unit, "Share"], [(name, count, f"{count / whole:.1%}") for name, count in labels])
    mixes = [{str(at): rows for at, rows in enumerate(each.get("clusters", ()), 1)} for each in clients]
    table(_roster(clients, "labels") | {_CLUSTER_MIX: list(map(_mix, mixes))}, left_aligned=[_LABEL_MIX, _CLUSTER_MIX])
    skew = f"Label skew: {found['label_skew']:.2f}, where 0 is a fair deal and near 1 no label is shared."
    paragraph([skew] * bool(labels) + found["notes"])


def _roster(clients: Sequence[Mapping[str, Any]], labels: str) -> dict[str, Sequence[object]]:
    named = {"Client": [each["name"] for each in clients], "Rows": [each["rows"] for each in clients]}
    return named | {_LABEL_MIX: [_mix(each[labels]) for each in clients]}


def print_run(run: dict[str, Any]) -> None:
    rounds, clients, test = run["rounds"], run["clients"], run["test"]
    checked = [each for each in rounds if each["val"] or each is rounds[-1]][-MOST_ROWS:]
    names = score_names(next((each["val"] for each in checked if each["val"]), {}))[:2]
    table(
        {
            "Round": [f"{each['round']}{' (best)' * (each['round'] == run['best_round'])}" for each in checked],
            "Training loss": ["-" if each["train_loss"] is None else f"{each['train_loss']:.3f}" for each in checked],
        }
        | {"ε": [f"{each['epsilon']:.3g}" if "epsilon" in each else "" for each in checked]}
        | {f"Validation {TITLES[name]}": [format_score(each["val"], name) for each in checked] for name in names}
    )
    if test:
        _scores(test, run["labels"])
    name = score_names(test)[0] if test else "accuracy"
    own = {f"{_title(name)} on own rows": [format_score(each["test"], name) for each in clients]}
    role = {"Role": [each["role"].replace("_", " ") * (each["role"] != "trains") for each in clients]}
    sites = run.get("sites", ()) if run["status"] == "running" else ()
    links = {"Connected": ["yes" if each["connected"] else "no" for each in sites]} if sites else {}
    table(_roster(clients, "train_labels") | own | role | links, left_aligned=[_LABEL_MIX])
    alone = run.get("baselines", {}).get("alone", [])
    columns = {"Client": [each["name"] for each in alone]}
    views = [("", "all test rows", "Gain by joining"), ("own_", "own rows", "Gain there")]
    for key, rows, gain in [("", "own rows", "Gain by joining")] if "site" in run else views:
        columns[f"Alone, on {rows}"] = [format_score(each[f"{key}test"], name) for each in alone]
        changes = (each[f"{key}gain"] for each in alone)
        columns[gain] = [f"{points(name, change[name]):+.1f}" if change else "-" for change in changes]
    table(columns)
    if "personal" in run:
        print_analysis.print_personal(run["personal"])
    print_analysis.print_flags(run)
    paragraph(_verdict(run))


def _verdict(run: dict[str, Any]) -> Iterable[str]:
    folder = shlex.quote(run["run"])
    if run["status"] not in ENDED:
        return [summary_text.unfinished(run)] + [f"To go on: fedloom resume {folder}"] * (run["status"] != "running")
    said = [
        summary_text.effort(run),
        *summary_text.absences(run),
        *summary_text.quality(run),
        *summary_text.privacy(run),
    ]
    return [*said, *summary_text.comparison(run), *_uses(RunFolder(Path(run["run"])))]


def _uses(folder: RunFolder) -> list[str]:
    """Return how to use an ended run's model, or what is wrong with its files."""
    quoted = shlex.quote(str(folder.path))
    damage = results_damage(folder) or model_damage(folder, folder.model)
    if damage is None:
        return [f"Try it: fedloom predict {quoted} 'some text'", f"transformers loads it from {folder.model}"]
    if folder.saved_rounds():
        return [damage.finding, f"To repair the run: fedloom resume {quoted}"]
    return [damage.finding, folder.restore_or_retrain()]
