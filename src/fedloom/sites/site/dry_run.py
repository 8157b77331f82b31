"""`join --dry-run`: list what would leave a site, for whoever must approve it. It makes no connection."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, assert_never

import numpy as np

from fedloom.config import Config, validate
from fedloom.config.policy_keys import PolicyKey
from fedloom.protocol import messages  # noqa: F401 - importing them fills MESSAGE_TYPES
from fedloom.protocol.base import MESSAGE_TYPES, Request
from fedloom.runs.journal import Journal
from fedloom.runs.locations import Location
from fedloom.sites.pki.kit import JOURNAL, POLICY, open_kit
from fedloom.sites.site.policy import Policy, When, read_policy
from fedloom.sites.site.site_data import read_site_rows, split_site_rows
from fedloom.sites.site.supervisor import site_options


class Disclosure(Enum):
    """The things that might leave a site, in the order in which a dry run lists them."""

    SIZE_AND_VERSIONS = "The number and kind of its rows, and the versions of fedloom, torch and transformers"
    TOKENS_AND_LOSS = "Its number of tokens, and its training loss"
    UPDATES = "A change to the model's weights in each round, which can reveal training text"
    EMBEDDING_UPDATES = "Changes to the word embeddings, which show the words that it uses"
    LABEL_NAMES = "The names of its labels"
    LABEL_COUNTS = "Its rows of each label"
    TARGET_COUNTS = "How many of its targets are short, repeat themselves, or begin with a special token"
    HEAD_SUMS = "Sums of its rows' features for a closed-form head, which can show whether a text is here"
    METRIC_COUNTS = "The counts behind its scores on held-out rows"
    DUPLICATE_COUNTS = "To each peer: which of that peer's rows are here too, and how often"
    SUMS_TO_PEERS = (
        "To each peer: those changes and sums, added over all sites. With two, the peer can subtract its own"
    )
    RAW_DATA = "A row, a column's name, a path or an error's text"


_NEED_LABELS = (Disclosure.LABEL_NAMES, Disclosure.LABEL_COUNTS, Disclosure.HEAD_SUMS)


def dry_run(kit_folder: str, data: Location, options: Mapping[str, Any]) -> dict[str, Any]:
    """Read a site's rows and its policy, and return what `fedloom join --dry-run --json` prints."""
    kit = open_kit(kit_folder, is_server=False)
    name = kit.info.name
    config = validate(Config, site_options(data, options))
    policy = read_policy(kit.path / POLICY)
    rows = read_site_rows(config, name)
    dataset = split_site_rows(config, rows, name)
    label_counts = dataset.label_counts(np.arange(len(rows.texts))).tolist()
    epsilon_spent = Journal(kit.path / JOURNAL).spent(())
    return {
        "site": name,
        "server": kit.address,
        "peers": [peer for peer in kit.info.sites if peer != name],
        "source": rows.source,
        "task": rows.task,
        "rows": len(rows.texts),
        "columns": rows.columns,
        "labels": dict(zip(dataset.label_names, label_counts, strict=True)),
        "skipped": rows.skipped,
        "notes": kit.check_expiry() + rows.notes,
        "policy": policy.model_dump(),
        "epsilon_spent": epsilon_spent,
        "leaves": list_disclosures(policy, has_labels=bool(dataset.label_names), has_targets=rows.task == "seq2seq"),
    }


def list_disclosures(policy: Policy, *, has_labels: bool, has_targets: bool = False) -> list[dict[str, str]]:
    """Return what leaves a site under this policy, and when, for every policy key that any request declares."""
    when = {Disclosure.RAW_DATA: "never"}
    for message_type in MESSAGE_TYPES.values():
        # A site refuses a request that has no key, so nothing leaves through it.
        if issubclass(message_type, Request) and message_type.policy_key is not None:
            when |= _disclosures_under(message_type.policy_key, policy)
    if not has_labels:
        when = {what: text for what, text in when.items() if what not in _NEED_LABELS}
    if not has_targets:
        del when[Disclosure.TARGET_COUNTS]
    return [{"what": what.value, "when": when[what]} for what in Disclosure if what in when]


def _disclosures_under(key: PolicyKey, policy: Policy) -> dict[Disclosure, str]:
    """Return what the requests with this key reveal, and when. A new key is an error until it has its case here."""
    match key:
        case PolicyKey.TAKE_PART:
            return {
                Disclosure.SIZE_AND_VERSIONS: "always",
                Disclosure.TOKENS_AND_LOSS: _when_exact(policy, True, "unless the run has --dp"),
                Disclosure.UPDATES: _when_summed(policy, "always"),
                Disclosure.EMBEDDING_UPDATES: _when_summed(policy, policy.embedding_updates),
                Disclosure.SUMS_TO_PEERS: _when_exact(policy, not policy.secure, "in low-rank rounds"),
                Disclosure.LABEL_NAMES: _when_exact(policy, policy.label_names, "if the server declares no list"),
            }
        case PolicyKey.LABEL_COUNTS:
            when = _when_exact(policy, policy.label_counts, "unless the run has --dp")
            return dict.fromkeys((Disclosure.LABEL_COUNTS, Disclosure.TARGET_COUNTS, Disclosure.METRIC_COUNTS), when)
        case PolicyKey.HEAD_SUMS:
            return {Disclosure.HEAD_SUMS: _when_summed(policy, policy.effective_head_sums)}
        case PolicyKey.DUPLICATE_COUNTS:
            return {Disclosure.DUPLICATE_COUNTS: _when_exact(policy, policy.duplicate_counts, "under --dedup")}
        case _:
            assert_never(key)


def _when_exact(policy: Policy, is_permitted: bool, occasion: str) -> str:
    """Say when a value leaves that has no noise. A policy with an ε demands --dp, which sends no such value."""
    if policy.epsilon or not is_permitted:
        return "never"
    return occasion


def _when_summed(policy: Policy, setting: When) -> str:
    """Say when a value leaves that the server adds up over the sites."""
    if setting == "never":
        return "never"
    when = "always"
    if setting == "secure" or policy.secure:
        when = "only in a secure sum"
    if policy.epsilon:
        when += ", with noise"
    return when
