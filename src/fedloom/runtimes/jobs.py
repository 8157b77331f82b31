"""Turn requests into jobs: small clients that train in groups which share a pass, and each other client alone."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from fedloom.algorithms.diagnostics import UpdateSketcher
from fedloom.client.client import Client
from fedloom.client.shared_pass import Member, summed_update, update_with_parts
from fedloom.models.runner import ModelRunner
from fedloom.protocol.base import Reply, Request
from fedloom.protocol.messages import Evaluate, SumFeatures, Train
from fedloom.runtimes.balance import balance
from fedloom.runtimes.threads import Job
from fedloom.tasks.seq2seq import Seq2Seq

# As shares of a micro-batch. Together they keep a group within one.
_MAX_MEMBER_SHARE = 0.25  # a larger client gains next to nothing from sharing
_MEAN_GROUP_SHARE = 0.75
_WIDE_MODEL = 512  # from this width, groups are half as large, since a recorded pass holds more than a plain one
_MAX_HEAD_VALUES = 2**18  # with more, the replies that threads compute ahead would take much memory
_GROUP_COUNT_STEP = 4  # so that two or four threads get as many groups each


def training_jobs(
    requests: Mapping[str, Train], clients: Mapping[str, Client], sketcher: UpdateSketcher | None, *, may_share: bool
) -> list[Job]:
    """Return the jobs of these clients, which share a runner and a plan. No job depends on the number of threads."""
    any_request = next(iter(requests.values()))
    plan = any_request.plan
    runner = next(iter(clients.values())).runner
    is_one_group = not plan.release.shares_passes  # fedloom 0.1 shared one pass among all clients, or none

    tokens = {}
    members = {}
    for name, request in requests.items():
        batches = clients[name].batches(request)
        sizes = clients[name].examples["train"].tokens.sizes
        tokens[name] = sum(int(sizes[rows].sum()) for rows in batches)
        if may_share and is_one_group:
            members[name] = Member(clients[name], np.concatenate([np.empty(0, np.int64), *batches]))
        elif may_share and len(batches) == 1 and tokens[name] <= _MAX_MEMBER_SHARE * runner.micro_batch_tokens:
            members[name] = Member(clients[name], batches[0])

    member_tokens = {name: tokens[name] for name in members}
    group_count = 1 if is_one_group else _group_count(sum(member_tokens.values()), runner)
    jobs = []
    for names in _groups(member_tokens, group_count):
        group = [members[name] for name in names]
        group_tokens = sum(tokens[name] for name in names)
        if plan.needs_only_the_sum:
            jobs.append(Job(names, group_tokens, partial(summed_update, group, any_request)))
        else:
            jobs.append(Job(names, group_tokens, partial(update_with_parts, group, any_request, sketcher)))
    grouped = {name for job in jobs for name in job.clients}
    for name, request in requests.items():
        if name not in grouped:
            jobs.append(Job([name], tokens[name], partial(_answer, clients[name], request)))
    return jobs


def scoring_job(client: Client, request: Request) -> Job | None:
    """Return the job of a request that only runs the model forward, or None for any other.

    Generation is left out, since threads cannot share its tokenizer.
    """
    classifier = client.runner.layout.classifier
    if classifier and math.prod(classifier.shape) > _MAX_HEAD_VALUES:
        return None
    if isinstance(request, SumFeatures):
        tokens = request.rate * client.examples["train"].tokens.sizes.sum()
    elif isinstance(request, Evaluate) and not isinstance(client.task, Seq2Seq):
        tokens = client.examples[request.split].tokens.sizes.sum()
    else:
        return None
    return Job([client.name], int(tokens), partial(_answer, client, request))


def mean_group_tokens(runner: ModelRunner) -> float:
    """Return the most tokens that groups have on average."""
    tokens = _MEAN_GROUP_SHARE * runner.micro_batch_tokens
    if runner.trainable.shape.width >= _WIDE_MODEL:
        return tokens / 2
    return tokens


def _group_count(tokens: int, runner: ModelRunner) -> int:
    needed = max(math.ceil(tokens / mean_group_tokens(runner)), 1)
    if needed <= 2:
        return needed
    return _GROUP_COUNT_STEP * math.ceil(needed / _GROUP_COUNT_STEP)


def _groups(tokens: Mapping[str, int], count: int) -> list[Sequence[str]]:
    """Return the clients in groups of about equal size. A client that would be alone is in none."""
    group_of = balance(tokens, count)
    groups: list[list[str]] = [[] for _ in range(count)]
    for name in tokens:
        groups[group_of[name]].append(name)
    return [group for group in groups if len(group) > 1]


def _answer(client: Client, request: Request, runner: ModelRunner) -> Reply:
    """Return a client's reply, computed on this runner in place of its own."""
    own_runner = client.runner
    client.runner = runner
    try:
        return client.answer(request)
    finally:
        client.runner = own_runner
