"""What the two generative tasks share: the next token's loss, and perplexity."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Indices
from fedloom.tasks.base import Counts, Examples, Scores
from fedloom.tasks.metrics import scores

_USUAL_VOCABULARY_SIZE = 50_000
_MAX_LOG_PERPLEXITY = 300  # a broken model's perplexity must still be a number that JSON can hold


class GenerativeTask:
    """The base of the tasks that predict tokens. A target is a token's id."""

    chance_loss = math.log(_USUAL_VOCABULARY_SIZE)

    def label_counts(self, examples: Examples) -> list[int]:
        """Return no counts, since there are no labels."""
        return []

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the summed cross-entropy."""
        return F.cross_entropy(logits, targets.long(), reduction="sum")

    def row_losses(self, runner: ModelRunner, examples: Examples, *, exact: bool) -> np.ndarray:
        """Return each row's loss, summed over its tokens."""

        def chunk_losses(features: Tensor, indices: Indices) -> Tensor:
            targets = torch.from_numpy(examples.targets[indices]).to(runner.device, torch.int64)
            return F.cross_entropy(runner.logits(features), targets, reduction="none")

        token_losses = runner.infer(examples.tokens, np.arange(len(examples)), chunk_losses, exact=exact)
        return examples.by_row(token_losses.cpu().numpy())

    def metric_counts(self, runner: ModelRunner, examples: Examples, *, full: bool) -> Counts:
        """Evaluate the model, and return the sums behind the mean loss of a token."""
        token_counts = examples.by_row(np.ones(len(examples.targets)))
        losses = self.row_losses(runner, examples, exact=full)
        return {"loss": scores.ratio_sums(losses, token_counts)}

    def scores(self, counts: Counts) -> Scores:
        """Return the mean loss of a token, and the perplexity."""
        rows, _, tokens = map(int, counts["loss"][:3])
        loss = scores.ratio(counts["loss"])
        return {"rows": rows, "tokens": tokens, "loss": loss, "perplexity": _perplexity(loss)}

    def report(self, counts: Counts) -> Scores:
        """Return `scores` with intervals."""
        intervals = {}
        if scores.ratio_rows(counts["loss"]) > 1:  # one row says nothing of how rows vary
            bounds = scores.ratio_interval(counts["loss"], is_share=False)
            intervals = {"perplexity": [_perplexity(bound) for bound in bounds], "loss": bounds}
        return self.scores(counts) | {"intervals": intervals}


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _MAX_LOG_PERPLEXITY))
