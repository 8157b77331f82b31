"""The server's side of secure aggregation (Bonawitz et al. 2017).

It relays the clients' key shares, adds their masked replies, and removes the masks that remain.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from Crypto.Protocol.SecretSharing import Shamir
from torch import Tensor

from fedloom.config.plan import Plan
from fedloom.models.flat_params import ParamLayout
from fedloom.privacy.secagg import encoding, masks
from fedloom.privacy.secagg.masker import record_survivors, survivors_of, threshold_of
from fedloom.privacy.secagg.masks import MaskStream, Ring
from fedloom.protocol.base import Reply, Request, SummedRequest
from fedloom.protocol.messages import Description, Mask, Masked, ShareKeys, Unmask
from fedloom.runs.journal import Journal
from fedloom.server.accumulators import Accumulator, Gather

Ask = Callable[[Mapping[str, Request], Accumulator], object]

# The largest value that the heaviest client's update may hold.
_MAX_CHANGE = 16
_MAX_GRADIENT = 256


class Abandoned(Exception):
    """Too few clients lasted to the end, so the sum stays hidden."""


@dataclass(frozen=True)
class SecureSum:
    """An unmasked sum."""

    reply: Reply  # as if from one client that held all the survivors' rows
    survivors: list[str]
    overflows: int


class RingSum:
    """Adds masked replies, modulo 2³² and 2⁶⁴."""

    def __init__(self) -> None:
        self.records: dict[str, None] = {}  # the clients that are in the sum
        self._rings: list[Ring] = []

    def add(self, client: str, reply: Reply) -> None:
        assert isinstance(reply, Masked)
        self._add([reply.narrow.numpy(), reply.wide.numpy()])
        self.records[client] = None

    def partial_sums(self, request: Request, layout: ParamLayout) -> list[Tensor]:
        """Return the tensors that workers all-reduce in place."""
        assert isinstance(request, Mask)
        if not self._rings:
            narrow, wide = encoding.sizes_of(request.request, layout)
            self._rings = [np.zeros(narrow, np.int32), np.zeros(wide, np.int64)]
        return [torch.from_numpy(ring) for ring in self._rings]

    def merge(self, other: Self) -> None:
        """Add the replies that another accumulator holds."""
        self._add(other._rings)
        self.records |= other.records

    def finish(self) -> list[Ring]:
        return self._rings

    def _add(self, rings: list[Ring]) -> None:
        if not self._rings:
            self._rings = [ring.copy() for ring in rings]
            return
        for total, ring in zip(self._rings, rings, strict=False):
            total += ring


def fixed_point_step(plan: Plan, clients: Collection[Description], members: int) -> float:
    """Return what 1 stands for in a masked update. All clients share it, since each weights its update first."""
    heaviest = 1.0
    if plan.weighting == "size":
        heaviest = max(1.0, max(client.weight for client in clients) * plan.epochs)
    largest = _MAX_GRADIENT if plan.algorithm_info.sends_gradient else _MAX_CHANGE
    return heaviest * largest / masks.max_summand(32, members)


def secure_sum(
    ask: Ask,
    requests: Mapping[str, SummedRequest],
    layout: ParamLayout,
    step: float,
    journal: Journal,
    quorum: int = 0,
    fewest: int = 0,
) -> SecureSum:
    """Return the sum of the replies without seeing any one of them, or raise `Abandoned`."""
    members = list(requests)
    any_request = next(iter(requests.values()))
    topic = any_request.topic
    share_keys = ShareKeys(topic, members, step, fewest)
    needed = max(threshold_of(share_keys), quorum)

    def enough(answered: Collection[str], verb: str) -> list[str]:
        if len(answered) < needed:
            raise Abandoned(f"only {len(answered)} of {len(members)} clients {verb}, and a secure sum needs {needed}")
        return [name for name in members if name in answered]

    # 1. Share keys. After a crash, the clients answer for the survivors that they were first told of, or not at all.
    earlier_survivors = survivors_of(journal, topic)
    keys = Gather()
    ask(dict.fromkeys(earlier_survivors or members, share_keys), keys)
    sharers = enough(keys.replies, "shared their keys")

    # 2. Collect the masked replies.
    mask_requests = {}
    for name in sharers:
        shares_for_client = {peer: keys.replies[peer].encrypted_shares[name] for peer in sharers if peer != name}
        mask_requests[name] = Mask(requests[name], shares_for_client)
    masked = RingSum()
    ask(mask_requests, masked)
    survivors = enough(masked.records, "sent their parts")

    # 3. Collect the shares that unmask the sum.
    unmask = Unmask(topic, survivors)
    if earlier_survivors is None:
        record_survivors(journal, unmask)
    elif survivors != earlier_survivors:
        raise Abandoned("it was unmasked before an interruption, and not all of those clients answered again")
    unmaskings = Gather()
    ask(dict.fromkeys(survivors, unmask), unmaskings)
    complete = {name for name, reply in unmaskings.replies.items() if reply.shares.keys() >= set(sharers)}
    share_holders = enough(complete, "helped to unmask")[:needed]

    # 4. Remove each survivor's own mask, and the pairwise masks of each client that dropped out.
    pads: list[MaskStream] = []
    for name in sharers:
        shares = [(members.index(holder) + 1, unmaskings.replies[holder].shares[name]) for holder in share_holders]
        seed = Shamir.combine(shares)
        if name in masked.records:
            pads.append(replace(masks.self_mask(seed), is_added=False))
        else:
            secret = masks.private_key_from_seed(seed)
            pads += [masks.pairwise_mask(name, secret, peer, keys.replies[peer].public_key) for peer in survivors]
    narrow, wide = masked.finish()
    masks.apply(pads, [narrow, wide])
    reply, overflows = encoding.decode(any_request, narrow, wide, layout, step)
    return SecureSum(reply, survivors, overflows)
