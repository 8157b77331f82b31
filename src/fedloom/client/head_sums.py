"""A client's part in the closed-form head: sums over a sample of its training rows. server/head.py asks for them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithms.losses import weighted
from fedloom.models.runner import ModelRunner
from fedloom.privacy.psi.party import duplicate_weights
from fedloom.protocol.messages import FeatureSums, ScaleLosses, TryScales
from fedloom.tasks.base import SCORES_PER_CHUNK, Examples, HasClosedFormHead, Task


@dataclass(frozen=True)
class HeadSample:
    """The features, the target and the weight of each output that the head is solved from."""

    round: int
    features: Tensor
    targets: Tensor
    weights: np.ndarray


def sample_for_head(runner: ModelRunner, examples: Examples, round: int, rate: float) -> HeadSample:
    """Run the model over this share of the examples, which are chosen by a hash of their text."""
    rows = np.flatnonzero(examples.draws < rate)
    weights = np.ones(len(rows))
    if examples.weights is not None:
        # A row that occurs once gets the weight 1, since the solution takes the weights' sum for the number of rows.
        weights = examples.weights[rows] / duplicate_weights(1)
    features = runner.infer(examples.tokens, rows)
    targets = examples.targets_of(rows, runner.device)
    return HeadSample(round, features, targets, weights.repeat(examples.tokens.outputs[rows]))


def feature_sums(task: Task, sample: HeadSample) -> FeatureSums:
    """Return XᵀX, XᵀY and the sum of Y's squares, with each output weighted."""
    assert isinstance(task, HasClosedFormHead)
    root_weights = torch.from_numpy(sample.weights).sqrt().to(sample.features.device)[:, None]
    x = torch.nn.functional.pad(sample.features.double(), (0, 1), value=1.0) * root_weights
    y = task.head_targets(sample.targets).mul_(root_weights)  # (outputs, labels), which is too large to copy
    is_upper = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu()
    xx = (x.T @ x)[is_upper]
    xy = x.T @ y
    yy = y.square_().sum()
    return FeatureSums(xx.cpu(), xy.cpu(), yy.cpu())


@torch.no_grad()
def scale_losses(task: Task, runner: ModelRunner, sample: HeadSample, request: TryScales) -> ScaleLosses:
    """Return the loss at each scale of the logits, estimated as if each row had been left out of the regression."""
    losses = torch.zeros(len(request.scales), dtype=torch.float64, device=sample.features.device)
    chunk_size = max(SCORES_PER_CHUNK // len(task.head.labels), 1)
    assert isinstance(task, HasClosedFormHead)
    for start in range(0, len(sample.targets), chunk_size):
        chunk = slice(start, start + chunk_size)
        targets = sample.targets[chunk]
        # The head was fitted to these rows. Without each row's own influence, the best scale stays bounded.
        fitted = runner.logits(sample.features[chunk]).double()
        left_out = (fitted - request.leverage * task.head_targets(targets)) / (1 - request.leverage)
        for index, scale in enumerate(request.scales):
            losses[index] += weighted(task.loss, left_out * scale, targets, sample.weights[chunk])
    return ScaleLosses(losses.cpu())
