"""A kit's files as a release wrote them. Its keys and certificates are standard PEM, and are made anew."""

import json

import pytest

import fedloom
from fedloom.client.policy import read_policy
from fedloom.runs.journal import Journal
from fedloom.runtimes.sites.kit import open_kit

POLICY = {
    "version": 1,
    "models": ["org/model"],
    "tasks": ["classify", "tag", "seq2seq", "lm"],
    "plugins": ["module:Name"],
    "label_names": False,
    "label_counts": False,
    "duplicate_counts": False,
    "head_sums": "never",
    "embedding_updates": "secure",
    "secure": True,
    "min_sites": 3,
    "epsilon": 8,
    "delta": 1e-6,
}
SPENT = '{"format": 1, "kind": "release", "release": {"noise": 6.0, "rate": 1.0, "steps": 1}, "epsilon": 0.5963}\n'


def test_a_kit_of_format_1_keeps_its_members_its_policy_and_what_it_has_spent(kits):
    sites = {"a": {"identity": "site-0123456789abcdef", "key": "ab" * 32}}
    card = {"format": 1, "federation": "fedloom-0", "host": "fl.example.org", "port": 443, "name": "a", "sites": sites}
    (kits / "a/kit.json").write_text(json.dumps(card))
    (kits / "a/policy.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in POLICY.items()))
    (kits / "a/journal.jsonl").write_text(SPENT)
    kit = open_kit(kits / "a", is_server=False)
    assert (kit.address, bytes(kit.keyring().pinned["a"])) == ("fl.example.org:443", b"\xab" * 32)
    assert read_policy(kits / "a/policy.toml").model_dump(include=set(POLICY)) == POLICY
    assert Journal(kits / "a/journal.jsonl").spent(()) == pytest.approx(0.5963)


def test_a_request_of_format_1_is_signed(kits, tmp_path):
    fedloom.provision(tmp_path / "d", request="d")
    csr = json.loads((tmp_path / "d/request.json").read_text())["csr"]
    (tmp_path / "old.json").write_text(json.dumps({"format": 1, "name": "d", "csr": csr, "key": "cd" * 32}))
    fedloom.provision(kits, sign=tmp_path / "old.json")
    assert bytes(open_kit(kits / "a", is_server=False).keyring().pinned["d"]) == b"\xcd" * 32
