"""The server's view of its clients, and the questions that it puts to them."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from fedloom import seeds
from fedloom.algorithms import ridge_head
from fedloom.config import SPLITS, Split
from fedloom.config.plan import Plan
from fedloom.errors import FedloomError, quoted_list
from fedloom.models.flat_params import ParamLayout
from fedloom.privacy.secagg.masker import survivors_of
from fedloom.protocol.base import Request, SummedRequest
from fedloom.protocol.messages import Describe, Description, Evaluate, SumFeatures, TryScales
from fedloom.reasons import DropReason, StopReason
from fedloom.runs.folder import RunFolder
from fedloom.runs.journal import Journal
from fedloom.server.accumulators import Accumulator, Failure, Metered, Runtime, Sum
from fedloom.server.secagg import Abandoned, fixed_point_step, secure_sum
from fedloom.server.traffic import Downloads
from fedloom.tasks.base import Scores, Task

_PANEL = 256  # clients, at most, that the head is solved from
_ATTEMPTS = 3
_SCALES = [2 ** (step / 3) for step in range(19)]  # 1 to 64


class Diverged(Exception):
    """Training has broken the model."""

    def __init__(self, code: StopReason, reason: str) -> None:
        super().__init__(reason)
        self.code = code


@dataclass(frozen=True)
class ClientGroup:
    """Holders of rows, and the runtime that reaches them."""

    runtime: Runtime
    described: dict[str, Description]

    def holding(self, split: Split) -> list[str]:
        return [name for name, description in self.described.items() if description.rows[split]]


def describe_clients(runtime: Runtime, names: Iterable[str]) -> ClientGroup:
    answers, names = Sum(record=lambda description: description), list(names)
    for name, failure in runtime.exchange(dict.fromkeys(names, Describe()), answers).items():
        raise FedloomError(f"Client {name!r} could not describe its rows: {failure.reason}.")
    return ClientGroup(runtime, {name: answers.records[name] for name in names})


@dataclass
class Federation:
    task: Task
    layout: ParamLayout
    clients: ClientGroup
    evaluators: Mapping[Split, ClientGroup]  # who holds the rows of val and of test: the clients, or the server itself
    folder: RunFolder  # for the server's journal, and for updates that must all be kept for a while
    may_miss: int | None = None  # on sites, how many clients a round can do without
    fewest: int = 0  # and the fewest that any of them will be summed with
    dropped: dict[str, Failure] = field(default_factory=dict)  # who failed, and why, since `clear`
    bytes_down: int = 0  # fetched by the clients since then
    bytes_up: int = 0
    abandoned: str | None = None  # why a secure sum was given up since then
    overflows: int = 0  # values that were too large for one
    downloads: Downloads = field(default_factory=Downloads)
    counts_downloads: bool = True  # it takes a pass over the weights for each request
    _failed_sums: int = field(default=0, init=False)  # in a row

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.folder.journal_path)

    def clear(self) -> None:
        self.dropped, self.bytes_down, self.bytes_up, self.abandoned, self.overflows = {}, 0, 0, None, 0

    def dropped_record(self) -> dict[str, dict[str, str]]:
        """Return the dropped clients as they are stored: a sentence and a code for each."""
        return {
            "dropped": {name: failure.reason for name, failure in self.dropped.items()},
            "dropped_codes": {name: str(failure.code) for name, failure in self.dropped.items()},
        }

    def ask(
        self,
        parties: ClientGroup,
        requests: Mapping[str, Request],
        accumulator: Accumulator,
        *,
        has_others: bool = False,
    ) -> Collection[str]:
        """A client that fails is left out, noted and returned. All failing ends the run, unless others remain."""
        failures = parties.runtime.exchange(requests, metered := Metered(accumulator))
        if parties is self.clients:
            self._count_downloads(requests, failures)
            self.bytes_up += metered.bytes
        unplanned = {name: failure for name, failure in failures.items() if failure.code != DropReason.NO_ANSWER}
        if unplanned and len(failures) == len(requests) and not has_others:
            name, failure = min(unplanned.items(), key=lambda entry: (not entry[1].is_not_finite, entry[0]))
            if failure.is_not_finite:
                raise Diverged(StopReason.NOT_FINITE, "the model's numbers were no longer finite")
            raise FedloomError(
                f"Every client asked failed; {name!r} with {failure.reason}. Remove the cause, and resume."
            )
        self.dropped |= failures
        return failures.keys()

    def _count_downloads(self, requests: Mapping[str, Request], failures: Mapping[str, Failure]) -> None:
        """Add to `bytes_down`. A client that gave no answer is taken to have fetched nothing."""
        if self.counts_downloads:
            absent = {name for name, failure in failures.items() if failure.code == DropReason.NO_ANSWER}
            self.bytes_down += self.downloads.send({name: requests[name] for name in requests if name not in absent})

    def total(
        self, plan: Plan, requests: Mapping[str, SummedRequest], accumulator: Accumulator, *, has_others: bool = False
    ) -> list[str]:
        """Ask for replies that are summed, and return who is in the sum. A secure one is added as a single reply."""
        quorum = 0 if self.may_miss is None else len(requests) - self.may_miss
        if not plan.secure or not requests:
            failed = self.ask(self.clients, requests, accumulator, has_others=has_others)
            if len(requests) - len(failed) < quorum:
                causes = "; ".join(f"{name!r} failed with {self.dropped[name].reason}" for name in failed)
                raise FedloomError(f"A round needs {quorum} sites, and {causes}. Remove the cause, and resume.")
            return [name for name in requests if name not in failed]
        return self._secure_total(plan, requests, accumulator, quorum)

    def _secure_total(
        self, plan: Plan, requests: Mapping[str, SummedRequest], accumulator: Accumulator, quorum: int
    ) -> list[str]:
        ask, step = (
            partial(self.ask, self.clients),
            fixed_point_step(plan, self.clients.described.values(), len(requests)),
        )
        is_real, earlier = self.may_miss is not None, dict(self.dropped)
        # A site that is restarted has lost its masks, and can take part in a new attempt. Under DP that would cost ε.
        for _ in range(_ATTEMPTS if is_real and plan.dp == "none" else 1):
            self.dropped = dict(earlier)
            try:
                total = secure_sum(ask, requests, self.layout, step, self.journal, quorum, self.fewest)
            except Abandoned as error:
                why, self._failed_sums = str(error), self._failed_sums + 1
                continue
            accumulator.add("", total.reply)
            self.overflows, self._failed_sums = self.overflows + total.overflows, 0
            return total.survivors
        # A sum that has been unmasked once may be past saving, and then only giving it up lets the run go on.
        is_spent = survivors_of(self.journal, next(iter(requests.values())).topic) is not None
        if is_real and self._failed_sums > 1 and not is_spent:
            causes = "".join(f"; {name!r} failed with {failure.reason}" for name, failure in self.dropped.items())
            raise FedloomError(f"The run cannot go on, since {why}{causes}. Remove the cause, and resume.")
        self.abandoned = why
        return []

    def without_head(self) -> FedloomError:
        return FedloomError(f"The head could not be solved, since {self.abandoned}. Remove the cause, and resume.")

    def select(self, plan: Plan, round: int) -> list[str]:
        """The clients that train in this round."""
        names = self.clients.holding("train")
        count = plan.clients_a_round(len(names))
        if plan.selection == "uniform":
            return seeds.sample(names, count, plan.seed, "selection", round)
        sizes = np.array([self.clients.described[name].rows["train"] for name in names])
        random = seeds.generator(plan.seed, "selection", round)
        return [names[at] for at in sorted(random.choice(len(names), count, replace=False, p=sizes / sizes.sum()))]

    def size(self, plan: Plan) -> int:
        """What the clients' control variates are weighted by, in all."""
        rows = [client.rows["train"] for client in self.clients.described.values()]
        return sum(rows) if plan.weighting == "size" else sum(map(bool, rows))

    def label_counts(self) -> np.ndarray:
        """In all training rows."""
        return np.asarray(np.sum([client.labels for client in self.clients.described.values()], axis=0))

    def label_shares(self, plan: Plan) -> list[float] | None:
        """What logit adjustment measures a client's mix against."""
        return (self.label_counts() / self.label_counts().sum()).tolist() if plan.logit_adjust else None

    def _head_sample(self, plan: Plan) -> tuple[list[str], float]:
        """The clients that the head is solved from, and the share of their rows."""
        panel = seeds.sample(self.clients.holding("train"), _PANEL, plan.seed, "panel")
        return panel, min(plan.head_rows / sum(self.clients.described[name].rows["train"] for name in panel), 1.0)

    def head_warnings(self, plan: Plan, labels: list[str]) -> list[str]:
        """A warning of labels that the head's sample may miss."""
        if not self.layout.head or plan.dp != "none":
            return []
        (panel, rate), described = self._head_sample(plan), self.clients.described
        held, asked = self.label_counts(), np.sum([described[name].labels for name in panel], axis=0)
        rare = [label for label, rows, seen in zip(labels, held, asked * rate, strict=True) if seen < min(rows, 5)]
        remedy = "Raise --head-rows, or use --head-init random."
        return [f"The solved head will see under 5 rows of {quoted_list(rare)}. {remedy}"] if rare else []

    def solve_head(self, weights: Tensor, plan: Plan, round: int) -> tuple[Scores | None, dict[str, Scores]]:
        """Write the ridge solution into the last layer, scaled so that its outputs serve as logits.

        Return an account of it, and each client's loss under it, estimated as if each row had been left out.
        If a secure sum is abandoned, the head stays as it was.
        """
        assert self.layout.head
        (panel, rate), sums = self._head_sample(plan), Sum(record=lambda reply: float(reply.xx[-1]))
        if not self.total(plan, dict.fromkeys(panel, SumFeatures(round, rate, weights)), sums):
            return None, {}
        if not (rows := math.ceil(sums.finish()["xx"][-1] - 1e-6)):
            raise FedloomError(f"No row fell into the sample of --head-rows {plan.head_rows}. Raise it.")
        solution = ridge_head.solve(**sums.finish())
        weight, bias = (slot.of(weights) for slot in self.layout.head)
        before = weight.clone(), bias.clone()
        weight.copy_(solution.weight)
        bias.copy_(solution.bias)

        losses, trial = (
            Sum(record=lambda reply: reply.losses),
            TryScales(round, rate, weights, _SCALES, solution.leverage),
        )
        if not self.total(plan, dict.fromkeys(panel, trial), losses):
            weight.copy_(before[0])
            bias.copy_(before[1])
            return None, {}
        scale = _SCALES[best := int(losses.finish()["losses"].argmin())]
        weight.mul_(scale)
        bias.mul_(scale)
        own = {
            name: {"head_count": math.ceil(count - 1e-6), "head_loss": float(each[best]) / count}
            for name, each in losses.records.items()
            if not plan.secure and (count := sums.records.get(name))
        }
        return {"rows": rows, "penalty": solution.penalty, "scale": scale, "fit": solution.fit}, own

    def evaluate(self, weights: Tensor, parties: ClientGroup, split: Split) -> tuple[Scores | None, dict[str, Scores]]:
        """The scores over all of a split's rows (None if it has none), and over each client's own."""
        score = self.task.report if split == "test" else self.task.scores
        tallies = Sum(record=(lambda metric_counts: score(metric_counts.counts)) if parties is self.clients else None)
        self.ask(parties, dict.fromkeys(parties.holding(split), Evaluate(split, weights, split == "test")), tallies)
        counts = tallies.finish()
        return score(counts) if counts else None, tallies.records

    def evaluate_whole(self, weights: Tensor, described: Mapping[str, Description]) -> tuple[Scores, dict[str, Scores]]:
        """As for a test, over every row of these clients, which have had no part in the run."""
        parties, total, own = ClientGroup(self.clients.runtime, dict(described)), Sum(), {}
        for name, description in described.items():
            tallies = Sum()
            for split in (split for split in SPLITS if description.rows[split]):
                self.ask(parties, {name: Evaluate(split, weights, full=True)}, tallies)
            own[name] = self.task.report(tallies.finish())
            total.merge(tallies)
        return self.task.report(total.finish()), own
