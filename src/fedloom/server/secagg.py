"""The server's side of a secure sum: it carries the shares, adds masked replies, and takes off what masks remain."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from Crypto.Protocol.SecretSharing import Shamir
from torch import Tensor

from fedloom.config.plan import Plan
from fedloom.models.flat_params import ParamLayout
from fedloom.privacy.secagg import encoding, masks
from fedloom.privacy.secagg.masker import note_survivors, survivors_of, threshold_of
from fedloom.privacy.secagg.masks import Pad, Ring
from fedloom.protocol.base import Reply, Request, SummedRequest
from fedloom.protocol.messages import Description, Mask, Masked, ShareKeys, Unmask
from fedloom.runs.journal import Journal
from fedloom.server.accumulators import Accumulator, Gather

Ask = Callable[[Mapping[str, Request], Accumulator], object]

_LARGEST_CHANGE, _LARGEST_GRADIENT = 16, 256  # in a value of the heaviest update


class Abandoned(Exception):
    """Too few clients lasted, so the sum stays hidden."""


@dataclass(frozen=True)
class Total:
    reply: Reply
    survivors: list[str]
    overflows: int


class RingSum:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self._rings: list[Ring] = []

    def add(self, client: str, reply: Reply) -> None:
        assert isinstance(reply, Masked)
        self._add([reply.narrow.numpy(), reply.wide.numpy()])
        self.names.add(client)

    def merge(self, other: Self) -> None:
        self._add(other._rings)
        self.names |= other.names

    def sums(self, narrow: int, wide: int) -> list[Tensor]:
        """What workers add up among themselves, in place."""
        self._rings = self._rings or [np.zeros(narrow, np.int32), np.zeros(wide, np.int64)]
        return list(map(torch.from_numpy, self._rings))

    def finish(self) -> list[Ring]:
        return self._rings

    def _add(self, rings: list[Ring]) -> None:
        for total, ring in zip(self._rings, rings, strict=False):
            total += ring
        self._rings = self._rings or [ring.copy() for ring in rings]


def fixed_point_step(plan: Plan, clients: Collection[Description], members: int) -> float:
    """The scale that all clients share, since each weights its update before it is masked."""
    heaviest = max(1.0, max(client.weight for client in clients) * plan.epochs) if plan.weighting == "size" else 1.0
    largest = _LARGEST_GRADIENT if plan.algorithm_info.sends_gradient else _LARGEST_CHANGE
    return heaviest * largest / masks.room(32, members)


def secure_sum(
    ask: Ask,
    requests: Mapping[str, SummedRequest],
    layout: ParamLayout,
    step: float,
    journal: Journal,
    quorum: int = 0,
    fewest: int = 0,
) -> Total:
    members, any_request = list(requests), next(iter(requests.values()))
    deal = ShareKeys(topic := any_request.topic, members, step, fewest)
    needed = max(threshold_of(deal), quorum)

    def lasting(answered: Mapping[str, Any] | set[str], verb: str) -> list[str]:
        if len(answered) < needed:
            raise Abandoned(f"only {len(answered)} of {len(members)} clients {verb}, and a secure sum needs {needed}")
        return [name for name in members if name in answered]

    # After a crash, the clients answer for the survivors that they were first told of, or not at all.
    earlier, dealt, masked, unmasked = survivors_of(journal, topic), Gather(), RingSum(), Gather()
    ask(dict.fromkeys(earlier or members, deal), dealt)
    dealers = lasting(dealt.replies, "dealt their shares")
    inboxes = {name: {peer: dealt.replies[peer].letters[name] for peer in dealers if peer != name} for name in dealers}
    ask({name: Mask(requests[name], inboxes[name]) for name in dealers}, masked)
    unmask = Unmask(topic, survivors := lasting(masked.names, "sent their parts"))
    if earlier is None:
        note_survivors(journal, unmask)
    elif survivors != earlier:
        raise Abandoned("it was unmasked before an interruption, and not all of those clients answered again")
    ask(dict.fromkeys(survivors, unmask), unmasked)
    whole = {name for name, reply in unmasked.replies.items() if reply.shares.keys() >= set(dealers)}
    helpers = lasting(whole, "helped to unmask")[:needed]

    pads: list[Pad] = []
    for name in dealers:
        seed = Shamir.combine([(members.index(each) + 1, unmasked.replies[each].shares[name]) for each in helpers])
        if name in masked.names:
            pads.append(replace(masks.own_pad(seed), is_added=False))
        else:  # its own part would have cancelled what the survivors added for it
            secret = masks.secret_key(seed)
            pads += [masks.pair_pad(name, secret, peer, dealt.replies[peer].public_key) for peer in survivors]
    narrow, wide = masked.finish()
    masks.apply(pads, [narrow, wide])
    reply, overflows = encoding.decode(any_request, narrow, wide, layout, step)
    return Total(reply, survivors, overflows)
