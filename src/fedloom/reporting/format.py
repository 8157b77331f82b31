"""Format numbers and names for a person to read."""

import re
from collections.abc import Mapping
from typing import Any

from fedloom.errors import quoted_list
from fedloom.imbalance import is_imbalanced

# A task's headline score is the first of these that it has.
SCORE_TITLES = {
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "perplexity": "perplexity",
    "f1": "span F1",
    "precision": "span precision",
    "recall": "span recall",
    "micro_f1": "micro F1",
    "accuracy": "accuracy",
    "any_entity_recall": "recall of any entity",
    "macro_f1": "macro F1",
    "macro_precision": "macro precision",
    "macro_recall": "macro recall",
    "auroc": "AUROC",
    "auprc": "AUPRC",
}
_SPAN_SCORES = ("f1", "precision", "recall")
_COLUMN_ROLES = {"text": "text", "pair": "second text", "label": "labels", "target": "targets"}
# Control characters, those that change the direction of text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR


def score_names(scores: Mapping[str, Any]) -> list[str]:
    """Return the names of the scores that are worth showing, with the headline first."""
    names = [name for name in SCORE_TITLES if name in scores]
    if has_rare_class(scores):
        names.sort(key=lambda name: name != "macro_f1")
    if "any_entity_recall" in scores:
        return names
    # Where every word is a span of its own, span scores only repeat the accuracy.
    return [name for name in names if name not in _SPAN_SCORES]


def has_rare_class(scores: Mapping[str, Any]) -> bool:
    """Return whether these are a classifier's test scores on imbalanced classes, where accuracy says little."""
    return "confusion" in scores and is_imbalanced(label["rows"] for label in scores["classes"].values())


def format_number(name: str, value: float | None) -> str:
    """Return a value of the named score: as a percentage, unless it is a perplexity. None gives a dash."""
    if value is None:
        return "-"
    if name != "perplexity":
        return f"{value:.1%}"
    if value < 1e6:
        return f"{value:.2f}"
    return f"{value:.1e}"


def format_score(scores: Mapping[str, Any] | None, name: str) -> str:
    """Return one of the scores as text, or a dash if there are no scores."""
    return format_number(name, scores[name] if scores else None)


def points(name: str, change: float) -> float:
    """Return a change in the named score in points, signed so that more is better."""
    if name == "perplexity":
        return -change
    return 100 * change


def headline(scores: Mapping[str, Any], preferred: str = "") -> str:
    """Return the task's main score, or the `preferred` one if it is shown, with its title: "accuracy 85.0%"."""
    names = score_names(scores)
    name = preferred if preferred in names else names[0]
    return f"{SCORE_TITLES[name]} {format_number(name, scores[name])}"


def describe_columns(columns: Mapping[str, Any]) -> str:
    """Return which columns were read as what, or an empty string for a format that has no columns."""
    phrases = []
    for key, role in _COLUMN_ROLES.items():
        names = columns.get(key)
        if isinstance(names, str):
            names = [names]
        if names:
            phrases.append(f"{role} in {quoted_list(names)}")
    return ", ".join(phrases)


def printable(text: str) -> str:
    """Show control characters as escapes, so that a label or a client's name cannot steer the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def format_duration(seconds: float) -> str:
    """Return a duration in seconds, minutes, hours or days."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * _MINUTE:
        return f"{seconds / _MINUTE:.0f} min"
    if seconds < 3 * _DAY:
        return f"{seconds / _HOUR:.1f} h"
    return f"{seconds / _DAY:,.0f} days"


def format_bytes(count: float) -> str:
    """Return a number of bytes in kB, MB or GB."""
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    if count >= 1e6:
        return f"{count / 1e6:.0f} MB"
    return f"{count / 1e3:.0f} kB"


def describe_traffic(traffic: Mapping[str, Any]) -> str:
    """Return the forecast of a site's traffic as the end of a sentence."""
    sent = format_bytes(traffic["bytes_up"])
    received = format_bytes(traffic["bytes_down"])
    duration = format_duration(traffic["hours"] * _HOUR)
    return f"send about {sent} and receive {received}, which takes {duration} at --link {traffic['link']:g} Mbit/s"
