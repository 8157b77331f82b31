"""From the user's files to each client's rows for training, validation and test."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice, repeat
from typing import Any

import numpy as np

from fedloom.config import SPLITS, DataOptions, TaskName, faults, flag
from fedloom.config.faults import Fault
from fedloom.corpus import Chat, Corpus, Form, Tagged
from fedloom.data.inject.corruption import corrupt
from fedloom.data.labels import tag_map as tag_maps
from fedloom.data.labels import vocabulary
from fedloom.data.labels.tag_map import EVERYONE
from fedloom.data.load import Rows, read_rows
from fedloom.data.partition import assignment
from fedloom.data.partition.assignment import Assignment, Embed
from fedloom.data.partition.splits import TRAIN, hold_out, text_key
from fedloom.errors import FedloomError

FORMS: dict[Form, str] = {
    "label": "a label for each text",
    "labels": "several labels for each text",
    "spans": "entities",
    "words": "a plain tag for each word",
    "target": "texts to write",
    "text": "plain text",
    "completion": "prompts and completions",
    "chat": "chats",
}
_UNKNOWN_LABELS = "Correct or remove those rows, or name every label in --labels."


@dataclass(frozen=True)
class FederatedDataset:
    """Rows are numbered through the training files, and then through the server's own."""

    files: list[Rows]
    server_files: dict[str, Rows]  # by split
    task: TaskName
    form: Form
    label_names: list[str]
    texts: list[str]
    corpus: Corpus
    labels: np.ndarray  # each row's stratum: the place of its rarest label in `label_names`, or one past the end
    clients: dict[str, dict[str, np.ndarray]]  # the row numbers of each split; clients with no rows are not here
    server: dict[str, np.ndarray]
    owners: Assignment
    faults: list[Fault]  # those of labels and text are in `corpus` already
    groups: list[str] | None  # each row's --group-column value; empty for the server's rows

    @property
    def left_out(self) -> list[str]:
        return [name for name in self.owners.names if name not in self.clients]

    @property
    def all_files(self) -> list[Rows]:
        return [*self.files, *self.server_files.values()]

    @property
    def gaps(self) -> set[frozenset[str]]:
        """Each set of types that some client left unannotated."""
        return {tagged.unannotated for tagged in self.corpus.answers} if self.task == "tag" else set()

    def rows_of(self, split: str) -> np.ndarray:
        own = [held[split] for held in self.clients.values()]
        return self.server[split] if split in self.server else np.sort(np.concatenate([np.empty(0, np.int64), *own]))

    def keys(self, rows: Iterable[int]) -> Iterator[str]:
        """The form under which rows are repeats of each other."""
        return map(text_key, _whole_texts(self.texts, self.corpus.pairs, rows))

    def overlap(self, split: str, other: str) -> int:
        """How many rows of one split have a text that is in the other too."""
        others = set(map(hash, self.keys(self.rows_of(other).tolist())))
        return sum(hash(key) in others for key in self.keys(self.rows_of(split).tolist()))

    def label_counts(self, rows: np.ndarray) -> np.ndarray:
        """The rows, spans or words that each of `label_names` has among these rows."""
        if self.form == "label":
            return np.bincount(self.labels[rows], minlength=len(self.label_names))
        counts = vocabulary.count_names(self.form, map(self.corpus.answers.__getitem__, rows.tolist()))
        return np.array([counts[name] for name in self.label_names], np.int64)


def load_dataset(
    config: DataOptions, sources: Sequence[object], server_sources: Mapping[str, object], embed: Embed | None = None
) -> FederatedDataset:
    """`server_sources` holds what --val and --test name, where they are not shares."""
    assignment.check(config)
    return partition_rows(config, _training_files(config, sources), server_sources, embed)


def partition_rows(
    config: DataOptions, files: list[Rows], server_sources: Mapping[str, object], embed: Embed | None = None
) -> FederatedDataset:
    task, form = files[0].task, files[0].form
    _refuse_idle_options(config, files[0])
    # Lines above the training file's header say nothing of another file, where the header is found by its names.
    reading = config.model_copy(update={"header_row": None}) if (config.header_row or 0) > 1 else config
    server_files = {
        split: read_rows(source, reading, form=form, prefer=files[0].columns)
        for split, source in server_sources.items()
    }
    everything = [*files, *server_files.values()]
    texts, pairs = [text for rows in everything for text in rows.texts], _joined(rows.pairs for rows in everything)
    count = sum(len(rows.texts) for rows in files)

    groups = _joined(rows.groups for rows in files)
    if given := _joined(rows.splits for rows in files):
        splits = _given_splits(config, given, server_files)
    else:
        whole = list(_whole_texts(texts, pairs, range(count)))
        splits = hold_out(whole, groups, config.seed, config.share("val"), config.share("test"))

    named = assignment.assign_by_name(files)
    learnable = (splits == TRAIN).tolist() if given else [True] * count
    label_names, answers = _shared_labels(config, everything, named, learnable)
    labels = vocabulary.strata(form, answers, label_names, count)
    held = named or assignment.assign_by_partition(config, files[0], labels[:count], label_names, embed)
    assignment.refuse_idle_clusters(config, held)
    names, places = held.names, held.places
    if unannotated := tag_maps.parse_unannotated(config.unannotated, label_names):
        tag_maps.check_clients("--unannotated", unannotated, names)
        answers[:count] = tag_maps.mark_unannotated(answers[:count], [names[at] for at in places], unannotated)

    by_client = np.split(np.argsort(places, kind="stable"), np.cumsum(np.bincount(places, minlength=len(names)))[:-1])
    parted: dict[str, dict[str, np.ndarray]] = {
        name: {split: rows[splits[rows] == number] for number, split in enumerate(SPLITS)}
        for name, rows in zip(names, by_client, strict=True)
    }
    corpus = Corpus(texts, answers, pairs)
    if planted := faults.parse_faults(config.fault, names):
        training = {name: own["train"] for name, own in parted.items()}
        corpus = corrupt(corpus, form, label_names, training, planted, config.seed)
        labels = vocabulary.strata(form, corpus.answers, label_names, count)
    server = _numbered(server_files, count)
    clients = {name: own for name, own in parted.items() if any(map(len, own.values()))}
    groups = groups and groups + [""] * (len(texts) - len(groups))
    return FederatedDataset(
        files, server_files, task, form, label_names, texts, corpus, labels, clients, server, held, planted, groups
    )


def load_server_dataset(config: DataOptions, form: Form, server_sources: Mapping[str, object]) -> FederatedDataset:
    """What the server of real sites holds: no client's row, and any files of --val and --test."""
    assert config.task
    files = {split: read_rows(source, config, form=form) for split, source in server_sources.items()}
    known = "the list of labels"
    parts = [corpus_of(rows, config.labels, known, _UNKNOWN_LABELS, config.tag_map) for rows in files.values()]
    texts, answers = [text for each in parts for text in each.texts], [row for each in parts for row in each.answers]
    corpus = Corpus(texts, answers, _joined(rows.pairs for rows in files.values()))
    labels, nobody = vocabulary.strata(form, answers, config.labels, len(texts)), Assignment([], np.empty(0, np.int64))
    server = _numbered(files, 0)
    return FederatedDataset(
        [], files, config.task, form, config.labels, texts, corpus, labels, {}, server, nobody, [], None
    )


def corpus_of(rows: Rows, label_names: Sequence[str], known: str, remedy: str, tag_map: Sequence[str] = ()) -> Corpus:
    """Rows to score a trained model on. Rare labels that it cannot know are left out, with a note in `rows.notes`."""
    renames = tag_maps.parse_renames(tag_map) if rows.task == "tag" else {}
    answers = tag_maps.rename(rows.form, rows.answers, [EVERYONE] * len(rows.answers), renames)
    answers = vocabulary.conform(rows, answers, label_names, known, remedy, may_drop=rows.form in vocabulary.OPEN_FORMS)
    return Corpus(rows.texts, answers, rows.pairs)


def why_untrainable(config: DataOptions, dataset: FederatedDataset) -> str | None:
    """Why nothing can be trained on these rows, if nothing can."""
    files, training = dataset.files, dataset.rows_of("train")
    least = {"label": 2, "words": 2, "labels": 1, "spans": 1}.get(dataset.form, 0)
    present = np.flatnonzero(dataset.label_counts(np.arange(sum(len(rows.texts) for rows in files))))
    if len(present) < least:
        where = f"the first {config.limit:,} rows of " if config.limit else ""
        where = f"a sample of {config.sample:,} from " + where if config.sample else where
        where += ", ".join(rows.source for rows in files)
        if config.limit:
            remedy = "Raise --limit, or use --sample"
        elif config.sample:
            remedy = "Raise --sample"
        elif len(present):
            remedy = "Add rows that have another, or check --label"
        else:
            remedy = "Add rows that have one, or check --label"
        if not len(present):
            kind = "an entity" if dataset.form == "spans" else "a label"
            return f"In {where}, no row has {kind}, so there is nothing to learn. {remedy}."
        holder = f"column {files[0].label_column!r} holds" if files[0].label_column else "there is"
        only = dataset.label_names[present[0]]
        return f"In {where}, {holder} only one class, {only!r}, and a classifier needs two. {remedy}."
    remedy = "Mark more rows as train" if config.split_column else "Add rows, or use --val 0 --test 0"
    if np.count_nonzero(dataset.label_counts(training)) < least:
        lack = {"spans": "No entity is", "labels": "No label is"}.get(dataset.form, "Fewer than two classes are")
        return f"{lack} left to train on once rows are held out. {remedy}."
    return None if len(training) else f"No row is left to train on once rows are held out. {remedy}."


def fingerprint(rows: Rows) -> str:
    """A digest of the rows as they were read, so a file that is only saved another way keeps it."""

    def fields(answer: Tagged | Chat) -> object:
        if isinstance(answer, Chat):
            return answer.messages, answer.tools
        return list(answer.starts), list(answer.ends), answer.tags

    digest = hashlib.sha256()
    columns: list[list[Any]] = [rows.texts, rows.answers, rows.clients or [], rows.groups or [], rows.splits or []]
    for column in [*columns, *filter(None, [rows.pairs])]:
        for start in range(0, len(column) + 1, 10_000):
            digest.update(json.dumps(column[start : start + 10_000], default=fields).encode())
    return digest.hexdigest()


def _shared_labels(
    config: DataOptions, files: list[Rows], named: Assignment | None, learnable: list[bool]
) -> tuple[list[str], list[Any]]:
    """The label list, and the answers of all files in its spelling. The server's files come last."""
    form, renames = files[0].form, tag_maps.parse_renames(config.tag_map)
    if named is None and renames.keys() - {EVERYONE}:
        raise FedloomError(
            f"--tag-map names the client {next(iter(renames.keys() - {EVERYONE}))!r}, but one file is being dealt. "
            "Leave the client out, or give a file for each client or --client-column."
        )
    tag_maps.check_clients("--tag-map", renames, named.names if named else ())
    holders = chain((named.names[at] for at in named.places) if named else (), repeat(EVERYONE))
    answers = [tag_maps.rename(form, rows.answers, list(islice(holders, len(rows.answers))), renames) for rows in files]
    if renames:
        tag_maps.refuse_unknown_types(renames, vocabulary.count_names(form, chain(*(rows.answers for rows in files))))

    counts = [vocabulary.count_names(form, each) for each in answers]
    names = config.labels or vocabulary.label_list(
        vocabulary.count_names(form, compress(chain(*answers), learnable)), counts
    )
    if form in vocabulary.OPEN_FORMS and not config.labels:
        for rows, held in zip(files, counts, strict=True):
            if unseen := [label for label, name in vocabulary.match(held, names).items() if name is None]:
                rows.notes.append(
                    f"{vocabulary.describe(rows, held, unseen)}, which no training row has. They count as misses."
                )
                names = vocabulary.label_list(Counter([*names, *unseen]), counts)
    known = "--labels" if config.labels else "the training data"
    remedy = _UNKNOWN_LABELS
    if form == "spans":
        remedy = "Rename or drop those types with --tag-map, or name every type in --labels."
    conformed = (
        vocabulary.conform(rows, each, names, known, remedy) for rows, each in zip(files, answers, strict=True)
    )
    return list(names), list(chain(*conformed))


def _training_files(config: DataOptions, sources: Sequence[object]) -> list[Rows]:
    if not sources:
        raise FedloomError("There is no training data. Name a file, or set `data` in the configuration.")
    options = config.model_dump(include={"task", "client_column", "group_column", "split_column", "limit", "sample"})
    files = [read_rows(source, config, **options) for source in sources]
    if several := next((rows for rows in files if rows.form == "labels"), None):
        like = {"label_separator": several.columns.get("label_separator")}
        files = [
            read_rows(source, config, form="labels", prefer=like, **options) if rows.form == "label" else rows
            for source, rows in zip(sources, files, strict=True)
        ]
    for rows in files:
        if rows.form != files[0].form:
            raise FedloomError(
                f"{files[0].source} holds {FORMS[files[0].form]}, but {rows.source} holds {FORMS[rows.form]}. "
                "Give files of one kind, or say what to read in each with --task, --label or --target."
            )
    return files


def _refuse_idle_options(config: DataOptions, rows: Rows) -> None:
    uses = {"labels": vocabulary.NAMES_IN, "tag_map": ("spans", "words"), "unannotated": ("spans",)}
    for key, forms in uses.items():
        if getattr(config, key) and rows.form not in forms:
            raise FedloomError(f"{flag(key)} has no use here: {rows.source} holds {FORMS[rows.form]}. Leave it out.")
    if rows.form == "spans" and (tags := [name for name in config.labels if name == "O" or name[:2] in ("B-", "I-")]):
        raise FedloomError(f"--labels has the tag {tags[0]!r}. Name the entity types alone, as in PER,LOC.")


def _numbered(files: Mapping[str, Rows], start: int) -> dict[str, np.ndarray]:
    numbers = {}
    for split, rows in files.items():
        numbers[split] = np.arange(start, start + len(rows.texts))
        start += len(rows.texts)
    return numbers


def _whole_texts(texts: Sequence[str], pairs: Sequence[str] | None, rows: Iterable[int]) -> Iterator[str]:
    return (f"{texts[row]} \0 {pairs[row]}" if pairs else texts[row] for row in rows)


def _joined(columns: Iterable[list[str] | None]) -> list[str] | None:
    return list(chain.from_iterable(column or () for column in columns)) or None


def _given_splits(config: DataOptions, given: list[str], server_files: Mapping[str, Rows]) -> np.ndarray:
    """A split that is turned off leaves its rows unused (-1): they were never meant to be trained on."""
    if "train" not in given:
        raise FedloomError(f"--split-column {config.split_column!r} marks no row as train. Mark some.")
    for split in sorted(server_files.keys() & set(given)):
        raise FedloomError(f"--split-column marks {split} rows, and --{split} names other ones. Leave --{split} out.")
    numbers: dict[str, int] = {split: -1 if getattr(config, split, None) == 0 else n for n, split in enumerate(SPLITS)}
    return np.array([numbers[split] for split in given], np.int8)
