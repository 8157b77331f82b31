"""Build one label list for all files, and rewrite every file's answers in its spelling."""

from collections import Counter
from itertools import chain, compress, islice, repeat
from typing import Any

from fedloom.config import DataOptions
from fedloom.config.client_names import check_clients
from fedloom.data.labels import tag_map, vocabulary
from fedloom.data.load import Rows
from fedloom.data.partition.assignment import Assignment
from fedloom.errors import FedloomError

UNKNOWN_LABELS_REMEDY = "Correct or remove those rows, or name every label in --labels."
_UNKNOWN_TYPES_REMEDY = "Rename or drop those types with --tag-map, or name every type in --labels."


def unify_labels(
    config: DataOptions, files: list[Rows], named_clients: Assignment | None, defines_labels: list[bool]
) -> tuple[list[str], list[Any]]:
    """Return the label list, and the answers of all files in its spelling.

    The server's files come last in `files`. Without --labels, the list is taken from the rows that `defines_labels`
    marks. `named_clients` is None unless the data names each row's client.
    """
    form = files[0].form
    file_answers = _apply_tag_map(config, files, named_clients)

    if config.labels:
        label_names = list(config.labels)
        known = "--labels"
    else:
        label_names = _labels_in_data(files, file_answers, defines_labels)
        known = "the training data"

    remedy = _UNKNOWN_TYPES_REMEDY if form == "spans" else UNKNOWN_LABELS_REMEDY
    all_answers = []
    for rows, answers in zip(files, file_answers, strict=True):
        all_answers += vocabulary.conform(rows, answers, label_names, known, remedy)
    return label_names, all_answers


def _apply_tag_map(config: DataOptions, files: list[Rows], named_clients: Assignment | None) -> list[list[Any]]:
    """Return each file's answers, with the types renamed as --tag-map says."""
    renames = tag_map.parse_renames(config.tag_map)
    if not renames:
        return [rows.answers for rows in files]

    mapped_clients = [client for client in renames if client != tag_map.EVERYONE]
    client_of_row: list[str] = []
    if named_clients is not None:
        check_clients("--tag-map", mapped_clients, named_clients.names)
        client_of_row = named_clients.row_clients()
    elif mapped_clients:
        raise FedloomError(
            f"--tag-map names the client {mapped_clients[0]!r}, but one file is being partitioned. "
            "Leave the client out, or give a file for each client or --client-column."
        )

    form = files[0].form
    remaining_clients = chain(client_of_row, repeat(tag_map.EVERYONE))  # the server's rows have no client
    file_answers = []
    for rows in files:
        row_clients = list(islice(remaining_clients, len(rows.answers)))
        file_answers.append(tag_map.apply_renames(form, rows.answers, row_clients, renames))
    original_answers = chain.from_iterable(rows.answers for rows in files)
    tag_map.check_types_exist(renames, vocabulary.count_labels(form, original_answers))
    return file_answers


def _labels_in_data(files: list[Rows], file_answers: list[list[Any]], defines_labels: list[bool]) -> list[str]:
    """Return the labels of the training rows. In an open form, add those of other rows, with a note in their file."""
    form = files[0].form
    file_counts = [vocabulary.count_labels(form, answers) for answers in file_answers]
    training_answers = compress(chain.from_iterable(file_answers), defines_labels)
    label_names = vocabulary.label_list(vocabulary.count_labels(form, training_answers), file_counts)
    if form not in vocabulary.OPEN_FORMS:
        return label_names

    for rows, counts in zip(files, file_counts, strict=True):
        spellings = vocabulary.match_spellings(counts, label_names)
        unseen = [label for label, spelling in spellings.items() if spelling is None]
        if unseen:
            description = vocabulary.describe_labels(rows, counts, unseen)
            rows.notes.append(f"{description}, which no training row has. They count as misses.")
            label_names = vocabulary.label_list(Counter([*label_names, *unseen]), file_counts)
    return label_names
