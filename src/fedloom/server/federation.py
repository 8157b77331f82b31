"""The server's view of its clients: who they are, which take part in a round, and how they are asked."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from fedloom import seeds
from fedloom.algorithms.head_sample import label_rates
from fedloom.config import SPLITS, Split
from fedloom.config.decoding import ROUGES, Decoding
from fedloom.config.plan import Plan
from fedloom.errors import FedloomError, quoted_list
from fedloom.models.flat_params import ParamLayout
from fedloom.privacy.secagg.masker import survivors_of
from fedloom.protocol.base import Request, SummedRequest
from fedloom.protocol.messages import Describe, Description, Evaluate
from fedloom.reasons import DropReason, StopReason
from fedloom.runs.folder import RunFolder
from fedloom.runs.journal import Journal
from fedloom.server.accumulators import Accumulator, Failure, Gather, Metered, Runtime, Sum
from fedloom.server.secagg import Abandoned, fixed_point_step, secure_sum
from fedloom.server.sum_log import SumLog
from fedloom.server.traffic import Downloads
from fedloom.tasks.base import Scores, Task

_MAX_HEAD_CLIENTS = 256  # that the closed-form head is solved from
_MIN_HEAD_ROWS = 5  # of each label in the head's sample, below which the run warns
_SECURE_SUM_ATTEMPTS = 3
# The validation rows that text is generated for: one for so many training rows, within these bounds.
_TRAINING_ROWS_PER_ROUGE_ROW = 30
_MIN_ROUGE_ROWS = 64
_MAX_ROUGE_ROWS = 300


class Diverged(Exception):
    """Training has broken the model."""

    def __init__(self, code: StopReason, reason: str) -> None:
        super().__init__(reason)
        self.code = code


@dataclass(frozen=True)
class ClientGroup:
    """Some clients, as they describe themselves, and the runtime that reaches them."""

    runtime: Runtime
    described: dict[str, Description]

    def holding(self, split: Split) -> list[str]:
        """Return the clients that have rows in this split."""
        return [name for name, description in self.described.items() if description.rows[split]]


@dataclass(frozen=True)
class HeadSampling:
    """Which rows the closed-form head is solved from."""

    clients: list[str]
    rate: float  # the share of their rows
    label_rates: list[float] | None  # the share for each label, if rows are sampled by label


def describe_clients(runtime: Runtime, names: Iterable[str]) -> ClientGroup:
    """Ask each client how much data it holds. All must answer."""
    requests = dict.fromkeys(names, Describe())
    descriptions = Gather()
    failures = runtime.exchange(requests, descriptions)
    if failures:
        name, failure = next(iter(failures.items()))
        raise FedloomError(f"Client {name!r} could not describe its rows: {failure.reason}.")
    return ClientGroup(runtime, {name: descriptions.replies[name] for name in requests})


@dataclass
class Federation:
    """Sends requests to a run's clients, and keeps count of the failures and the bytes of the current round."""

    task: Task
    layout: ParamLayout
    clients: ClientGroup
    evaluators: Mapping[Split, ClientGroup]  # who holds each split's rows: the clients, or the server itself
    folder: RunFolder  # for the server's journal, and for updates that an aggregator needs all at once
    may_miss: int | None = None  # how many real sites a round can do without; None in a simulation
    fewest: int = 0  # the fewest members of a secure sum that every site accepts
    downloads: Downloads = field(default_factory=Downloads)
    counts_downloads: bool = True  # that takes a pass over the weights for each request
    decoding: Decoding | None = None  # how a seq2seq model generates; None leaves it to the clients' own model

    # Since `clear`:
    dropped: dict[str, Failure] = field(default_factory=dict)
    bytes_down: int = 0
    bytes_up: int = 0
    abandoned: str | None = None  # why a secure sum was given up
    overflows: int = 0  # values that were too large for a secure sum

    _failed_sums: int = field(default=0, init=False)  # secure sums in a row

    @cached_property
    def sums(self) -> SumLog:
        return SumLog(self.folder)

    @property
    def is_on_sites(self) -> bool:
        return self.may_miss is not None

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.folder.journal_path)

    def clear(self) -> None:
        """Start the counts of a new round."""
        self.dropped = {}
        self.bytes_down = 0
        self.bytes_up = 0
        self.abandoned = None
        self.overflows = 0

    def dropped_record(self) -> dict[str, dict[str, str]]:
        """Return the dropped clients as they are stored: a sentence and a code for each."""
        return {
            "dropped": {name: failure.reason for name, failure in self.dropped.items()},
            "dropped_codes": {name: str(failure.code) for name, failure in self.dropped.items()},
        }

    def ask(
        self, group: ClientGroup, requests: Mapping[str, Request], accumulator: Accumulator, *, has_others: bool = False
    ) -> Collection[str]:
        """Send the requests, add the replies to the accumulator, and return the clients that were dropped.

        If every client that was asked fails, the run stops. With `has_others` it goes on, since clients that were not
        asked may succeed in a later round.
        """
        metered = Metered(accumulator)
        failures = group.runtime.exchange(requests, metered)
        if group is self.clients:
            self._count_downloads(requests, failures)
            self.bytes_up += metered.bytes
        if len(failures) == len(requests) and not has_others:
            _stop_unless_all_absent(failures)
        self.dropped |= failures
        return failures.keys()

    def _count_downloads(self, requests: Mapping[str, Request], failures: Mapping[str, Failure]) -> None:
        """Add to `bytes_down`. A client that gave no answer is taken to have fetched nothing."""
        if self.counts_downloads:
            absent = {name for name, failure in failures.items() if failure.code == DropReason.NO_ANSWER}
            self.bytes_down += self.downloads.send({name: requests[name] for name in requests if name not in absent})

    def sum_replies(
        self,
        plan: Plan,
        requests: Mapping[str, SummedRequest],
        accumulator: Accumulator,
        *,
        has_others: bool = False,
        already_missing: int = 0,
    ) -> list[str]:
        """Ask for replies that are only summed, and return the clients that are in the sum.

        Under --secure, the accumulator gets the unmasked sum as a single reply. `already_missing` is how many sites
        have failed in an earlier step of this round, and are not asked.
        """
        quorum = 0 if self.may_miss is None else len(requests) + already_missing - self.may_miss
        if plan.secure and requests:
            return self._sum_securely(plan, requests, accumulator, quorum)
        failed = self.ask(self.clients, requests, accumulator, has_others=has_others)
        if len(requests) - len(failed) < quorum:
            causes = "; ".join(f"{name!r} failed with {failure.reason}" for name, failure in self.dropped.items())
            raise FedloomError(f"A round needs {quorum} sites, and {causes}. Remove the cause, and resume.")
        return [name for name in requests if name not in failed]

    def _sum_securely(
        self, plan: Plan, requests: Mapping[str, SummedRequest], accumulator: Accumulator, quorum: int
    ) -> list[str]:
        ask = partial(self.ask, self.clients)
        step = fixed_point_step(plan, self.clients.described.values(), len(requests))
        # A site that is restarted has lost its masks, and can take part in a new attempt. Under DP that would cost ε.
        attempts = _SECURE_SUM_ATTEMPTS if self.is_on_sites and plan.dp == "none" else 1
        dropped_before = dict(self.dropped)
        for _ in range(attempts):
            self.dropped = dict(dropped_before)
            try:
                result = secure_sum(ask, requests, self.layout, step, self.journal, quorum, self.fewest)
            except Abandoned as error:
                reason = str(error)
                self._failed_sums += 1
                continue
            accumulator.add("", result.reply)
            self.overflows += result.overflows
            self._failed_sums = 0
            return result.survivors

        # A sum that has been unmasked once may be past saving, and then only giving it up lets the run go on.
        topic = next(iter(requests.values())).topic
        was_unmasked = survivors_of(self.journal, topic) is not None
        if self.is_on_sites and self._failed_sums > 1 and not was_unmasked:
            causes = "".join(f"; {name!r} failed with {failure.reason}" for name, failure in self.dropped.items())
            raise FedloomError(f"The run cannot go on, since {reason}{causes}. Remove the cause, and resume.")
        self.abandoned = reason
        return []

    def select(self, plan: Plan, round: int) -> list[str]:
        """Return the clients that are sampled to train in this round."""
        names = self.clients.holding("train")
        count = plan.clients_a_round(len(names))
        if plan.selection == "uniform":
            return seeds.sample(names, count, plan.seed, "selection", round)
        sizes = np.array([self.clients.described[name].rows["train"] for name in names])
        generator = seeds.generator(plan.seed, "selection", round)
        indices = generator.choice(len(names), count, replace=False, p=sizes / sizes.sum())
        return [names[index] for index in sorted(indices)]

    def total_size(self, plan: Plan, names: Collection[str]) -> int:
        """Return these clients' training rows or, under --weighting uniform, their number."""
        if plan.weighting == "size":
            return sum(self.clients.described[name].rows["train"] for name in names)
        return len(names)

    def label_counts(self) -> np.ndarray:
        """Return how often each label occurs in all clients' training rows."""
        return np.asarray(np.sum([client.labels for client in self.clients.described.values()], axis=0))

    def label_shares(self, plan: Plan) -> list[float] | None:
        """Return each label's share of all training rows, if logit adjustment needs it."""
        if not plan.logit_adjust:
            return None
        counts = self.label_counts()
        shares: list[float] = (counts / counts.sum()).tolist()
        return shares

    def head_sample(self, plan: Plan) -> HeadSampling:
        """Return the clients that the closed-form head is solved from, and the shares of their rows that it takes."""
        names = seeds.sample(self.clients.holding("train"), _MAX_HEAD_CLIENTS, plan.seed, "panel")
        rows = sum(self.clients.described[name].rows["train"] for name in names)
        label_counts = np.sum([self.clients.described[name].labels for name in names], axis=0)
        if plan.release.sees_rare_labels and self.layout.bias and label_counts.any():
            return HeadSampling(names, *label_rates(label_counts, rows, plan.head_rows))
        return HeadSampling(names, min(plan.head_rows / rows, 1.0), None)

    def head_warnings(self, plan: Plan, labels: list[str]) -> list[str]:
        """Return a warning if the closed-form head's sample is likely to miss a label."""
        if not self.layout.head or plan.dp != "none":
            return []
        sampling = self.head_sample(plan)
        sampled_counts = np.sum([self.clients.described[name].labels for name in sampling.clients], axis=0)
        expected_counts = np.array(sampling.label_rates or sampling.rate) * sampled_counts
        rare = []
        for label, count, expected in zip(labels, self.label_counts(), expected_counts, strict=True):
            if round(expected, 6) < min(count, _MIN_HEAD_ROWS):
                rare.append(label)
        if not rare:
            return []
        remedy = "Raise --head-rows, or use --head-init random."
        return [f"The closed-form head will see under {_MIN_HEAD_ROWS} rows of {quoted_list(rare)}. {remedy}"]

    def rouge_rate(self) -> float:
        """Return the share of the validation rows that is sampled for ROUGE."""
        train_rows = sum(client.rows["train"] for client in self.clients.described.values())
        val_rows = sum(client.rows["val"] for client in self.evaluators["val"].described.values())
        wanted = min(max(train_rows // _TRAINING_ROWS_PER_ROUGE_ROW, _MIN_ROUGE_ROWS), _MAX_ROUGE_ROWS)
        return min(wanted / max(val_rows, 1), 1.0)

    def evaluate(
        self, weights: Tensor, group: ClientGroup, split: Split, *, with_rouge: bool = False
    ) -> tuple[Scores | None, dict[str, Scores]]:
        """Return the scores over all of a split's rows, or None if it has none, and each client's own scores.

        `with_rouge` adds ROUGE on a sample of the validation rows.
        """
        is_test = split == "test"
        score = self.task.report if is_test else self.task.scores
        sums = Sum()
        if group is self.clients:
            sums = Sum(record=lambda reply: score(reply.counts))
        rouge_rate = self.rouge_rate() if with_rouge else 0.0
        request = Evaluate(split, weights, full=is_test, decoding=self.decoding, rouge_rate=rouge_rate)
        self.ask(group, dict.fromkeys(group.holding(split), request), sums)
        for client_scores in sums.records.values():
            if client_scores.get("rouge_rows") == 0:  # none of its rows is in the sample
                client_scores.update(dict.fromkeys(ROUGES))
        counts = sums.finish()
        if not counts:
            return None, sums.records
        return score(counts), sums.records

    def evaluate_whole(self, weights: Tensor, described: Mapping[str, Description]) -> tuple[Scores, dict[str, Scores]]:
        """Return test scores over every row of clients that had no part in the run: together, and for each."""
        group = ClientGroup(self.clients.runtime, dict(described))
        all_sums = Sum()
        scores_by_client = {}
        for name, description in described.items():
            client_sums = Sum()
            for split in SPLITS:
                if description.rows[split]:
                    self.ask(group, {name: Evaluate(split, weights, full=True, decoding=self.decoding)}, client_sums)
            scores_by_client[name] = self.task.report(client_sums.finish())
            all_sums.merge(client_sums)
        return self.task.report(all_sums.finish()), scores_by_client


def _stop_unless_all_absent(failures: Mapping[str, Failure]) -> None:
    """Stop the run, given that every client that was asked has failed. Clients that only gave no answer may be back."""
    if any(failure.is_not_finite for failure in failures.values()):
        raise Diverged(StopReason.NOT_FINITE, "the model's numbers were no longer finite")
    for name in sorted(failures):
        if failures[name].code != DropReason.NO_ANSWER:
            cause = f"{name!r} with {failures[name].reason}"
            raise FedloomError(f"Every client asked failed; {cause}. Remove the cause, and resume.")
