"""A client's work in a round: local steps for FedAvg (McMahan et al. 2017), or one gradient for FedSGD."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithms.losses import Loss, weighted
from fedloom.models.fast.runner import FastModelRunner
from fedloom.models.optim import FlatOptimizer
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Indices
from fedloom.tasks.base import Examples

# It is given the flat gradient, the weights and the starting weights before each step, and changes the gradient.
GradientHook = Callable[[Tensor, Tensor, Tensor], None]


@dataclass(frozen=True)
class Change:
    """The fields of `Update` that training decides."""

    values: Tensor
    token_ids: Tensor | None
    shrink: float
    loss: float
    control: Tensor | None = None


@dataclass(frozen=True)
class LocalTrainer:
    """Starts from the weights that `network` is bound to, and leaves them as they are."""

    runner: ModelRunner
    examples: Examples
    loss: Loss

    def gradient(self, rows: Indices) -> Change:
        """The gradient of the mean loss over the rows' outputs."""
        with self._own_tokens(rows) as (token_ids, size):
            loss = self._backward(rows, size)
        return Change(self.runner.gradient[:size], token_ids, 0.0, float(loss))

    def steps(
        self, batches: list[Indices], rates: list[float], rule: FlatOptimizer, gradient_hook: GradientHook | None = None
    ) -> Change:
        """The change after a step on each batch, from a new optimiser."""
        runner = self.runner
        if len(batches) == 1 and isinstance(runner, FastModelRunner) and not gradient_hook:
            only = self.gradient(batches[0])
            return Change(rule.first_step(only.values, rates[0]), only.token_ids, -rates[0] * rule.decay, only.loss)
        start, working, layout = runner.weights, runner.working, runner.layout
        embeddings = self._own_tokens(np.concatenate(batches))
        if gradient_hook:  # it may move embeddings that the rows do not use
            embeddings = nullcontext((None, layout.trained))
        with embeddings as (token_ids, size):
            dense = size if token_ids is None or layout.table is None else layout.table.start
            working[:dense], working[layout.trained :] = start[:dense], start[layout.trained :]
            runner.bind(working)
            step, kept, losses = self._stepper(rule, size), 1.0, []
            for done, (rows, rate) in enumerate(zip(batches, rates, strict=True)):
                losses.append(self._backward(rows, size))
                if gradient_hook:
                    gradient_hook(runner.gradient, working[:size], start[:size])
                step(done, rate)
                kept *= 1 - rate * rule.decay
            runner.bind(start)
        # Embeddings that the client never used have only decayed, to `kept` times what they were.
        working[:dense].sub_(start[:dense], alpha=kept)
        if layout.table and token_ids is not None:
            working[dense:size].sub_(layout.table.of(start)[token_ids].flatten(), alpha=kept)
        return Change(working[:size], token_ids, kept - 1, float(torch.stack(losses).sum()))

    def _own_tokens(self, rows: Indices) -> AbstractContextManager[tuple[Tensor | None, int]]:
        return self.runner.used_embeddings(self.examples.tokens, rows)

    def _stepper(self, rule: FlatOptimizer, size: int) -> Callable[[int, float], None]:
        runner = self.runner
        if isinstance(runner, FastModelRunner) or rule.name != "adamw":
            moments = [moment[:size].zero_() for moment in runner.moments[: rule.moments]]
            return lambda done, rate: rule.step(runner.working[:size], runner.gradient[:size], moments, done, rate)
        trained = [parameter for parameter in runner.parameters.values() if parameter.requires_grad]
        stock = torch.optim.AdamW(trained, weight_decay=rule.decay)

        def step(done: int, rate: float) -> None:
            stock.param_groups[0]["lr"] = rate
            stock.step()

        return step

    def _backward(self, rows: Indices, size: int) -> Tensor:
        """Fill the network's gradient with that of the mean loss, and return that mean times the outputs."""
        return self.runner.within_memory(lambda: self._accumulate_gradient(rows, size))

    def _accumulate_gradient(self, rows: Indices, size: int) -> Tensor:
        """Start the gradient from zero, and add that of each micro-batch."""
        runner, tokens, weight = self.runner, self.examples.tokens, self.examples.weight_of(rows)
        total = torch.zeros((), dtype=torch.float64, device=runner.device)
        with runner.new_gradient(size):
            for part in runner.micro_batches(tokens, rows):
                self._add_pass(part, 1 / weight, total)
        return total * (int(tokens.outputs[rows].sum()) / weight)

    def _add_pass(self, rows: Indices, share: float, total: Tensor) -> None:
        """Add one micro-batch's loss to `total`, and that share of its gradient to the network's."""
        runner, tokens, size = self.runner, self.examples.tokens, self.runner.logits_chunk_size
        features, targets = runner.features(tokens, rows), self.examples.targets_of(rows, runner.device)
        # Logits over a vocabulary outweigh all else, so each chunk's are used and freed before the next are made.
        chunks = [chunk.requires_grad_(features.requires_grad) for chunk in features.detach().split(size)]
        weights = np.repeat(self.examples.output_weights[rows], tokens.outputs[rows])
        for at, (chunk, own) in enumerate(zip(chunks, targets.split(size), strict=True)):
            loss = weighted(self.loss, runner.logits(chunk), own, weights[at * size : (at + 1) * size])
            (loss * share).backward()
            total += loss.detach()
        if inward := [chunk.grad for chunk in chunks if chunk.grad is not None]:
            features.backward(torch.cat(inward) if len(inward) > 1 else inward[0])
