"""Hold the terms of a secure sum to the pinned plan. The site derives each number itself, and refuses any other."""

import math
from dataclasses import dataclass

from fedloom.algorithms import head_from_sums, head_sample, small_sums, summands
from fedloom.algorithms.clipping import clip_of
from fedloom.config.plan import Plan
from fedloom.models.flat_params import ParamLayout
from fedloom.privacy.channel import Refusal
from fedloom.protocol import messages
from fedloom.protocol.base import HeadRequest, Request, SummedRequest
from fedloom.protocol.messages import Evaluate, Train
from fedloom.protocol.secure import Mask, SumCounts
from fedloom.sites.site.model_copy import LogState
from fedloom.sites.site.pinned_plan import Totals
from fedloom.sites.site.policy import Policy


def check_members(terms: Mask, name: str, sites: list[str], fewest: int) -> None:
    """Refuse a sum that the site is not in, or to which fewer sites add their rows than any of them demands."""
    request_round = getattr(terms.request, "round", 0)
    _require(type(terms.round) is int and type(request_round) is int, "round")  # True is equal to 1
    if name not in terms.turns or not terms.turns.keys() <= set(sites):
        raise Refusal("the sum's members are not it and other sites of the run")
    if not isinstance(terms.request, Train):
        _require(terms.step == 1 and not any(terms.turns.values()), "terms")
    contributors = set(terms.turns)
    if isinstance(terms.request, SumCounts):
        contributors &= set(terms.request.trainers)
    if len(contributors) < fewest:
        raise Refusal(f"the sites' policies demand {fewest} sites in a sum, which `min_sites` can lower")


@dataclass(frozen=True)
class SumChecks:
    """The checks of a request for a sum, given what the site has verified."""

    name: str
    policy: Policy
    plan: Plan
    totals: Totals
    layout: ParamLayout
    log: LogState | None  # None if the site takes the server's weights, so that it follows no log

    def check(self, terms: Mask) -> None:
        """Raise `Refusal` unless the plan has this sum at this point."""
        request = terms.request
        if isinstance(request, Evaluate):
            self._check_evaluate(request)
            return
        if not isinstance(request, Train | HeadRequest):
            raise Refusal("the request is not one that can be masked")
        _require(terms.round == request.round and 0 <= request.round <= self.plan.rounds, "round")
        _require(terms.turns.keys() <= set(self.totals.trainers), "members")
        if self.log:
            _require(not self.log.has_thresholds and self.log.round <= request.round, "model")
        if isinstance(request, Train):
            self._check_train(terms, request)
        else:
            self._check_head(terms, request)

    def _check_train(self, terms: Mask, request: Train) -> None:
        plan = self.plan
        total = self.totals.total
        is_low_rank = isinstance(request, messages.SumLeftFactors | messages.SumRightFactors)
        _require(is_low_rank == bool(plan.rank) and request.control is None, "kind")
        _require(request.round > 0, "round")
        _require(request.label_shares == summands.label_shares(plan, total), "label shares")
        if self.log is not None:  # before the scale, which follows from it
            _require(request.clip == clip_of(plan, self.log.median_norm), "clipping norm")
        _require(math.isclose(terms.step, summands.fixed_point_step(request, total, len(terms.turns))), "scale")
        if self.log is None:
            return
        _require(terms.turns[self.name] == self.log.turn, "place in its rows")
        if isinstance(request, messages.SumRightFactors):
            self._check_follows(terms, messages.SumLeftFactors)
        else:
            _require(self.log.round < request.round, "order")

    def _check_head(self, terms: Mask, request: HeadRequest) -> None:
        plan = self.plan
        total = self.totals.total
        _require(head_from_sums.may_set_head_in(self.layout, plan, request.round), "round")
        if not isinstance(request, messages.RidgeRequest):
            _require(request.rate == head_sample.noised_head_rate(plan, total), "sample")
            return
        rate, label_rates = head_sample.head_rates(plan, total, has_bias=self.layout.bias is not None)
        _require((request.rate, request.label_rates) == (rate, label_rates), "sample")
        if not self.policy.accepts_small_sums:
            _require(rate == 1 or rate <= small_sums.MAX_SAMPLE_RATE, "sample")
        if isinstance(request, messages.SumFeatures):
            _require(request.only_diagonal == (plan.head_init == "means"), "kind")
        elif isinstance(request, messages.TryScales):
            _require(request.scales == head_from_sums.scales_of(self.layout, plan), "scales")
            is_calibrated = head_from_sums.is_calibrated(self.layout, plan)
            self._check_follows(terms, messages.CountOutputs if is_calibrated else messages.SumFeatures)
        else:
            self._check_follows(terms, messages.SumFeatures)

    def _check_evaluate(self, request: Evaluate) -> None:
        total = self.totals.total
        _require(request.split in ("val", "test"), "split")
        rouge_rate = head_sample.rouge_rate(total.rows["train"], total.rows["val"])
        _require(not request.rouge_rate or (request.split, request.rouge_rate) == ("val", rouge_rate), "sample")
        if not self.policy.accepts_small_sums and not small_sums.can_sum_scores(total, request.split):
            raise Refusal(f"its policy keeps back `small_sums`, and the {request.split} rows are too few to score")

    def _check_follows(self, terms: Mask, kind: type[Request]) -> None:
        """Refuse a sum unless the one before it is of this kind, and of the same round and members."""
        if self.log is None:
            return
        last = self.log.last_terms
        _require(last is not None and isinstance(last.request, kind), "order")
        assert last and isinstance(last.request, SummedRequest)
        _require((last.request.round, last.turns) == (terms.round, terms.turns), "order")


def _require(is_as_planned: bool, what: str) -> None:
    if not is_as_planned:
        raise Refusal(f"the request departs from the plan in its {what}")
