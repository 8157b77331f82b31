"""Numbers and names as a person reads them."""

import re
from collections.abc import Mapping
from typing import Any

from fedloom.errors import quoted_list

# A task's headline score is the first of these that it has.
TITLES = {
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


def score_names(scores: Mapping[str, Any]) -> list[str]:
    """The headline first. Where every word is a span of its own, span scores only repeat the accuracy."""
    repeats = () if "any_entity_recall" in scores else ("f1", "precision", "recall")
    return [name for name in TITLES if name in scores and name not in repeats]


def format_number(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if name != "perplexity" else f"{value:.2f}" if value < 1e6 else f"{value:.1e}"


def format_score(scores: Mapping[str, Any] | None, name: str) -> str:
    return format_number(name, scores[name] if scores else None)


def points(name: str, change: float) -> float:
    """A change in a score, such that more is better."""
    return -change if name == "perplexity" else 100 * change


def headline(scores: Mapping[str, Any]) -> str:
    name = score_names(scores)[0]
    return f"{TITLES[name]} {format_number(name, scores[name])}"


def roles(columns: Mapping[str, Any]) -> str:
    """Which columns were read as what; nothing for a format that has none."""
    named = {"text": "text", "pair": "second text", "label": "labels", "target": "targets"}
    found = {role: [value] if isinstance(value := columns.get(key), str) else value for key, role in named.items()}
    return ", ".join(f"{role} in {quoted_list(names)}" for role, names in found.items() if names)


def printable(text: str) -> str:
    """Show control characters as escapes, so that a label or a client's name cannot steer the terminal."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 72 * 3600 else f"{seconds / 86400:,.0f} days"


def format_bytes(count: float) -> str:
    """A number of bytes."""
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"
