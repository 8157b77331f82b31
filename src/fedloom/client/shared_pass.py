"""Run several simulated clients through the model in one pass.

Clients that have one batch each all compute at the global weights, and a small batch alone leaves a CPU or a GPU mostly
waiting for those weights. The results are those of the clients in turn, except that dropout is drawn for the group.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedloom import seeds
from fedloom.algorithms.base import create_algorithm
from fedloom.algorithms.clipping import clip_factor
from fedloom.algorithms.diagnostics import PartialSketches, UpdateSketch, UpdateSketcher
from fedloom.algorithms.local_training import LocalTrainer, backpropagate
from fedloom.algorithms.losses import Loss, weighted
from fedloom.client.client import Client
from fedloom.errors import is_out_of_memory
from fedloom.models.fast.client_gradients import ClientGradients
from fedloom.models.fast.recording import NotCovered
from fedloom.models.flat_params import ParamLayout
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Indices, Tokens
from fedloom.protocol.messages import JointPart, JointUpdate, Train
from fedloom.tasks.base import Examples

# A clipped update is added whole, and its excess is then taken off. Beyond this factor that would cost too many digits.
_MIN_CLIP_FACTOR = 0.01


@dataclass(frozen=True)
class Member:
    """A client that shares a pass, and its one batch."""

    client: Client
    rows: Indices

    @property
    def examples(self) -> Examples:
        return self.client.examples["train"]

    @property
    def weight(self) -> float:
        """The denominator of its mean loss."""
        return self.examples.weight_of(self.rows)


def has_per_client_gradients(client: Client) -> bool:
    """Return whether a pass through this client's model can be split into clients' gradients. It tries one row."""
    runner = client.runner
    trains_output_layer = runner.trainable.is_generative and runner.trainable.last.weight.requires_grad
    if runner.gradient_checkpointing or trains_output_layer:  # which runs once for each chunk of logits
        return False
    shortest_row = np.array([client.examples["train"].tokens.sizes.argmin()])
    try:
        _record_pass(runner, _concatenated([Member(client, shortest_row)]), np.zeros(1, np.int64), client.task.loss)
    except NotCovered:
        return False
    return True


def summed_update(members: Sequence[Member], request: Train, runner: ModelRunner) -> JointUpdate | None:
    """Return the mean of the members' gradients, which is the gradient over all their rows. None if they have none."""
    dropout = _training(members, request, runner)
    members = [member for member in members if len(member.rows)]
    if not members:
        return None
    examples = _concatenated(members, weights_by_size=request.plan.weighting == "size")
    all_rows = np.arange(len(examples))
    with dropout:
        change = LocalTrainer(runner, examples, members[0].client.task.loss).gradient(all_rows)
    return JointUpdate(
        change.values,
        change.token_ids,
        shrink=0.0,
        weight=examples.weight_of(all_rows),
        loss=change.loss,
        count=int(examples.tokens.outputs.sum()),
        bytes=sum(_gradient_bytes(runner.layout, member) for member in members),
    )


def update_with_parts(
    members: Sequence[Member], request: Train, sketcher: UpdateSketcher | None, runner: ModelRunner
) -> JointUpdate | None:
    """Return the mean of the members' clipped updates, with each one's loss and sketch.

    It is None if they must train one by one: an update is huge or not finite, or the pass fails or does not fit.
    """
    tokens = sum(int(member.examples.tokens.sizes[member.rows].sum()) for member in members)
    if tokens > runner.micro_batch_tokens:  # memory has run out since the group was formed
        return None
    try:
        return _update_with_parts(members, request, sketcher, runner)
    except NotCovered:
        return None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    runner.halve_micro_batches()  # so that later rounds form smaller groups
    return None


def _update_with_parts(
    members: Sequence[Member], request: Train, sketcher: UpdateSketcher | None, runner: ModelRunner
) -> JointUpdate | None:
    examples = _concatenated(members)
    member_of_row = np.repeat(np.arange(len(members)), [len(member.rows) for member in members])
    embeddings = runner.used_embeddings(examples.tokens, np.arange(len(examples)))
    with _training(members, request, runner), embeddings as (token_ids, size):
        gradients, mean_losses = _record_pass(runner, examples, member_of_row, members[0].client.task.loss)

    weights = np.array([member.weight if request.plan.weighting == "size" else 1.0 for member in members])
    shares = weights / weights.sum()
    mean = runner.gradient[:size].zero_()
    to_update = partial(create_algorithm(request.plan).update_from_gradient, round=request.round)
    if sketcher:
        partial_sketches = PartialSketches(sketcher, len(members), runner.device)
        shrink = _add_updates(gradients, shares, to_update, mean, partial_sketches)
        sketches = partial_sketches.finish()
    else:
        shrink = _add_updates(gradients, shares, to_update, mean)
        sketches = [UpdateSketch([], torch.empty(0))] * len(members)

    norms = np.array([sketch.norm for sketch in sketches])
    factors = np.array([clip_factor(norm, request.clip) for norm in norms])
    if not np.isfinite(float(mean.sum()) + norms.sum() + mean_losses.sum()) or factors.min() < _MIN_CLIP_FACTOR:
        return None
    if factors.min() < 1:
        _add_updates(gradients, shares * (factors - 1), to_update, mean)

    parts = {}
    for member, mean_loss, weight, sketch in zip(
        members, mean_losses.tolist(), weights.tolist(), sketches, strict=True
    ):
        count = int(member.examples.tokens.outputs[member.rows].sum())
        parts[member.client.name] = JointPart(mean_loss * count, count, weight, sketch.layer_norms, sketch.sample)
    return JointUpdate(
        mean,
        token_ids,
        shrink,
        weight=float(weights.sum()),
        loss=sum(part.loss for part in parts.values()),
        count=sum(part.count for part in parts.values()),
        bytes=sum(_gradient_bytes(runner.layout, member) for member in members),
        parts=parts,
    )


def _training(members: Sequence[Member], request: Train, runner: ModelRunner) -> AbstractContextManager[None]:
    """Bind the runner to the request's weights, and return a context with the group's dropout."""
    runner.bind(request.weights)
    return runner.training(seeds.derive(request.plan.seed, "joint dropout", request.round, members[0].client.name))


def _record_pass(
    runner: ModelRunner, examples: Examples, member_of_row: Indices, loss: Loss
) -> tuple[ClientGradients, np.ndarray]:
    """Run the examples as one micro-batch. Return the gradients of each member's mean loss, and those losses."""
    tokens = examples.tokens
    rows = np.arange(len(examples))
    targets = examples.targets_of(rows, runner.device)
    member_of_output = np.repeat(member_of_row, tokens.outputs)
    weights = np.repeat(examples.output_weights, tokens.outputs)
    mean_losses = torch.zeros(int(member_of_row[-1]) + 1, dtype=torch.float64, device=runner.device)

    def chunk_loss(logits: Tensor, outputs: slice) -> Tensor:
        present, sizes = np.unique(member_of_output[outputs], return_counts=True)
        own_weights = np.split(weights[outputs], sizes.cumsum()[:-1])
        by_member = zip(logits.split(sizes.tolist()), targets[outputs].split(sizes.tolist()), own_weights, strict=True)
        losses = torch.stack([weighted(loss, *own) for own in by_member])
        mean_losses[present] += losses.detach()
        return losses.sum()

    gradients = ClientGradients(runner.trained_parameters(), tokens, member_of_row)
    with gradients.recording():
        backpropagate(runner, runner.features(tokens, rows), chunk_loss)
    return gradients, mean_losses.cpu().numpy()


def _add_updates(
    gradients: ClientGradients,
    factors: np.ndarray,
    to_update: Callable[[Tensor], float],
    total: Tensor,
    sketches: PartialSketches | None = None,
) -> float:
    """Add each member's update times its factor to `total`, and return the updates' `shrink`."""
    factor_list = factors.tolist()
    factor_tensor = torch.tensor(factor_list, device=total.device)
    shrink = 0.0
    for block in gradients.blocks(np.flatnonzero(factors).tolist()):
        values = block.values
        shrink = to_update(values.view(-1))
        if sketches:
            sketches.add(block.clients, block.start, values)
        part = total[block.start : block.start + values.shape[1]]
        if len(values) == 1:  # several times as fast as the general case
            part.add_(values[0], alpha=factor_list[block.clients.start])
        else:
            part.addmv_(values.t(), factor_tensor[block.clients])
    return shrink


def _concatenated(members: Sequence[Member], *, weights_by_size: bool = False) -> Examples:
    """Return the batches as one set of examples. Each member's outputs weigh 1 in all, or else what they weigh now."""
    tokens = Tokens.joined([member.examples.tokens.take(member.rows) for member in members])
    targets = []
    output_weights = []
    for member in members:
        examples = member.examples
        targets.append(examples.targets[examples.tokens.output_indices(member.rows)])
        divisor = 1 if weights_by_size else member.weight
        output_weights.append(examples.output_weights[member.rows] / divisor)
    weights = np.concatenate(output_weights) * tokens.outputs
    return Examples(tokens, np.concatenate(targets), np.arange(len(tokens)), np.zeros(len(tokens)), weights=weights)


def _gradient_bytes(layout: ParamLayout, member: Member) -> int:
    """Return the bytes that one client would have sent: fp32 values, and the int64 ids of the embeddings it used."""
    if layout.table is None:
        return 4 * layout.trained
    embedding_bytes = 4 * layout.table.shape[1] + 8
    return 4 * layout.table.start + len(member.examples.tokens.distinct_ids(member.rows)) * embedding_bytes
