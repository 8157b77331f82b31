"""A site's gate. It stands before the guard, and holds each request to the site's policy, whatever the job said."""

from dataclasses import dataclass, replace

from fedloom.client.private_client import PrivateClient, charge
from fedloom.privacy.channel import Refusal
from fedloom.privacy.dp.accountant import PrivacyAccountant
from fedloom.privacy.secagg.masker import threshold_of
from fedloom.protocol.messages import (
    Description,
    Evaluate,
    Mask,
    Reply,
    Request,
    ShareKeys,
    SumDirections,
    SumFeatures,
    Train,
    TryScales,
)
from fedloom.runs.journal import Journal
from fedloom.sites.site.policy import Policy


@dataclass(frozen=True)
class PolicyEnforcer:
    guard: PrivateClient
    policy: Policy
    journal: Journal  # of all runs

    def answer(self, request: Request) -> Reply:
        self._check(request.request if isinstance(request, Mask) else request, is_masked=isinstance(request, Mask))
        reply = self.guard.answer(request)
        if isinstance(reply, Description) and not self.policy.label_counts:
            unscored = {"val": 0, "test": 0}
            rows, tokens, labels = reply.rows | unscored, reply.tokens | unscored, [0] * len(reply.labels)
            return replace(reply, rows=rows, tokens=tokens, labels=labels, adjacent_tags=None)
        return reply

    def _check(self, request: Request, is_masked: bool) -> None:
        policy = self.policy
        if isinstance(request, Train):
            policy.check_algorithm(request.plan.algorithm)
        if isinstance(request, SumFeatures | TryScales | SumDirections) and not policy.gives_head_sums(is_masked):
            raise Refusal("its policy keeps back `head_sums`")
        if isinstance(request, Evaluate) and not policy.label_counts:
            raise Refusal("its policy keeps back `label_counts`, which scores would show")
        # Its masks are shared at this threshold, and every peer's letters are sealed to it, so no fewer can unmask it.
        if isinstance(request, ShareKeys) and threshold_of(request) < policy.min_sites:
            raise Refusal(f"its policy demands {policy.min_sites} sites in a sum")
        # Without a total in the policy the account is still kept, so that one which is added later counts these runs.
        if isinstance(request, Train | SumDirections) and self.guard.adds_noise:
            charge(
                PrivacyAccountant(self.journal, policy.epsilon or float("inf"), policy.delta),
                request,
                "total for all runs",
            )
