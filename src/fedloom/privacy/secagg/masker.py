"""A client's side of a secure sum (Bonawitz et al. 2017).

It hides its numbers under a mask of its own, and one for each peer that cancels against that peer's. It shares the
seeds of both among all members, so that the survivors can take off the masks that did not cancel.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from Crypto.Protocol.SecretSharing import Shamir

from fedloom.privacy.channel import Keyring, Refusal
from fedloom.privacy.secagg import masks
from fedloom.privacy.secagg.masks import SEED, Pad
from fedloom.protocol.messages import KeyShares, ShareKeys, Unmask, Unmasking
from fedloom.runs.journal import Journal


@dataclass
class _Hand:
    """What a client holds of one sum."""

    deal: ShareKeys
    seeds: tuple[bytes, bytes] | None  # of its own mask and of its key, until they have been used
    shares: dict[str, bytes] = field(default_factory=dict)  # of each member's two seeds, end to end

    @property
    def context(self) -> str:
        """A letter opens only for a client that was told of the same members, scale and threshold."""
        return json.dumps(["secure sum 1", self.deal.topic, self.deal.members, self.deal.step, self.deal.fewest])


class Masker:
    def __init__(self, keyring: Keyring, journal: Journal) -> None:
        self._keyring, self._journal = keyring, journal
        self._hand: _Hand | None = None

    def deal(self, request: ShareKeys) -> KeyShares:
        members, name, needed = request.members, self._keyring.name, threshold_of(request)
        if name not in members or len(set(members)) != len(members) or len(members) < needed:
            raise Refusal(f"a secure sum needs it and at least {needed - 1} others, each named once")
        seeds = os.urandom(SEED), os.urandom(SEED)
        public_key, hand = bytes(masks.secret_key(seeds[1]).public_key), _Hand(request, seeds)
        own, key = (Shamir.split(needed, len(members), seed) for seed in seeds)
        shares = {member: first + second for member, (_, first), (_, second) in zip(members, own, key, strict=True)}
        hand.shares[name], self._hand = shares.pop(name), hand
        seal = self._keyring.seal
        return KeyShares(
            public_key, {peer: seal(peer, hand.context, both + public_key) for peer, both in shares.items()}
        )

    def pads(self, topic: str, letters: Mapping[str, bytes]) -> tuple[list[Pad], ShareKeys]:
        """The masks for one reply, and the terms of the sum. Two replies under them would show their difference."""
        hand = self._holding(topic)
        seeds, hand.seeds, members = hand.seeds, None, hand.deal.members
        if seeds is None:
            raise Refusal("it has used these masks already")
        if len(letters) + 1 < threshold_of(hand.deal):
            raise Refusal(f"only {len(letters) + 1} of {len(members)} members dealt their shares")
        secret, pads = masks.secret_key(seeds[1]), [masks.own_pad(seeds[0])]
        for peer, letter in letters.items():
            opened = self._keyring.open(peer, hand.context, letter)
            hand.shares[peer] = opened[: 2 * SEED]
            pads.append(masks.pair_pad(self._keyring.name, secret, peer, opened[2 * SEED :]))
        return pads, hand.deal

    def unmask(self, request: Unmask) -> Unmasking:
        """Two sums over different survivors would give away their difference, so the journal holds it to one set."""
        survivors, earlier = set(request.survivors), survivors_of(self._journal, request.topic)
        if earlier is not None and set(earlier) != survivors:
            raise Refusal(f"it has answered for other survivors in {request.topic}")
        hand = self._holding(request.topic)
        if self._keyring.name not in survivors or not survivors <= hand.shares.keys():
            raise Refusal("the survivors are not it and others that dealt with it")
        if len(survivors) < threshold_of(hand.deal):
            raise Refusal(f"only {len(survivors)} of {len(hand.deal.members)} members survive")
        if earlier is None:
            note_survivors(self._journal, request)
        return Unmasking(
            {name: both[:SEED] if name in survivors else both[SEED:] for name, both in hand.shares.items()}
        )

    def _holding(self, topic: str) -> _Hand:
        if self._hand is None or self._hand.deal.topic != topic:
            raise Refusal(f"it has dealt no shares for {topic}")
        return self._hand


def threshold_of(deal: ShareKeys) -> int:
    return max(masks.threshold(len(deal.members)), deal.fewest)


def survivors_of(journal: Journal, topic: str) -> list[str] | None:
    return next((entry["survivors"] for entry in journal.entries("survivors") if entry["topic"] == topic), None)


def note_survivors(journal: Journal, request: Unmask) -> None:
    journal.add("survivors", topic=request.topic, survivors=request.survivors)
