"""FedSGD for many simulated clients at once. Their gradients' weighted mean is the gradient over all their rows."""

from collections.abc import Sequence

import numpy as np

from fedloom import seeds
from fedloom.algorithms.local_training import LocalTrainer
from fedloom.client.client import Client
from fedloom.models.fast.runner import FastModelRunner
from fedloom.models.flat_params import ParamLayout
from fedloom.models.tokens import Indices, Tokens
from fedloom.protocol.messages import JointUpdate, Train
from fedloom.tasks.base import Examples


def can_fuse(client: Client) -> bool:
    """Not one with a planted fault, nor one that keeps its own frozen layers' outputs."""
    return type(client) is Client and isinstance(client.runner, FastModelRunner) and not client.runner.caches_frozen


def fused_update(asked: Sequence[tuple[Client, Train]]) -> JointUpdate | None:
    """None if no client has a row to train on."""
    (first, request), parts = asked[0], []
    for client, own in asked:
        parts += [(client.examples["train"], rows) for rows in client.batches(own)]
    if not parts:
        return None
    plan, runner = request.plan, first.runner
    examples = _joined(parts, is_sized=plan.weighting == "size")
    rows = np.arange(len(examples))
    runner.bind(request.weights)
    with runner.training(seeds.derive(plan.seed, "joint dropout", request.round, first.name)):
        change = LocalTrainer(runner, examples, first.task.loss).gradient(rows)
    weight, count = examples.weight_of(rows), int(examples.tokens.outputs.sum())
    sent = sum(_bytes(runner.layout, own.tokens, rows) for own, rows in parts)
    return JointUpdate(change.values, change.token_ids, 0.0, weight, change.loss, count, bytes=sent)


def _joined(parts: Sequence[tuple[Examples, Indices]], *, is_sized: bool) -> Examples:
    """Each example becomes a row of its own, with the weight that its outputs have in the round's mean."""
    tokens = Tokens.joined([own.tokens.take(rows) for own, rows in parts])
    targets = np.concatenate([own.targets[own.tokens.output_places(rows)] for own, rows in parts])
    shares = [own.output_weights[rows] / (1 if is_sized else own.weight_of(rows)) for own, rows in parts]
    weights = np.concatenate(shares) * tokens.outputs
    return Examples(tokens, targets, np.arange(len(tokens)), np.zeros(len(tokens)), weights=weights)


def _bytes(layout: ParamLayout, tokens: Tokens, rows: Indices) -> int:
    """Of one client's gradient, with the ids of the embeddings that it covers."""
    if layout.table is None:
        return 4 * layout.trained
    return 4 * layout.table.start + len(tokens.distinct_ids(rows)) * (4 * layout.table.shape[1] + 8)
