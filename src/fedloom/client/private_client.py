"""A client under a privacy policy. It runs the protocols, keeps the account, and refuses what the policy forbids."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedloom.client.client import Client
from fedloom.client.dp_sgd import count_units
from fedloom.config import Config
from fedloom.config.plan import Release
from fedloom.privacy.channel import Keyring, Refusal
from fedloom.privacy.dp import lda_head
from fedloom.privacy.dp.accountant import DEFAULT_DELTA, MIN_NOISE_MULTIPLIER, PrivacyAccountant
from fedloom.privacy.dp.noise import add_noise
from fedloom.privacy.psi import party as counting
from fedloom.privacy.secagg import encoding, masks
from fedloom.privacy.secagg.masker import Masker
from fedloom.protocol.base import Reply, Request, SummedRequest
from fedloom.protocol.messages import (
    ApplyDedup,
    Describe,
    Description,
    DirectionSums,
    EncryptedMessage,
    Evaluate,
    Mask,
    Masked,
    PsiStep,
    ShareKeys,
    SumDirections,
    Train,
    Unmask,
)
from fedloom.runs import checkpoints
from fedloom.runs.files import wrap_io_errors
from fedloom.runs.journal import Journal
from fedloom.tasks.base import Examples, Solvable


def charge(account: PrivacyAccountant, request: SummedRequest, limit: str) -> None:
    """Spend a request's privacy cost, or refuse it. A request that is repeated is charged again."""
    cost = request.privacy_cost
    if cost is None or not _is_valid(cost):
        raise Refusal("the request does not say how it is noised")
    if not request.matches_privacy_cost():
        raise Refusal("the request would spend more than it says")
    if not account.affords(cost):
        raise Refusal(f"the request would take it past its {limit} of ε = {account.budget:g}")
    account.charge(cost)


def _is_valid(cost: Release) -> bool:
    has_enough_noise = cost.noise >= MIN_NOISE_MULTIPLIER
    return has_enough_noise and 0 < cost.rate <= 1 and cost.steps >= 1


class PrivateClient:
    def __init__(
        self,
        client: Client,
        policy: Config,
        keyring: Keyring,
        journal: Journal,
        keys: Sequence[str],
        counted: Path | None = None,
    ) -> None:
        """Under --dedup, `keys` are what the rows match by, and a site keeps the outcome in the file `counted`."""
        self.name, self.client, self._policy = client.name, client, policy
        self._masker, self._account = Masker(keyring, journal), None
        if policy.dp == "sample" and policy.epsilon:
            self._account = PrivacyAccountant(journal, policy.epsilon, policy.delta or DEFAULT_DELTA)
        own = client.examples["train"]
        rows = np.unique(own.owners).tolist()
        self._party = counting.Party(keyring, [keys[row] for row in rows]) if policy.dedup != "none" else None
        if policy.dedup == "reweight":  # should it drop out of the count, its update is still on the others' scale
            self._train_on(replace(own, weights=counting.duplicate_weights(np.ones(len(own)))))
        self._features: Tensor | None = None  # between the two sums of a noised head
        self._counted, self._is_settled = counted, False
        if counted and counted.exists():
            checkpoints.load_into(counted, {"counts": (counts := torch.empty(len(rows), dtype=torch.int64))})
            self._settle(counts.numpy())

    @property
    def adds_noise(self) -> bool:
        return self._account is not None

    def answer(self, request: Request) -> Reply:
        match request:
            case Describe():
                return self._describe()
            case Evaluate():
                if self._policy.dp != "none":
                    raise Refusal("scores on its rows would spend privacy")
                return self.client.answer(request)
            case ShareKeys():
                return self._masker.deal(request)
            case Mask():
                return self._mask(request)
            case Unmask():
                return self._masker.unmask(request)
            case PsiStep() | ApplyDedup():
                return self._count(request)
        if not isinstance(request, SummedRequest):
            raise Refusal("the request is not one for a client")
        if self._policy.secure:
            raise Refusal("it sends nothing to be summed without masks")
        return self._summand(request)

    def _describe(self) -> Description:
        """Under differential privacy the numbers of rows and of groups are taken as public, and nothing else is."""
        plain = self.client.describe()
        if self._policy.dp == "none":
            return plain
        units = 1 if self._policy.dp == "client" else count_units(self.client.examples["train"])
        rows = plain.rows["train"]
        return Description(plain.rows, dict.fromkeys(plain.tokens, 0), [0] * len(plain.labels), rows, None, units)

    def _summand(self, request: SummedRequest) -> Reply:
        """Return the client's part of a sum. Under sample-level DP, its cost is charged before anything is computed."""
        dp = self._policy.dp
        if isinstance(request, Train):
            is_for_this_dp = request.plan.dp == dp
        elif dp == "none":
            is_for_this_dp = request.privacy_cost is None
        else:
            is_for_this_dp = request.privacy_cost is not None
        if not is_for_this_dp:
            raise Refusal(f"the request is not one for --dp {dp}")
        if self._account:
            charge(self._account, request, "budget")
        if isinstance(request, SumDirections):
            return self._sum_directions(request)
        return self.client.answer(request)

    def _sum_directions(self, request: SumDirections) -> DirectionSums:
        task, runner, examples = self.client.task, self.client.runner, self.client.examples["train"]
        assert isinstance(task, Solvable)
        rows, features = np.flatnonzero(examples.draws < request.rate), self._features
        if request.centre is None or features is None:
            runner.bind(request.weights)
            features = runner.infer(examples.tokens, rows)
        self._features = features if request.centre is None else None
        units = examples.units[rows] * (self._policy.dp == "sample")
        shares = torch.from_numpy(1 / np.bincount(units)[units]).to(runner.device)
        targets = task.head_targets(examples.targets_of(rows, runner.device))
        sums = lda_head.sums(features, targets, shares, request.centre)
        if self._account:
            add_noise(sums, request.release.noise * lda_head.sensitivity(request.centre is not None))
        return DirectionSums(sums)

    def _mask(self, request: Mask) -> Masked:
        if not isinstance(request.request, SummedRequest):
            raise Refusal("the request is not one that can be masked")
        pads, deal = self._masker.pads(request.request.topic, request.letters)
        reply, layout = self._summand(request.request), self.client.runner.layout
        rings = encoding.encode(reply, layout, deal.step, len(deal.members), truncates=self._policy.dp == "client")
        masks.apply(pads, rings)
        return Masked(*map(torch.from_numpy, rings))

    def _count(self, request: PsiStep | ApplyDedup) -> EncryptedMessage | Description:
        if isinstance(request, ApplyDedup) and self._is_settled:  # its first answer was lost
            return self._describe()
        if not (party := self._party):
            raise Refusal("it is not counting duplicates")
        if isinstance(request, PsiStep):
            return EncryptedMessage(
                party.answer(counting.Turn(request.session, request.peer, request.step, request.letter))
            )
        counts = (party.keeps if self._policy.dedup == "drop" else party.counts)(request.covered).astype(np.int64)
        if self._counted:
            with wrap_io_errors(self._counted):
                checkpoints.save(self._counted, {"counts": torch.from_numpy(counts)}, {})
        self._settle(counts)
        return self._describe()

    def _settle(self, counts: np.ndarray) -> None:
        """For each row, its copies in the federation; under `drop`, 1 if it is kept and otherwise 0."""
        examples, self._party, self._is_settled = self.client.examples["train"], None, True
        rows, places = np.unique(examples.owners, return_inverse=True)
        if self._policy.dedup == "drop":
            self._train_on(examples.of_rows(rows[counts > 0]))
        else:
            self._train_on(replace(examples, weights=counting.duplicate_weights(counts)[places]))

    def _train_on(self, examples: Examples) -> None:
        self.client.examples = {**self.client.examples, "train": examples}
