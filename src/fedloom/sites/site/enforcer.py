"""Check each request against the site's own policy, whatever the job said."""

import math
from dataclasses import dataclass, replace

from fedloom.client.private_client import PrivateClient, charge
from fedloom.config.training import MAX_BEAMS
from fedloom.privacy.channel import Refusal
from fedloom.privacy.dp.accountant import PrivacyAccountant
from fedloom.privacy.secagg.masker import threshold_of
from fedloom.protocol.base import Reply, Request, SummedRequest
from fedloom.protocol.messages import DeliverModel, Description, Evaluate, Mask, ShareKeys, Train
from fedloom.runs.journal import Journal
from fedloom.sites.site.policy import Policy


def check_request(policy: Policy, request: object, *, is_masked: bool = False) -> None:
    """Raise `Refusal` unless the policy permits the request, and the request inside it if it has one."""
    if not isinstance(request, Request):
        raise Refusal("the message is not a request")
    policy.check_permission(request.policy_key, is_masked=is_masked)
    if isinstance(request, Mask):
        check_request(policy, request.request, is_masked=True)
    if isinstance(request, Train):
        policy.check_algorithm(request.plan.algorithm)
    if isinstance(request, Evaluate | DeliverModel) and request.decoding and request.decoding.beams > MAX_BEAMS:
        raise Refusal(f"the request asks for more than {MAX_BEAMS} beams")
    # The site's masks are shared at this threshold, so no fewer sites than that can unmask its reply.
    if isinstance(request, ShareKeys) and threshold_of(request) < policy.min_sites:
        raise Refusal(f"its policy demands {policy.min_sites} sites in a sum")


def without_mask(request: Request) -> Request:
    """Return the request inside a `Mask`, or any other request as it is."""
    if isinstance(request, Mask):
        return request.request
    return request


@dataclass(frozen=True)
class PolicyEnforcer:
    """Wraps a site's client, so that it answers only what the site's policy permits."""

    client: PrivateClient
    policy: Policy
    journal: Journal  # of the privacy that all runs with this kit have spent

    def answer(self, request: Request) -> Reply:
        """Return the client's reply, without what the policy withholds. Raise `Refusal` if it forbids the request."""
        check_request(self.policy, request)
        self._charge_total(without_mask(request))
        reply = self.client.answer(request)
        if isinstance(reply, Description) and not self.policy.label_counts:
            return _without_label_counts(reply)
        return reply

    def _charge_total(self, request: Request) -> None:
        """Charge a noised request to the site's total over all runs.

        The account is kept even if the policy has no total, so that one which is added later counts these runs.
        """
        if not self.client.adds_noise or not isinstance(request, SummedRequest):
            return
        accountant = PrivacyAccountant(self.journal, self.policy.epsilon or math.inf, self.policy.delta)
        charge(accountant, request, "total for all runs")


def _without_label_counts(description: Description) -> Description:
    """Return the description without its labels, and without held-out rows, so that the site is not asked to score."""
    no_held_out_rows = {"val": 0, "test": 0}
    return replace(
        description,
        rows=description.rows | no_held_out_rows,
        tokens=description.tokens | no_held_out_rows,
        labels=[0] * len(description.labels),
        adjacent_tags=None,
        target_counts=None,
    )
