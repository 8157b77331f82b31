"""A dry run lists what leaves a site under each policy key that any request declares."""

import pytest

from fedloom.config.policy_keys import PolicyKey
from fedloom.protocol.base import MESSAGE_TYPES, Request
from fedloom.protocol.messages import Description
from fedloom.sites.site.dry_run import Disclosure, list_disclosures
from fedloom.sites.site.policy import Policy

NO_DP = "unless the run has --dp"
NO_LIST = "if the server declares no list"
MASKED = "only in a secure sum"
NOISED = "always, with noise"
LOW_RANK = "in low-rank rounds"


def listed():
    return [row["what"] for row in list_disclosures(Policy(), has_labels=True, has_targets=True)]


@pytest.mark.parametrize(
    ("policy", "has_labels", "expected"),
    [
        (
            {},
            True,
            ["always", NO_DP, "always", "always", NO_LIST, NO_DP, MASKED, NO_DP, "under --dedup", LOW_RANK, "never"],
        ),
        ({"secure": True, "duplicate_counts": False}, False, ["always", NO_DP, MASKED, MASKED, NO_DP, *["never"] * 3]),
        (
            {"label_counts": False, "label_names": False, "head_sums": "always", "embedding_updates": "never"},
            True,
            ["always", NO_DP, "always", "never", "never", "never", MASKED, "never", "under --dedup", LOW_RANK, "never"],
        ),
        (
            {"epsilon": 8.0},
            True,
            ["always", "never", NOISED, NOISED, "never", "never", f"{MASKED}, with noise", *["never"] * 4],
        ),
    ],
)
def test_each_row_says_when_it_leaves_under_the_policy(policy, has_labels, expected):
    rows = list_disclosures(Policy(**policy), has_labels=has_labels)
    assert [row["when"] for row in rows] == expected


@pytest.mark.parametrize("key", PolicyKey)
def test_each_policy_key_has_rows_that_are_listed_because_a_request_declares_it(key, monkeypatch):
    assert listed() == [disclosure.value for disclosure in Disclosure]
    for message_type in MESSAGE_TYPES.values():
        if issubclass(message_type, Request) and message_type.policy_key is key:
            monkeypatch.setattr(message_type, "policy_key", None)
    assert len(listed()) < len(Disclosure)


def test_a_request_with_a_new_policy_key_cannot_be_left_out(monkeypatch):
    class SendVocabulary(Request):
        reply_type = Description
        policy_key = "vocabulary"

    monkeypatch.setitem(MESSAGE_TYPES, "SendVocabulary", SendVocabulary)
    with pytest.raises(AssertionError, match="vocabulary"):
        listed()
