"""A client's side of secure aggregation (Bonawitz et al. 2017).

It hides its input under a self mask, and under a pairwise mask for each peer that cancels against that peer's. It sends
Shamir shares of the seeds of both to all members, so that the survivors can remove the masks that did not cancel.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from Crypto.Protocol.SecretSharing import Shamir

from fedloom.privacy.channel import Keyring, Refusal
from fedloom.privacy.secagg import masks
from fedloom.privacy.secagg.masks import SEED_BYTES, MaskStream
from fedloom.protocol.messages import KeyShares, ShareKeys, Unmask, Unmasking
from fedloom.runs.journal import Journal


class _Seeds(NamedTuple):
    """A client's two secrets for one sum."""

    self_mask: bytes
    private_key: bytes  # from which its pairwise masks come


@dataclass
class _SumState:
    """What a client holds of one sum."""

    terms: ShareKeys
    seeds: _Seeds | None  # None once they have been used
    shares: dict[str, bytes] = field(default_factory=dict)  # of each member's two seeds, end to end

    @property
    def context(self) -> str:
        """Return the encryption context. Shares open only for a client with the same members, scale and threshold."""
        terms = self.terms
        return json.dumps(["secure sum 1", terms.topic, terms.members, terms.step, terms.fewest])


class Masker:
    """A client's part in the protocol's three rounds: ShareKeys, MaskedInputCollection and Unmasking."""

    def __init__(self, keyring: Keyring, journal: Journal) -> None:
        self._keyring = keyring
        self._journal = journal
        self._state: _SumState | None = None

    def share_keys(self, request: ShareKeys) -> KeyShares:
        """Begin a sum: make two new seeds, and return an encrypted share of both for each peer."""
        members = request.members
        name = self._keyring.name
        threshold = threshold_of(request)
        has_repeats = len(set(members)) != len(members)
        if name not in members or has_repeats or len(members) < threshold:
            raise Refusal(f"a secure sum needs it and at least {threshold - 1} others, each named once")

        seeds = _Seeds(os.urandom(SEED_BYTES), os.urandom(SEED_BYTES))
        public_key = bytes(masks.private_key_from_seed(seeds.private_key).public_key)
        mask_shares = Shamir.split(threshold, len(members), seeds.self_mask)
        key_shares = Shamir.split(threshold, len(members), seeds.private_key)
        shares = {}
        for member, (_, mask_share), (_, key_share) in zip(members, mask_shares, key_shares, strict=True):
            shares[member] = mask_share + key_share

        state = _SumState(request, seeds)
        state.shares[name] = shares.pop(name)
        self._state = state
        encrypted_shares = {
            peer: self._keyring.seal(peer, state.context, share + public_key) for peer, share in shares.items()
        }
        return KeyShares(public_key, encrypted_shares)

    def take_masks(self, topic: str, encrypted_shares: Mapping[str, bytes]) -> tuple[list[MaskStream], ShareKeys]:
        """Return the masks for one reply, and the terms of the sum.

        It gives them only once, since two replies under the same masks would show their difference.
        """
        state = self._state_of(topic)
        seeds = state.seeds
        state.seeds = None
        if seeds is None:
            raise Refusal("it has used these masks already")
        sharing_members = len(encrypted_shares) + 1
        if sharing_members < threshold_of(state.terms):
            raise Refusal(f"only {sharing_members} of {len(state.terms.members)} members sent their shares")

        private_key = masks.private_key_from_seed(seeds.private_key)
        all_masks = [masks.self_mask(seeds.self_mask)]
        for peer, ciphertext in encrypted_shares.items():
            plaintext = self._keyring.open(peer, state.context, ciphertext)
            state.shares[peer] = plaintext[: 2 * SEED_BYTES]
            peer_public_key = plaintext[2 * SEED_BYTES :]
            all_masks.append(masks.pairwise_mask(self._keyring.name, private_key, peer, peer_public_key))
        return all_masks, state.terms

    def unmask(self, request: Unmask) -> Unmasking:
        """Return its share of each survivor's self mask, and of each dropped member's private key.

        Two sums over different survivors would give away their difference, so the journal holds it to one set.
        """
        survivors = set(request.survivors)
        earlier_survivors = survivors_of(self._journal, request.topic)
        if earlier_survivors is not None and set(earlier_survivors) != survivors:
            raise Refusal(f"it has answered for other survivors in {request.topic}")
        state = self._state_of(request.topic)
        if self._keyring.name not in survivors or not survivors <= state.shares.keys():
            raise Refusal("the survivors are not it and others that shared keys with it")
        if len(survivors) < threshold_of(state.terms):
            raise Refusal(f"only {len(survivors)} of {len(state.terms.members)} members survive")
        if earlier_survivors is None:
            record_survivors(self._journal, request)

        revealed = {}
        for member, share in state.shares.items():
            if member in survivors:
                revealed[member] = share[:SEED_BYTES]
            else:
                revealed[member] = share[SEED_BYTES:]
        return Unmasking(revealed)

    def _state_of(self, topic: str) -> _SumState:
        if self._state is None or self._state.terms.topic != topic:
            raise Refusal(f"it has sent no shares for {topic}")
        return self._state


def threshold_of(terms: ShareKeys) -> int:
    """Return how many members must survive for this sum to be unmasked."""
    return max(masks.threshold(len(terms.members)), terms.fewest)


def survivors_of(journal: Journal, topic: str) -> list[str] | None:
    """Return the survivors for whom this sum has been unmasked, or None if it has not been."""
    for entry in journal.entries("survivors"):
        if entry["topic"] == topic:
            return list(entry["survivors"])
    return None


def record_survivors(journal: Journal, request: Unmask) -> None:
    """Record the survivors for whom a sum is about to be unmasked."""
    journal.add("survivors", topic=request.topic, survivors=request.survivors)
