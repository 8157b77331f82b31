"""`join --dry-run`: what would leave a site, for whoever must approve it. It makes no connection."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedloom.config import Config, validate
from fedloom.runs.journal import Journal
from fedloom.runs.locations import Location
from fedloom.sites.pki.kit import JOURNAL, POLICY, open_kit
from fedloom.sites.site.policy import Policy, read_policy
from fedloom.sites.site.site_data import read_site_rows, split_site_rows
from fedloom.sites.site.supervisor import own_options


def dry_run(kit: str, data: Location, options: Mapping[str, Any]) -> dict[str, Any]:
    own, config = open_kit(kit, is_server=False), validate(Config, own_options(data, options))
    policy, name = read_policy(own.path / POLICY), own.card.name
    dataset = split_site_rows(config, rows := read_site_rows(config), name)
    counts = dataset.label_counts(np.arange(len(rows.texts))).tolist()
    spent = Journal(own.path / JOURNAL).spent(())
    return {
        "site": name,
        "server": own.address,
        "peers": [peer for peer in own.card.sites if peer != name],
        "source": rows.source,
        "task": rows.task,
        "rows": len(rows.texts),
        "columns": rows.columns,
        "labels": dict(zip(dataset.label_names, counts, strict=True)),
        "skipped": rows.skipped,
        "notes": own.cautions() + rows.notes,
        "policy": policy.model_dump(),
        "epsilon_spent": spent,
        "leaves": [{"what": what, "when": when} for what, when in _leaving(policy, bool(dataset.label_names))],
    }


def _leaving(policy: Policy, has_labels: bool) -> Iterator[tuple[str, str]]:
    summed = "only in a secure sum" if policy.secure else "always"
    noised = ", with noise" * bool(policy.epsilon)
    exact = "never" if policy.epsilon else "unless the run has --dp"

    def allowed(when: str) -> str:
        return "never" if when == "never" else ("only in a secure sum" if when == "secure" else summed) + noised

    yield "The number and kind of its rows, and the versions of fedloom, torch and transformers", "always"
    yield "Its number of tokens, and its training loss", exact
    yield "A change to the model's weights in each round, which can reveal training text", summed + noised
    yield "Changes to the word embeddings, which show the words that it uses", allowed(policy.embedding_updates)
    if has_labels:
        is_named = policy.label_names and not policy.epsilon
        yield "The names of its labels", "if the server declares no list" if is_named else "never"
        yield "Its rows of each label", exact if policy.label_counts else "never"
        sums = policy.head_sums if policy.label_counts or policy.head_sums == "never" else "secure"
        yield "Sums of its rows' features for a solved head, which can show whether a text is here", allowed(sums)
    yield "The counts behind its scores on held-out rows", exact if policy.label_counts else "never"
    is_counted = policy.duplicate_counts and not policy.epsilon
    yield (
        "To each peer: which of that peer's rows are here too, and how often",
        "under --dedup" if is_counted else "never",
    )
    yield "A row, a column's name, a path or an error's text", "never"
