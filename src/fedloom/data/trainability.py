"""Explain why nothing can be trained on a dataset."""

import numpy as np

from fedloom.config import DataOptions
from fedloom.corpus import Form
from fedloom.data.dataset import FederatedDataset
from fedloom.data.labels.mismatch import describe_mismatches

_MIN_LABELS: dict[Form, int] = {"label": 2, "words": 2, "labels": 1, "spans": 1}


def why_untrainable(config: DataOptions, dataset: FederatedDataset) -> str | None:
    """Return a message that says why nothing can be trained on this dataset, or None if something can."""
    if dataset.mismatches:
        return describe_mismatches(dataset.form, dataset.mismatches, dataset.label_names, at_sites=False)
    min_labels = _MIN_LABELS.get(dataset.form, 0)
    client_rows = np.arange(sum(len(rows.texts) for rows in dataset.files))
    present_labels = [dataset.label_names[index] for index in np.flatnonzero(dataset.label_counts(client_rows))]
    if len(present_labels) < min_labels:
        return _describe_too_few_labels(config, dataset, present_labels)

    training_rows = dataset.rows_of("train")
    remedy = "Mark more rows as train" if config.split_column else "Add rows, or use --val 0 --test 0"
    if np.count_nonzero(dataset.label_counts(training_rows)) < min_labels:
        subjects = {"spans": "No entity is", "labels": "No label is"}
        subject = subjects.get(dataset.form, "Fewer than two classes are")
        return f"{subject} left to train on once rows are held out. {remedy}."
    if len(training_rows) == 0:
        return f"No row is left to train on once rows are held out. {remedy}."
    return None


def _describe_too_few_labels(config: DataOptions, dataset: FederatedDataset, present_labels: list[str]) -> str:
    where = ", ".join(rows.source for rows in dataset.files)
    if config.limit:
        where = f"the first {config.limit:,} rows of {where}"
    if config.sample:
        where = f"a sample of {config.sample:,} from {where}"

    if config.limit:
        remedy = "Raise --limit, or use --sample"
    elif config.sample:
        remedy = "Raise --sample"
    elif present_labels:
        remedy = "Add rows that have another, or check --label"
    else:
        remedy = "Add rows that have one, or check --label"

    if not present_labels:
        missing = "an entity" if dataset.form == "spans" else "a label"
        return f"In {where}, no row has {missing}, so there is nothing to learn. {remedy}."
    label_column = dataset.files[0].label_column
    subject = f"column {label_column!r} holds" if label_column else "there is"
    return f"In {where}, {subject} only one class, {present_labels[0]!r}, and a classifier needs two. {remedy}."
