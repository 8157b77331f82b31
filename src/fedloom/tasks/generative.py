"""What the two tasks that write text share: the loss of the next token, and perplexity."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Indices
from fedloom.tasks.base import Counts, Examples, Scores
from fedloom.tasks.metrics import scores


class GenerativeTask:
    chance_loss = math.log(50_000)  # for a vocabulary of the usual size

    def label_counts(self, examples: Examples) -> list[int]:
        return []

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets.long(), reduction="sum")

    def row_losses(self, runner: ModelRunner, examples: Examples, *, exact: bool) -> np.ndarray:
        """Each summed over the row's tokens."""

        def losses(features: Tensor, places: Indices) -> Tensor:
            targets = torch.from_numpy(examples.targets[places]).to(runner.device, torch.int64)
            return F.cross_entropy(runner.logits(features), targets, reduction="none")

        each = runner.infer(examples.tokens, np.arange(len(examples)), losses, exact=exact)
        return examples.by_row(each.cpu().numpy())

    def metric_counts(self, runner: ModelRunner, examples: Examples, *, full: bool) -> Counts:
        tokens = examples.by_row(np.ones(len(examples.targets)))
        return {"loss": scores.ratio_sums(self.row_losses(runner, examples, exact=full), tokens)}

    def scores(self, counts: Counts) -> Scores:
        rows, _, tokens = map(int, counts["loss"][:3])
        loss = scores.ratio(counts["loss"])
        return {"rows": rows, "tokens": tokens, "loss": loss, "perplexity": _perplexity(loss)}

    def report(self, counts: Counts) -> Scores:
        if counts["loss"][0] < 2:  # one row says nothing of how rows vary
            return self.scores(counts) | {"intervals": {}}
        bounds = scores.ratio_interval(counts["loss"], is_share=False)
        return self.scores(counts) | {"intervals": {"perplexity": list(map(_perplexity, bounds)), "loss": bounds}}


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 300))  # a broken model's must still be a number that JSON can hold
