"""Compute on a client's rows: one gradient, or a series of optimiser steps."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithms.losses import Loss, weighted
from fedloom.models.optim import FlatOptimizer
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Indices
from fedloom.tasks.base import Examples

# It is given the flat gradient, the weights and the starting weights before each step, and changes the gradient.
GradientHook = Callable[[Tensor, Tensor, Tensor], None]
Step = Callable[[int, float], None]  # it is given the number of steps so far, and the learning rate


@dataclass(frozen=True)
class Change:
    """The fields of an `Update` that training decides. Its tensors are views of the runner's buffers."""

    values: Tensor
    token_ids: Tensor | None
    shrink: float
    loss: float
    control: Tensor | None = None


@dataclass(frozen=True)
class LocalTrainer:
    """Starts from the weights that `runner` is bound to, and leaves them as they are."""

    runner: ModelRunner
    examples: Examples
    loss: Loss

    def gradient(self, rows: Indices) -> Change:
        """Return the gradient of the mean loss over the rows' outputs."""
        with self._trained_embeddings(rows) as (token_ids, size):
            loss = self._backward(rows, size)
        return Change(self.runner.gradient[:size], token_ids, shrink=0.0, loss=float(loss))

    def steps(
        self,
        batches: list[Indices],
        learning_rates: list[float],
        optimizer: FlatOptimizer,
        gradient_hook: GradientHook | None = None,
    ) -> Change:
        """Take one step on each batch, from a fresh optimiser state, and return the change in the weights."""
        runner = self.runner
        if len(batches) == 1 and runner.is_fast and not gradient_hook:
            return self._single_step(batches[0], learning_rates[0], optimizer)

        layout = runner.layout
        start = runner.weights
        working = runner.working
        embeddings = self._trained_embeddings(np.concatenate(batches))
        if gradient_hook:  # it may move embeddings that the rows do not use
            embeddings = nullcontext((None, layout.trained))
        with embeddings as (token_ids, size):
            # The used rows of the embedding table, if only those train, are in `working` already.
            dense_size = size if token_ids is None or layout.table is None else layout.table.start
            working[:dense_size] = start[:dense_size]
            working[layout.trained :] = start[layout.trained :]
            runner.bind(working)
            step = self._step_function(optimizer, size)
            decay = 1.0  # what weight decay alone has multiplied every weight by
            losses = []
            for steps_done, (rows, lr) in enumerate(zip(batches, learning_rates, strict=True)):
                losses.append(self._backward(rows, size))
                if gradient_hook:
                    gradient_hook(runner.gradient, working[:size], start[:size])
                step(steps_done, lr)
                decay *= 1 - lr * optimizer.decay
            runner.bind(start)

        # The decay goes in `shrink`, so the embeddings that the client never used need not be sent.
        working[:dense_size].sub_(start[:dense_size], alpha=decay)
        if layout.table and token_ids is not None:
            working[dense_size:size].sub_(layout.table.of(start)[token_ids].flatten(), alpha=decay)
        return Change(working[:size], token_ids, shrink=decay - 1, loss=float(torch.stack(losses).sum()))

    def _single_step(self, rows: Indices, lr: float, optimizer: FlatOptimizer) -> Change:
        """Return an optimiser's first step, which needs neither moments nor a copy of the weights."""
        gradient = self.gradient(rows)
        shrink = optimizer.first_step(gradient.values, lr)
        return Change(gradient.values, gradient.token_ids, shrink, gradient.loss)

    def _trained_embeddings(self, rows: Indices) -> AbstractContextManager[tuple[Tensor | None, int]]:
        """Yield the ids of the embeddings that train, or None for all, and the length of the gradient."""
        return self.runner.used_embeddings(self.examples.tokens, rows)

    def _step_function(self, optimizer: FlatOptimizer, size: int) -> Step:
        runner = self.runner
        if optimizer.name == "adamw" and not runner.is_fast:  # the reference path uses torch's own
            parameters = [parameter for parameter in runner.parameters.values() if parameter.requires_grad]
            stock_optimizer = torch.optim.AdamW(parameters, weight_decay=optimizer.decay)

            def stock_step(steps_done: int, lr: float) -> None:
                stock_optimizer.param_groups[0]["lr"] = lr
                stock_optimizer.step()

            return stock_step

        moments = [moment[:size].zero_() for moment in runner.moments[: optimizer.moments]]

        def flat_step(steps_done: int, lr: float) -> None:
            optimizer.step(runner.working[:size], runner.gradient[:size], moments, steps_done, lr)

        return flat_step

    def _backward(self, rows: Indices, size: int) -> Tensor:
        """Fill the runner's gradient with that of the mean loss, and return that mean times the number of outputs."""
        return self.runner.within_memory(lambda: self._accumulate_gradient(rows, size))

    def _accumulate_gradient(self, rows: Indices, size: int) -> Tensor:
        """Start the gradient from zero, and add that of each micro-batch (gradient accumulation)."""
        tokens = self.examples.tokens
        total_weight = self.examples.weight_of(rows)
        loss_sum = torch.zeros((), dtype=torch.float64, device=self.runner.device)
        with self.runner.new_gradient(size):
            for micro_batch in self.runner.micro_batches(tokens, rows):
                self._add_micro_batch(
                    micro_batch, self.examples.output_weights[micro_batch], 1 / total_weight, loss_sum
                )
        return loss_sum * (int(tokens.outputs[rows].sum()) / total_weight)

    def _add_micro_batch(self, rows: Indices, output_weights: np.ndarray, scale: float, loss_sum: Tensor) -> None:
        """Add one micro-batch's loss to `loss_sum`, and its gradient times `scale` to the runner's.

        `output_weights` has, for each row, the weight of each of its outputs in the loss.
        """
        runner = self.runner
        tokens = self.examples.tokens
        targets = self.examples.targets_of(rows, runner.device)
        weights = np.repeat(output_weights, tokens.outputs[rows])

        def chunk_loss(logits: Tensor, outputs: slice) -> Tensor:
            loss = weighted(self.loss, logits, targets[outputs], weights[outputs])
            loss_sum.add_(loss.detach())
            return loss * scale

        backpropagate(runner, runner.features(tokens, rows), chunk_loss)


def backpropagate(runner: ModelRunner, features: Tensor, chunk_loss: Callable[[Tensor, slice], Tensor]) -> None:
    """Run the backward pass of a micro-batch. `chunk_loss` is given the logits of some outputs, and which they are.

    Logits over a vocabulary outweigh all else, so each chunk's are used and freed before the next are made.
    """
    feature_gradients = []
    start = 0
    for chunk in features.detach().split(runner.logits_chunk_size):
        chunk.requires_grad_(features.requires_grad)
        chunk_loss(runner.logits(chunk), slice(start, start + len(chunk))).backward()
        start += len(chunk)
        if chunk.grad is not None:
            feature_gradients.append(chunk.grad)
    if len(feature_gradients) == 1:
        features.backward(feature_gradients[0])
    elif feature_gradients:
        features.backward(torch.cat(feature_gradients))
