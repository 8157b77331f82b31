"""Describe how the data is read and partitioned, as far as that needs no model."""

from collections import Counter
from itertools import islice
from typing import Any

import numpy as np

from fedloom.algorithms.label_skew import label_skew
from fedloom.config import SPLITS, Config
from fedloom.data.dataset import FederatedDataset
from fedloom.data.partition.splits import count_words, text_key
from fedloom.data.trainability import why_untrainable
from fedloom.simulation.inputs import data_warnings, near_copies_in, near_copy_warnings, source_records

_QUANTILES = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}


def describe_dataset(config: Config, dataset: FederatedDataset) -> dict[str, Any]:
    """Return all of `fedloom inspect --json` that needs no tokenizer."""
    row_count = client_row_count(dataset)
    notes = [note for rows in dataset.all_files for note in rows.notes]
    notes += data_warnings(config, dataset, dataset)
    near_copies = near_copies_in(config, dataset)
    notes += near_copy_warnings(near_copies, dataset)
    problem = why_untrainable(config, dataset)
    if problem:
        notes.append(problem)
    skipped: Counter[str] = Counter()
    for rows in dataset.files:
        skipped += Counter(rows.skipped)
    word_counts = np.fromiter(map(count_words, dataset.texts[:row_count]), np.int64)
    training_labels = np.array([dataset.label_counts(splits["train"]).tolist() for splits in dataset.clients.values()])
    return {
        "task": dataset.task,
        "form": dataset.form,
        "rows": row_count,
        "labels": _label_mix(dataset, np.arange(row_count)),
        "skipped": dict(skipped),
        "sources": source_records(dataset),
        "splits": {split: len(dataset.rows_of(split)) for split in SPLITS},
        "words": length_quantiles(word_counts),
        "repeats": _count_repeats(dataset),
        "near_copies": near_copies,
        "clients": [_describe_client(dataset, name) for name in dataset.clients],
        "label_skew": label_skew(training_labels),
        "left_out": dataset.left_out,
        "notes": notes,
    }


def client_row_count(dataset: FederatedDataset) -> int:
    """Return the number of rows in the training files, which come before the server's own."""
    return sum(len(rows.texts) for rows in dataset.files)


def _label_mix(dataset: FederatedDataset, rows: np.ndarray) -> dict[str, int]:
    return dict(zip(dataset.label_names, dataset.label_counts(rows).tolist(), strict=True))


def _describe_client(dataset: FederatedDataset, name: str) -> dict[str, Any]:
    splits = dataset.clients[name]
    all_rows = np.concatenate(list(splits.values()))
    description: dict[str, Any] = {"name": name, "rows": len(all_rows)}
    for split, rows in splits.items():
        description[f"{split}_rows"] = len(rows)
    description["labels"] = _label_mix(dataset, all_rows)
    clusters = dataset.assignment.clusters
    if clusters is not None:
        description["clusters"] = np.bincount(clusters[all_rows], minlength=clusters.max() + 1).tolist()
    return description


def length_quantiles(lengths: np.ndarray) -> dict[str, int]:
    """Return the least, the median, the 95th percentile and the greatest of these lengths."""
    values = np.quantile(lengths, list(_QUANTILES.values()), method="inverted_cdf")
    return dict(zip(_QUANTILES, values.tolist(), strict=True))


def _count_repeats(dataset: FederatedDataset) -> dict[str, int]:
    """Count the rows that repeat an earlier text, the texts with several labels, and those at several clients."""
    row_count = client_row_count(dataset)
    whole_texts = iter(dataset.texts)
    if dataset.corpus.pairs:
        whole_texts = map("\0".join, zip(dataset.texts, dataset.corpus.pairs, strict=True))
    id_by_text: dict[str, int] = {}
    text_ids = np.empty(row_count, np.int64)
    for row, text in enumerate(islice(whole_texts, row_count)):
        text_ids[row] = id_by_text.setdefault(text_key(text), len(id_by_text))

    label_count = int(dataset.labels.max()) + 1
    text_label_pairs = np.unique(text_ids * label_count + dataset.labels[:row_count])
    labels_per_text = np.bincount(text_label_pairs // label_count)

    ids_by_client = []
    for splits in dataset.clients.values():
        rows = np.concatenate(list(splits.values()))
        ids_by_client.append(np.unique(text_ids[rows]))
    clients_per_text = np.bincount(np.concatenate(ids_by_client))
    return {
        "rows": row_count - len(id_by_text),
        "texts_with_several_labels": int((labels_per_text > 1).sum()),
        "texts_in_several_clients": int((clients_per_text > 1).sum()),
    }
