"""Print a run's summary, or an evaluation, as text. Each function takes what --json would print, or a part of it."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedloom.cli.print_inspection import LABEL_MIX, client_columns
from fedloom.cli.tables import MAX_ROWS, Columns, print_columns, print_line, print_paragraph, print_rows
from fedloom.errors import counted
from fedloom.reporting import summary_text
from fedloom.reporting.format import SCORE_TITLES, format_number, format_score, points, score_names
from fedloom.runs.damage import model_damage, results_damage
from fedloom.runs.folder import ENDED, RunFolder

_MAX_VALIDATION_METRICS = 2
_MAX_CONFUSION_LABELS = 6
_MAX_FLAGS = 8


def print_run(run: dict[str, Any]) -> None:
    """Print a run's rounds, its test metrics, its clients, its baselines and what to do next."""
    _print_rounds(run)
    main_metric = "accuracy"
    if run["test"]:
        _print_test_metrics(run["test"], run["labels"])
        main_metric = score_names(run["test"])[0]
    _print_clients(run, main_metric)
    _print_local_baselines(run, main_metric)
    if "personal" in run:
        _print_personal_models(run["personal"])
    _print_flags(run["clients"])
    print_paragraph(run["next_steps"])
    print_paragraph(_conclusion(run))


def print_evaluation(evaluation: dict[str, Any]) -> None:
    """Print the metrics that `evaluate` returned."""
    _print_test_metrics(evaluation["test"], evaluation["labels"])
    print_paragraph(summary_text.shortcomings(evaluation["test"]))


def _print_rounds(run: Mapping[str, Any]) -> None:
    """Print the latest validated rounds, and the last round."""
    all_rounds = run["rounds"]
    rounds = [record for record in all_rounds if record["val"] or record is all_rounds[-1]][-MAX_ROWS:]
    columns: Columns = {
        "Round": [_format_round(record["round"], run["best_round"]) for record in rounds],
        "Training loss": ["-" if record["train_loss"] is None else f"{record['train_loss']:.3f}" for record in rounds],
        "ε": [f"{record['epsilon']:.3g}" if "epsilon" in record else "" for record in rounds],
    }
    first_validation: dict[str, Any] = next((record["val"] for record in rounds if record["val"]), {})
    for metric in score_names(first_validation)[:_MAX_VALIDATION_METRICS]:
        columns[f"Validation {SCORE_TITLES[metric]}"] = [format_score(record["val"], metric) for record in rounds]
    print_columns(columns)


def _print_test_metrics(test: Mapping[str, Any], labels: Sequence[str]) -> None:
    """Print the overall metrics with their intervals, the metrics of each class, and a small confusion matrix."""
    rows = []
    for metric in score_names(test):
        if test[metric] is None:
            continue
        bounds = [format_number(metric, bound) for bound in test["intervals"].get(metric, ())]
        rows.append((_title(metric), format_score(test, metric), " to ".join(bounds)))
    print_rows([f"On {counted(test['rows'], 'test row')}", "Score", "95% interval"], rows)

    _print_class_metrics(test.get("classes", {}))
    if "confusion" in test and len(labels) <= _MAX_CONFUSION_LABELS:
        confusion = [(label, *counts) for label, counts in zip(labels, test["confusion"], strict=True)]
        print_rows(["True \\ predicted", *labels], confusion)


def _print_class_metrics(classes: Mapping[str, Mapping[str, Any]]) -> None:
    title = "Label"
    labels = list(classes)
    if len(labels) > MAX_ROWS:
        title = "Label, weakest first"
        labels.sort(key=lambda label: classes[label]["f1"])
    columns: Columns = {title: labels}
    for count in ("rows", "spans"):
        columns[count.title()] = [classes[label].get(count, "") for label in labels]
    for metric in ("precision", "recall", "f1"):
        columns[metric.title()] = [format_score(classes[label], metric) for label in labels]
    print_columns(columns)


def _print_clients(run: Mapping[str, Any], metric: str) -> None:
    clients = run["clients"]
    columns = client_columns(clients, "train_labels")
    columns[f"{_title(metric)} on own rows"] = [format_score(client["test"], metric) for client in clients]
    columns["Role"] = [_format_role(client["role"]) for client in clients]
    if run["status"] == "running" and run.get("sites"):
        columns["Connected"] = ["yes" if site["connected"] else "no" for site in run["sites"]]
    print_columns(columns, left_aligned=[LABEL_MIX])


def _print_local_baselines(run: Mapping[str, Any], metric: str) -> None:
    """Print how each client scores when it trains alone, and what it gains by joining."""
    baselines = run.get("baselines", {}).get("alone", [])

    def scores(key: str) -> list[str]:
        return [format_score(baseline[key], metric) for baseline in baselines]

    def gains(key: str) -> list[str]:
        return [_format_gain(baseline[key], metric) for baseline in baselines]

    columns: Columns = {"Client": [baseline["name"] for baseline in baselines]}
    if "site" in run:  # a site's report has no test rows but its own
        columns["Alone, on own rows"] = scores("test")
        columns["Gain by joining"] = gains("gain")
    else:
        columns["Alone, on all test rows"] = scores("test")
        columns["Gain by joining"] = gains("gain")
        columns["Alone, on own rows"] = scores("own_test")
        columns["Gain there"] = gains("own_gain")
    print_columns(columns)


def _print_personal_models(personal: Mapping[str, Any]) -> None:
    """Print the shared model's score on each client's test rows, beside that of the client's personal model."""
    if not personal["mean"]["global"]:
        return
    metric = score_names(personal["mean"]["global"])[0]

    def row(name: str, scores: Mapping[str, Any], epochs: object = "") -> list[object]:
        shared_score = format_number(metric, scores["global"][metric])
        personal_score = format_number(metric, scores["personal"][metric])
        return [name, shared_score, personal_score, epochs]

    rows = [row("Mean", personal["mean"]), row("Worst", personal["worst"])]
    rows += [row(client["name"], client, client["passes"]) for client in personal["clients"] if client["global"]]
    print_rows([f"Own test rows: {SCORE_TITLES[metric]}", "Shared model", "Personal model", "Epochs"], rows)


def _print_flags(clients: Sequence[Mapping[str, Any]]) -> None:
    """Print what sets any client apart, with the harmful clients first."""
    flags = [(client["name"], flag) for client in clients for flag in client["flags"]]
    flags.sort(key=lambda named_flag: named_flag[1]["kind"] != "harmful")
    print_paragraph(f"{name} is {flag['kind']}: {flag['reason']}." for name, flag in flags[:_MAX_FLAGS])
    if len(flags) > _MAX_FLAGS:
        print_line(f"... and {len(flags) - _MAX_FLAGS:,} more flags, which --json gives.")


def _conclusion(run: dict[str, Any]) -> list[str]:
    """Return the sentences that end a summary."""
    if run["status"] not in ENDED:
        sentences = [summary_text.unfinished(run)]
        if run["status"] != "running":
            sentences.append(f"To continue: fedloom resume {shlex.quote(run['run'])}")
        return sentences
    return [
        summary_text.effort(run),
        *summary_text.absences(run),
        *summary_text.quality(run),
        *summary_text.privacy(run),
        *summary_text.comparison(run),
        *_how_to_use(RunFolder(Path(run["run"]))),
    ]


def _how_to_use(folder: RunFolder) -> list[str]:
    """Return how to use an ended run's model, or what is wrong with its files."""
    quoted = shlex.quote(str(folder.path))
    damage = results_damage(folder) or model_damage(folder, folder.model)
    if damage is None:
        return [f"Try it: fedloom predict {quoted} 'some text'", f"transformers loads it from {folder.model}"]
    if folder.saved_rounds():
        return [damage.finding, f"To repair the run: fedloom resume {quoted}"]
    return [damage.finding, folder.restore_or_retrain()]


def _title(metric: str) -> str:
    """Return a metric's name with a capital first letter. The rest keeps its case, as in "Macro F1"."""
    name = SCORE_TITLES[metric]
    return name[0].upper() + name[1:]


def _format_round(number: int, best_round: int | None) -> str:
    if number == best_round:
        return f"{number} (best)"
    return str(number)


def _format_role(role: str) -> str:
    if role == "trains":  # the usual role, so that the column is left out if all have it
        return ""
    return role.replace("_", " ")


def _format_gain(gain: Mapping[str, float] | None, metric: str) -> str:
    if not gain:
        return "-"
    return f"{points(metric, gain[metric]):+.1f}"
