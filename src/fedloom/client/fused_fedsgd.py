"""Run FedSGD for many simulated clients in one pass.

The weighted mean of their gradients is the gradient over all their rows, so this gives the same sum, faster.
"""

from collections.abc import Sequence

import numpy as np

from fedloom import seeds
from fedloom.algorithms.local_training import LocalTrainer
from fedloom.client.client import Client
from fedloom.models.flat_params import ParamLayout
from fedloom.models.tokens import Indices, Tokens
from fedloom.protocol.messages import JointUpdate, Train
from fedloom.tasks.base import Examples

Batch = tuple[Examples, Indices]  # a client's examples, and those of them that it trains on in this round


def can_fuse(client: Client) -> bool:
    """Return whether a client can share a pass. Not if it has a planted fault, or caches its frozen layers' outputs."""
    return type(client) is Client and client.runner.is_fast and not client.runner.caches_frozen


def fused_update(requests: Sequence[tuple[Client, Train]]) -> JointUpdate | None:
    """Return the mean of the clients' updates, or None if none has a row to train on."""
    batches = [(client.examples["train"], rows) for client, request in requests for rows in client.batches(request)]
    if not batches:
        return None
    first_client, request = requests[0]
    runner = first_client.runner
    examples = _concatenated(batches, weights_by_size=request.plan.weighting == "size")
    all_rows = np.arange(len(examples))
    runner.bind(request.weights)
    with runner.training(seeds.derive(request.plan.seed, "joint dropout", request.round, first_client.name)):
        change = LocalTrainer(runner, examples, first_client.task.loss).gradient(all_rows)
    return JointUpdate(
        change.values,
        change.token_ids,
        shrink=0.0,
        weight=examples.weight_of(all_rows),
        loss=change.loss,
        count=int(examples.tokens.outputs.sum()),
        bytes=sum(_gradient_bytes(runner.layout, held.tokens, rows) for held, rows in batches),
    )


def _concatenated(batches: Sequence[Batch], *, weights_by_size: bool) -> Examples:
    """Return the batches as one set of examples, each with the weight that its outputs have in the round's mean."""
    tokens = Tokens.joined([examples.tokens.take(rows) for examples, rows in batches])
    targets = []
    output_weights = []
    for examples, rows in batches:
        targets.append(examples.targets[examples.tokens.output_indices(rows)])
        divisor = 1 if weights_by_size else examples.weight_of(rows)
        output_weights.append(examples.output_weights[rows] / divisor)
    weights = np.concatenate(output_weights) * tokens.outputs
    return Examples(tokens, np.concatenate(targets), np.arange(len(tokens)), np.zeros(len(tokens)), weights=weights)


def _gradient_bytes(layout: ParamLayout, tokens: Tokens, rows: Indices) -> int:
    """Return the bytes that one client would have sent: fp32 values, and the int64 ids of the embeddings it used."""
    if layout.table is None:
        return 4 * layout.trained
    embedding_bytes = 4 * layout.table.shape[1] + 8
    return 4 * layout.table.start + len(tokens.distinct_ids(rows)) * embedding_bytes
