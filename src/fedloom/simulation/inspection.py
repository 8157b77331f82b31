"""Describe how the data is read and partitioned, without loading a model's weights."""

import os
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.algorithms.label_skew import label_skew
from fedloom.config import SPLITS, Config
from fedloom.data.dataset import FederatedDataset
from fedloom.data.partition import assignment
from fedloom.data.partition.splits import count_words, text_key
from fedloom.data.trainability import why_untrainable
from fedloom.errors import FedloomError
from fedloom.runs.files import wrap_io_errors, write_json
from fedloom.simulation.inputs import Inputs, data_warnings, near_copies_in, near_copy_warnings, source_records

_QUANTILES = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}


def inspect_inputs(inputs: Inputs, partition_path: Path | None) -> dict[str, Any]:
    """Read the data, and return its description with its lengths in tokens. Save the partition if a path is given."""
    config, dataset = inputs.load_dataset()
    if partition_path is not None:
        _save_partition(partition_path, config, dataset)
    description = describe_dataset(config, dataset)
    needs_tokens = bool(inputs.config.model or config.max_length)
    description["tokens"], token_notes = _describe_tokens(config, dataset, needs_tokens)
    description["notes"] += token_notes
    return description


def describe_dataset(config: Config, dataset: FederatedDataset) -> dict[str, Any]:
    """Return all of `fedloom inspect --json` that needs no tokenizer."""
    row_count = _client_row_count(dataset)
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
        "words": _quantiles(word_counts),
        "repeats": _count_repeats(dataset),
        "near_copies": near_copies,
        "clients": [_describe_client(dataset, name) for name in dataset.clients],
        "label_skew": label_skew(training_labels),
        "left_out": dataset.left_out,
        "notes": notes,
    }


def _client_row_count(dataset: FederatedDataset) -> int:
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


def _quantiles(lengths: np.ndarray) -> dict[str, int]:
    values = np.quantile(lengths, list(_QUANTILES.values()), method="inverted_cdf")
    return dict(zip(_QUANTILES, values.tolist(), strict=True))


def _count_repeats(dataset: FederatedDataset) -> dict[str, int]:
    """Count the rows that repeat an earlier text, the texts with several labels, and those at several clients."""
    row_count = _client_row_count(dataset)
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


def _describe_tokens(
    config: Config, dataset: FederatedDataset, is_required: bool
) -> tuple[dict[str, int] | None, list[str]]:
    """Return the rows' lengths in tokens, and notes. A tokenizer that does not load is an error only if required."""
    from fedloom.tasks.registry import open_task  # slow to import, so after all that can refuse the file

    try:
        task, text_tokenizer = open_task(config, dataset.form, dataset.label_names, dataset.unannotated_sets)
    except FedloomError as error:
        if is_required:
            raise
        return None, [f"Tokens were not counted. {error}"]  # all else can be told with no network
    corpus = dataset.corpus.take(range(_client_row_count(dataset)))
    encoded = task.encode(replace(text_tokenizer, counts_all=True), corpus)
    truncation = {"max_length": text_tokenizer.max_length, "truncated_rows": encoded.cut_rows}
    return _quantiles(encoded.lengths) | truncation, list(encoded.notes)


def _save_partition(path: Path, config: Config, dataset: FederatedDataset) -> None:
    if config.has_named_clients:
        raise FedloomError("--save-partition is for one file that is partitioned, and here the data names its clients.")
    if os.path.lexists(path):
        raise FedloomError(f"{path} already exists. Give --save-partition a new name.")
    record = assignment.partition_record(dataset.assignment, dataset.files[0], config.split_key)
    with wrap_io_errors(path):
        write_json(path, record, indent=None)
