"""Ways to weight or shift a task's loss."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]  # of logits and targets, summed over the outputs


def weighted(loss: Loss, logits: Tensor, targets: Tensor, weights: np.ndarray) -> Tensor:
    """The sum of each output's loss times its weight. Neighbours of one weight go through `loss` together."""
    starts = np.flatnonzero(np.diff(weights, prepend=np.nan))
    if len(starts) < 2:  # splitting would copy the logits' gradient
        return loss(logits, targets) * float(weights.max(initial=0))
    sizes = np.diff(starts, append=len(weights)).tolist()
    stretches = zip(logits.split(sizes), targets.split(sizes), weights[starts].tolist(), strict=True)
    return torch.stack([loss(own, wanted) * weight for own, wanted, weight in stretches]).sum()


def adjusted(loss: Loss, own: Sequence[int], shares: Sequence[float], power: float) -> Loss:
    """Logit adjustment (Menon et al. 2021), by how much commoner each label is here than in the whole federation.

    The shift explains the client's label mix, so the model need not learn it. One row of the overall mix is added
    to the counts, so that a label which the client lacks has a finite shift.
    """
    overall = torch.tensor(shares).clamp(min=1e-12)
    shift = power * ((torch.tensor(own) + overall) / (sum(own) + 1) / overall).log()
    return lambda logits, targets: loss(logits + shift.to(logits.device), targets)
