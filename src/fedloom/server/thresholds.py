"""Choose thresholds on validation data, and move the head's biases so that the usual decision applies them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedloom.config import Config
from fedloom.models.flat_params import ParamLayout
from fedloom.protocol.messages import Evaluate
from fedloom.server.accumulators import Sum
from fedloom.server.federation import Federation
from fedloom.tasks.metrics import curves


def apply_thresholds(
    weights: Tensor, layout: ParamLayout, labels: Sequence[str], thresholds: Mapping[str, float]
) -> None:
    """Move the head's biases in place, by thresholds that `set_thresholds` once returned."""
    for label, probability in thresholds.items():
        assert layout.bias
        logit = float(torch.tensor(probability, dtype=torch.float64).logit())
        layout.bias.of(weights)[labels.index(label)] -= logit


def set_thresholds(federation: Federation, weights: Tensor, config: Config) -> dict[str, float]:
    """Change `weights` in place, and return the probability that each label had to pass."""
    evaluators, head, sums = federation.evaluators["val"], federation.task.head, Sum()
    if (goal := config.threshold or "none") == "none" or not evaluators.holding("val"):
        return {}
    federation.ask(evaluators, dict.fromkeys(evaluators.holding("val"), Evaluate("val", weights, full=True)), sums)
    counted = sums.finish()["histograms"]
    if head.is_multi_label:
        cuts = dict(enumerate(curves.thresholds(counted, goal)))
    else:
        rows = federation.label_counts()
        place = head.labels.index(config.positive) if config.positive else int(rows[1] <= rows[0])
        histogram = list(curves.each_label(counted))[place]  # of one of two labels
        cuts = {place: curves.threshold(histogram, goal)}
    assert federation.layout.bias
    for place, cut in cuts.items():
        federation.layout.bias.of(weights)[place] -= cut
    return {head.labels[place]: float(torch.tensor(cut).double().sigmoid()) for place, cut in cuts.items()}
