"""Gather all that the page draws of a run without its rows or its model."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from fedloom.analysis.client_stats import UPDATE_FIGURES
from fedloom.analysis.lineage import total_cost
from fedloom.analysis.summary import summarize
from fedloom.config import Config
from fedloom.errors import quoted_list
from fedloom.reporting import summary_text
from fedloom.reporting.format import SCORE_TITLES, headline, score_names
from fedloom.runs.folder import ENDED, RunFolder
from fedloom.web.form.values import FormValues, form_values_of, train_arguments
from fedloom.web.views.arrays import encode_array
from fedloom.web.views.withheld import quotable_splits, server_view, withheld_reasons

_Record = Mapping[str, Any]


def overview(folder: RunFolder) -> dict[str, Any]:
    """Return the run's summary, with its settings, its clients' curves and the sentences that describe it."""
    summary = summarize(folder)
    manifest = folder.manifest()
    config = folder.config()
    rounds = folder.rounds()
    analysis = folder.analysis()
    form_values = form_values_of(folder)
    validated_rounds = [record for record in rounds if record["val"]]
    val_score_names = score_names(validated_rounds[-1]["val"]) if validated_rounds else []
    test_scores = summary["test"] or {}
    client_names = [client["name"] for client in summary["clients"]]
    return summary | {
        "form": manifest["form"],
        "tags": manifest.get("tags"),
        "planned_rounds": config.rounds,
        "has_model": folder.model.exists() or folder.checkpoints.exists(),
        "titles": SCORE_TITLES,
        "val_scores": val_score_names,
        "test_scores": [name for name in score_names(test_scores) if test_scores[name] is not None],
        "series": _client_series(client_names, rounds, val_score_names),
        "words": _sentences(summary, analysis) | {"curves": _old_head_sentences(config, rounds)},
        "withheld": withheld_reasons(folder),
        "server_view": server_view(folder),
        "quotable_splits": _quotable_splits(config, summary["clients"]),
        "total": total_cost(summary),
        "analysis": analysis,
        "settings": config.model_dump(exclude_none=True),
        "values": form_values,
        "has_pair": bool(manifest["sources"][0].get("pair")),
        "command": _command_line(manifest, form_values),
    }


def _quotable_splits(config: Config, clients: Sequence[_Record]) -> list[str]:
    """Return the splits that have rows which the page may show."""
    splits = []
    for split in quotable_splits(config):
        is_file = isinstance(getattr(config, split, None), str)
        if is_file or any(client[f"{split}_rows"] for client in clients):
            splits.append(split)
    return splits


def _command_line(manifest: _Record, form_values: FormValues) -> str:
    served = manifest.get("served")
    command = ["serve", served["kit"]] if served else ["train"]
    return shlex.join(["fedloom", *command, *train_arguments(form_values)])


def _client_series(clients: Sequence[str], rounds: Sequence[_Record], val_score_names: list[str]) -> dict[str, str]:
    """Return an array of shape (rounds, clients) for each figure. Scores have a row only for a validated round."""
    update_columns = _columns(_client_records(clients, rounds), UPDATE_FIGURES)
    series = dict(zip(UPDATE_FIGURES, update_columns, strict=True))
    if val_score_names:
        validated_rounds = [record for record in rounds if record["val"]]
        val_records = (record.get("val") or {} for record in _client_records(clients, validated_rounds))
        series["val_loss"], series["val_score"] = _columns(val_records, ("loss", val_score_names[0]))
    return {key: encode_array(values) for key, values in series.items()}


def _client_records(clients: Sequence[str], rounds: Sequence[_Record]) -> Iterator[_Record]:
    return (record["clients"].get(client, {}) for record in rounds for client in clients)


def _columns(records: Iterator[_Record], keys: Sequence[str]) -> np.ndarray:
    """Return an array of shape (keys, records) within the range of fp32, with NaN for a record that lacks the keys."""
    get_values = itemgetter(*keys)
    missing = [None] * len(keys)
    values: list[float | None] = []
    for record in records:
        values.extend(get_values(record) if keys[-1] in record else missing)
    return np.array(values, float).reshape(-1, len(keys)).T.clip(max=np.finfo(np.float32).max)


def _sentences(summary: _Record, analysis: _Record) -> dict[str, list[str]]:
    return {
        "quality": _quality_sentences(summary),
        "cost": [*summary_text.comparison(summary), summary_text.effort(summary)],
        "absences": list(summary_text.absences(summary)),
        "privacy": list(summary_text.privacy(summary)),
        "slope": list(summary_text.slope(analysis["slope"])) if "slope" in analysis else [],
    }


def _quality_sentences(summary: _Record) -> list[str]:
    if summary["status"] == "diverged":
        return [*summary_text.quality(summary), *summary["next_steps"]]
    if summary["status"] in ENDED:
        return list(summary_text.quality(summary))
    sentences = [summary_text.unfinished(summary)]
    for record in summary["rounds"]:
        if record["round"] == summary["best_round"] and record["val"]:
            score = headline(record["val"])
            sentences.append(f"The best so far is round {record['round']}, with a validation {score}.")
    return sentences


def _old_head_sentences(config: Config, rounds: Sequence[_Record]) -> list[str]:
    """Return which validations did without a new closed-form head, since the curve can dip there."""
    if not config.solves_head or config.dp != "none":
        return []
    old_head_rounds = [record["round"] for record in rounds if record["val"] and not record["head"]]
    if not old_head_rounds:
        return []
    noun = "round" if len(old_head_rounds) == 1 else "rounds"
    return [f"In {noun} {quoted_list(old_head_rounds)} the head was not solved again, which can lower the score."]
