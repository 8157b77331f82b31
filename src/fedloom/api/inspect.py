"""How a file is read and dealt, without loading a model's weights."""

import os
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.algorithms.label_skew import label_skew
from fedloom.config import SPLITS, Config
from fedloom.corpus import Corpus
from fedloom.data.dataset import FederatedDataset, why_untrainable
from fedloom.data.partition import assignment
from fedloom.data.partition.splits import count_words, text_key
from fedloom.errors import FedloomError
from fedloom.runs.files import wrap_io_errors, write_json
from fedloom.runs.locations import Location
from fedloom.simulation.inputs import data_warnings, gather_inputs, source_records


def inspect(
    data: object = None, *, config: Location | None = None, save_partition: Location | None = None, **options: Any
) -> dict[str, Any]:
    """What `fedloom inspect --json` prints. The other arguments are those of `train`."""
    sources = gather_inputs(data, config, options)
    settings, dataset = sources.load_dataset()
    if save_partition is not None:
        _save_partition(Path(save_partition), dataset)
    found = describe_dataset(settings, dataset)
    is_asked = bool(sources.config.model or settings.max_length)
    return found | {"tokens": _tokens(settings, dataset, found["notes"], is_asked)}


def describe_dataset(settings: Config, dataset: FederatedDataset) -> dict[str, Any]:
    """All that needs no tokenizer."""
    count = sum(len(rows.texts) for rows in dataset.files)
    notes = [note for rows in dataset.all_files for note in rows.notes]
    notes += filter(None, [*data_warnings(settings, dataset, dataset), why_untrainable(settings, dataset)])

    def mix(rows: np.ndarray) -> dict[str, int]:
        return dict(zip(dataset.label_names, dataset.label_counts(rows).tolist(), strict=True))

    clients = []
    for name, held in dataset.clients.items():
        rows = np.concatenate(list(held.values()))
        sizes = {f"{split}_rows": len(own) for split, own in held.items()}
        clients.append({"name": name, "rows": len(rows), **sizes, "labels": mix(rows)})
        if (clusters := dataset.owners.clusters) is not None:
            clients[-1]["clusters"] = np.bincount(clusters[rows], minlength=clusters.max() + 1).tolist()
    return {
        "task": dataset.task,
        "form": dataset.form,
        "rows": count,
        "labels": mix(np.arange(count)),
        "skipped": dict(sum((Counter(rows.skipped) for rows in dataset.files), Counter())),
        "sources": source_records(dataset),
        "splits": {split: len(dataset.rows_of(split)) for split in SPLITS},
        "words": _spread(np.fromiter(map(count_words, dataset.texts[:count]), np.int64)),
        "repeats": _repeats(dataset, count),
        "clients": clients,
        "label_skew": label_skew(np.array([list(mix(held["train"]).values()) for held in dataset.clients.values()])),
        "left_out": dataset.left_out,
        "notes": notes,
    }


def _save_partition(path: Path, dataset: FederatedDataset) -> None:
    if assignment.assign_by_name(dataset.files):
        raise FedloomError("--save-partition is for one file that is dealt, and here the data names its clients.")
    if os.path.lexists(path):
        raise FedloomError(f"{path} already exists. Give --save-partition a new name.")
    with wrap_io_errors(path):
        write_json(path, assignment.partition_record(dataset.owners, dataset.files[0]), indent=None)


def _spread(lengths: np.ndarray) -> dict[str, int]:
    places = np.quantile(lengths, [0, 0.5, 0.95, 1], method="inverted_cdf")
    return dict(zip(("min", "median", "p95", "max"), places.tolist(), strict=True))


def _tokens(config: Config, dataset: FederatedDataset, notes: list[str], is_asked: bool) -> dict[str, int] | None:
    from fedloom.tasks.registry import open_task  # slow to import, so after all that can refuse the file

    count, corpus = sum(len(rows.texts) for rows in dataset.files), dataset.corpus
    try:
        task, text_tokenizer = open_task(config, dataset.form, dataset.label_names, dataset.gaps)
    except FedloomError as error:
        if is_asked:
            raise
        notes.append(f"Tokens were not counted. {error}")  # all else can be told with no network
        return None
    encoded = task.encode(
        replace(text_tokenizer, counts_all=True),
        Corpus(corpus.texts[:count], corpus.answers[:count], corpus.pairs and corpus.pairs[:count]),
    )
    notes += encoded.notes
    return _spread(encoded.lengths) | {"max_length": text_tokenizer.max_length, "truncated_rows": encoded.cut_rows}


def _repeats(dataset: FederatedDataset, count: int) -> dict[str, int]:
    """Rows that repeat an earlier text, texts with more than one label, and texts that several clients hold."""
    seen: dict[str, int] = {}
    whole = (
        map("\0".join, zip(dataset.texts, dataset.corpus.pairs, strict=True)) if dataset.corpus.pairs else dataset.texts
    )
    texts = np.fromiter((seen.setdefault(text_key(text), len(seen)) for text in islice(whole, count)), np.int64)
    strata = int(dataset.labels.max()) + 1
    labelled = np.unique(texts * strata + dataset.labels[:count]) // strata
    held = [np.unique(texts[np.concatenate(list(splits.values()))]) for splits in dataset.clients.values()]
    return {
        "rows": count - len(seen),
        "texts_with_several_labels": int((np.bincount(labelled) > 1).sum()),
        "texts_in_several_clients": int((np.bincount(np.concatenate(held)) > 1).sum()),
    }
