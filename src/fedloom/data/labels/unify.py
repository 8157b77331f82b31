"""Build one label list for all files, and rewrite every file's answers in its spelling."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, compress, islice
from typing import Any

from fedloom.config import DataOptions, flag
from fedloom.config.client_names import check_clients
from fedloom.corpus import Form
from fedloom.data.labels import renames, vocabulary
from fedloom.data.labels.mismatch import Mismatch, Party, find_mismatches
from fedloom.data.load import Rows
from fedloom.data.partition.assignment import Assignment
from fedloom.errors import FedloomError


def unknown_labels_remedy(form: Form) -> str:
    """Return what to do about a file's labels that are not in the label list."""
    if form == "spans":
        return "Rename or drop those types with --tag-map, or name every type in --labels."
    option = flag(renames.map_option(form))
    return f"Correct or remove those rows, rename them with {option}, or name every label in --labels."


def unify_labels(
    config: DataOptions,
    training_files: list[Rows],
    server_files: Mapping[str, Rows],
    named_clients: Assignment | None,
    defines_labels: list[bool],
    may_add_labels: bool = False,
) -> tuple[list[str], list[Any]]:
    """Return the label list, and the answers of the training files and then the server's in its spelling.

    Without --labels, the list is taken from the rows that `defines_labels` marks. With `may_add_labels`, data that has
    all of --labels may have more. `named_clients` is None unless the data names each row's client.
    """
    files = [*training_files, *server_files.values()]
    file_answers = _rename(config, files, server_files.keys(), named_clients)

    known = "the training data"
    if not config.labels:
        label_names = _labels_in_data(files, file_answers, defines_labels)
    elif may_add_labels:
        label_names = _with_added_labels(config.labels, _labels_in_data(files, file_answers, defines_labels))
        known = "the parent run"
    else:
        label_names = list(config.labels)
        known = "--labels"

    remedy = unknown_labels_remedy(files[0].form)
    all_answers = []
    for rows, answers in zip(files, file_answers, strict=True):
        all_answers += vocabulary.conform(rows, answers, label_names, known, remedy)
    return label_names, all_answers


def mismatches_among(clients: Assignment, form: Form, texts: Sequence[str], answers: Sequence[Any]) -> list[Mismatch]:
    """Return the clients whose labels look like other names for the rest's."""
    if form not in vocabulary.LABELS_OF_ANSWER:
        return []
    labels_of = vocabulary.LABELS_OF_ANSWER[form]
    parties = {}
    for name, rows in clients.rows_by_client().items():
        texts_by_label: dict[str, list[str]] = {}
        for row in rows.tolist():
            for label in labels_of(answers[row]):
                texts_by_label.setdefault(label, []).append(texts[row])
        counts = {label: len(label_texts) for label, label_texts in texts_by_label.items()}
        parties[name] = Party(sorted(counts), counts, texts_by_label)
    return find_mismatches(form, parties)


def _rename(
    config: DataOptions, files: list[Rows], server_splits: Collection[str], named_clients: Assignment | None
) -> list[list[Any]]:
    """Return each file's answers, renamed as --label-map or --tag-map says. The server's files come last."""
    form = files[0].form
    option = renames.map_option(form)
    entries = getattr(config, option)
    if not entries:
        return [rows.answers for rows in files]
    labels = vocabulary.count_labels(form, chain.from_iterable(rows.answers for rows in files))
    maps = renames.parse_renames(form, entries, labels)

    training_count = len(files) - len(server_splits)
    mapped_clients = [client for client in maps if client not in (renames.EVERYONE, *server_splits)]
    if named_clients is not None:
        check_clients(flag(option), mapped_clients, named_clients.names)
        client_names = named_clients.names
        client_of_row = named_clients.row_clients()
    elif mapped_clients:
        raise FedloomError(
            f"{flag(option)} names the client {mapped_clients[0]!r}, but one file is being partitioned. "
            "Leave the client out, or give a file for each client or --client-column."
        )
    else:
        client_names = []
        client_of_row = [renames.EVERYONE] * len(files[0].answers)
    renames.check_labels_exist(form, maps, labels)

    for split, rows in zip(server_splits, files[training_count:], strict=True):
        owner = renames.EVERYONE if split in client_names else split
        client_of_row += [owner] * len(rows.answers)
    remaining_clients = iter(client_of_row)
    file_answers = []
    for rows in files:
        row_clients = list(islice(remaining_clients, len(rows.answers)))
        file_answers.append(renames.apply_renames(form, rows.answers, row_clients, maps))
    return file_answers


def _with_added_labels(declared: list[str], in_data: list[str]) -> list[str]:
    """Return the declared labels, and after them the data's others. Data that lacks one may only have renamed it."""
    spellings = vocabulary.match_spellings(in_data, declared)
    if not set(declared) <= set(spellings.values()):
        return list(declared)
    return declared + [label for label in in_data if spellings[label] is None]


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
