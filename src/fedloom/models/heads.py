"""What a task asks of a model's head, and what becomes of a trained head that the model comes with."""

from dataclasses import dataclass
from typing import Any, Literal

from fedloom.config import Config
from fedloom.errors import quoted_list


@dataclass(frozen=True)
class Head:
    """What a task asks of a model."""

    kind: Literal["sequence", "token", "causal", "seq2seq"]
    labels: tuple[str, ...] = ()  # of a new head's outputs
    is_multi_label: bool = False


def trained_labels(settings: Any) -> list[str]:
    """Return the labels of the classifier or tagger that a model's config describes, or none for any other model."""
    suffixes = ("ForSequenceClassification", "ForTokenClassification")
    if not any(name.endswith(suffixes) for name in settings.architectures or ()):
        return []
    return [str(label) for _, label in sorted(settings.id2label.items())]


def matching_rows(settings: Any, head: Head) -> list[int] | None:
    """Return the row of the model's last layer for each of the task's labels, or None if their labels differ.

    Order does not matter, nor does letter case. transformers calls labels that have no name LABEL_0, LABEL_1 and so
    on, and those match 0, 1 and so on.
    """
    stored = trained_labels(settings)
    if not stored or len(stored) != len(head.labels):
        return None
    for spelling in (str, _loosely):
        rows = {spelling(label): row for row, label in enumerate(stored)}
        wanted = [spelling(label) for label in head.labels]
        if sorted(rows) == sorted(wanted):
            return [rows[label] for label in wanted]
    return None


def _loosely(label: str) -> str:
    return label.casefold().removeprefix("label_")


def describe_trained_head(settings: Any, head: Head, config: Config) -> list[str]:
    """Return a note on what the run does with the trained head that its model comes with, if there is one."""
    stored = trained_labels(settings)
    if not stored or not head.labels or config.scratch or config.fork:
        return []
    if matching_rows(settings, head) is None:
        return [f"The model's trained head is for other labels, {quoted_list(stored)}, so the run makes a new one."]
    if config.solves_head:
        return [
            "The model's trained head is replaced by one that is solved from these rows. "
            "--head-init random starts from the trained one."
        ]
    if config.new_head:
        return ["The model's trained head is replaced by random weights, as --new-head asks."]
    return ["The model has a trained head for these labels, and the run starts from it. --new-head discards it."]
