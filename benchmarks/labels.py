"""Measure the check for labels that parties name differently, and the count of near copies. No model is loaded.

python benchmarks/labels.py DATA [--part names|copies]
"""

import argparse
import time
from collections import Counter, defaultdict
from itertools import pairwise, product
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from fedloom.config import ReadOptions
from fedloom.data.characters import words_of
from fedloom.data.labels.mismatch import Party, find_mismatches
from fedloom.data.load import read_rows
from fedloom.data.near_copies import MIN_SIMILARITY, count_near_copies
from fedloom.data.partition.spec import parse_partition
from fedloom.data.partition.splits import TEST, TRAIN, hold_out, letters_key

FILES = {
    "sst2/train.tsv": {},
    "trec6/train.tsv": {},
    "ag_news/train_text_label.csv": {},
    "reuters_r8/train.tsv": {},
    "banking77/train.csv": {},
    "airline_tweets/Tweets.csv": {"label": "airline_sentiment"},
    "trial_stop_predicted/stopped_predictions.tsv": {"text": "stop_reason", "label": "prediction"},
}
NATURAL = [
    ("airline_tweets/Tweets.csv", "airline", {"label": "airline_sentiment"}),
    ("airline_tweets/Tweets.csv", "airline", {"label": "negativereason"}),
    ("uci_sentences/all.csv", "source", {}),
    ("poetry/poems.csv", "author", {"text": "content", "label": "type"}),
    ("poetry/poems.csv", "age", {"text": "content", "label": "type"}),
    ("trial_stop_predicted/stopped_predictions.tsv", "phase", {"text": "stop_reason", "label": "prediction"}),
    ("spamassassin/messages.jsonl", "group", {}),
]
CLIENTS = (2, 3, 5, 10)
ROWS = (400, 2000)
EVIDENCE = ("simulation", "sites", "sites with no counts")


def partition(spec, labels, clients, rng):
    """Return each row's client, or -1 for a row that is left out."""
    classes = rng.permutation(labels.max() + 1)
    if spec == "one class a client":
        return np.where(classes[labels] < clients, classes[labels], -1)
    if spec == "disjoint classes":
        return classes[labels] % clients
    if spec.endswith("own class"):
        owners = rng.integers(clients, size=len(labels))
        for client in range(1 if spec.startswith("one") else 2):
            owners[(labels == classes[client]) & (owners != client)] = -1
        return owners
    if "shard" in spec:
        spec = f"shards:{int(spec[0]) * clients}"
    return parse_partition(spec).assign(labels, clients, rng)


def stops(texts, labels, owners):
    """Return the mismatches that are found with each kind of evidence."""
    by_party = defaultdict(lambda: defaultdict(list))
    for text, label, owner in zip(texts, labels, owners, strict=True):
        if owner != -1:
            by_party[str(owner)][label].append(text)
    found = []
    for evidence in EVIDENCE:
        parties = {}
        for name, rows in by_party.items():
            counts = {label: len(label_texts) for label, label_texts in rows.items()}
            known = {"simulation": (counts, rows), "sites": (counts,), "sites with no counts": ()}[evidence]
            parties[name] = Party(sorted(rows), *known)
        found.append(find_mismatches("label", parties))
    return found


def rename(kind, names, rng):
    """Return one party's names for the labels, which are given commonest first."""
    codes = [f"Z{''.join(rng.choice(list('QXJKVW'), 6))}" for _ in names]
    if kind == "numbers":
        return {name: str(number) for number, name in enumerate(sorted(names))}
    if kind == "abbreviations":
        short = [name[0] + "".join(letter for letter in name[1:] if letter not in "aeiouAEIOU") for name in names]
        return dict(zip(names, short, strict=True))
    if kind == "one unrelated name":
        return {names[rng.integers(min(3, len(names)))]: codes[0]}
    return dict(zip(names, codes, strict=True))


def count_stops(tally, row, found, truth=None):
    tally[row]["federations"] += 1
    for evidence, mismatches in zip(EVIDENCE, found, strict=True):
        tally[row][evidence] += bool(mismatches)
    if truth:
        pairs = {*truth.items(), *((new, old) for old, new in truth.items())}
        for guess in (guess for mismatch in found[0] for guess in mismatch.guesses.items() if guess[1]):
            tally[row]["right guesses" if guess in pairs else "wrong guesses"] += 1


def with_renames(tally, where, texts, labels, owners, rng):
    names = [name for name, _ in Counter(labels).most_common()]
    renamer = Counter(owners).most_common(2)[1][0]
    for kind in ("numbers", "abbreviations", "one unrelated name", "all unrelated names"):
        renames = rename(kind, names, rng)
        renamed = [
            renames.get(label, label) if owner == renamer else label
            for label, owner in zip(labels, owners, strict=True)
        ]
        count_stops(tally, f"{kind}, {where}", stops(texts, renamed, owners), renames)


def names(data, seed):
    rng = np.random.default_rng(seed)
    false_alarms = defaultdict(Counter)
    found = defaultdict(Counter)
    skews = [
        "1 shard a client",
        "2 shards a client",
        "dirichlet:0.1",
        "dirichlet:0.5",
        "one class a client",
        "disjoint classes",
    ]
    skews += ["one client's own class", "two clients' own class"]
    for file, options in FILES.items():
        rows = read_rows(data / file, ReadOptions(**options))
        for clients, size in product(CLIENTS, ROWS):
            sample = rng.choice(len(rows.texts), size, replace=False)
            texts = [rows.texts[row] for row in sample]
            labels = [rows.answers[row] for row in sample]
            indices = np.unique(labels, return_inverse=True)[1]
            for spec in skews * 2:
                count_stops(false_alarms, spec, stops(texts, labels, partition(spec, indices, clients, rng)))
            if clients <= 3:
                for spec in ("iid", "dirichlet:2"):
                    with_renames(found, spec, texts, labels, partition(spec, indices, clients, rng), rng)
    for file, column, options in NATURAL:
        for sample in (400, 2000, None):
            rows = read_rows(data / file, ReadOptions(**options), client_column=column, sample=sample)
            count_stops(false_alarms, "natural clients", stops(rows.texts, rows.answers, rows.clients))
            if sample:
                with_renames(found, "natural clients", rows.texts, rows.answers, rows.clients, rng)
    for title, tally in (("False alarms", false_alarms), ("Found", found)):
        print(title)
        for row, counts in sorted(tally.items()):
            print(f"  {row:40}", dict(counts))


def exact_near_copies(test, training):
    """Count by comparing every test text with every training text."""
    vectorizer = CountVectorizer(analyzer=lambda text: list(pairwise(words_of(text))), binary=True)
    pairs = vectorizer.fit_transform([*test, *training])
    sizes = pairs.sum(1).A1
    training_pairs = pairs[len(test) :].T.tocsr()
    keys = set(map(letters_key, training))
    copies = 0
    for row, text in enumerate(test):
        shared = pairs[row] @ training_pairs
        similarity = shared.data / (sizes[row] + sizes[len(test) + shared.indices] - shared.data)
        copies += letters_key(text) in keys or similarity.max(initial=0) >= MIN_SIMILARITY
    return copies


def copies(data):
    corpora = {file: read_rows(data / file, ReadOptions(**options)).texts for file, options in FILES.items()}
    corpora |= {
        file: read_rows(data / file, ReadOptions()).texts for file in ("ade_v2/ade.csv", "spamassassin/messages.jsonl")
    }
    all_texts = [text for texts in corpora.values() for text in texts]
    for name, texts in [*corpora.items(), ("all of them", all_texts)]:
        splits = hold_out(texts, None, 0, 0.1, 0.1)
        test, training = ([texts[row] for row in np.flatnonzero(splits == split)] for split in (TEST, TRAIN))
        start = time.process_time()
        count = count_near_copies(test, training)
        line = f"{name}: {len(texts):,} rows, {count:,} of {len(test):,} in {time.process_time() - start:.1f} s"
        if name in corpora:
            line += f"; {exact_near_copies(test, training):,} by comparing all pairs"
        print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--part", choices=["names", "copies"], default="names")
    parser.add_argument("--seed", type=int, default=1, help="The check's limits were chosen on seed 0.")
    args = parser.parse_args()
    if args.part == "names":
        names(args.data, args.seed)
    else:
        copies(args.data)
