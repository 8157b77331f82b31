"""Weight or shift a task's loss."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]  # of logits and targets, summed over the outputs


def weighted(loss: Loss, logits: Tensor, targets: Tensor, weights: np.ndarray) -> Tensor:
    """Return the sum of each output's loss times its weight. Neighbours of one weight go through `loss` together."""
    starts = np.flatnonzero(np.diff(weights, prepend=np.nan))
    if len(starts) < 2:  # splitting would copy the logits' gradient
        return loss(logits, targets) * float(weights.max(initial=0))
    sizes = np.diff(starts, append=len(weights)).tolist()
    groups = zip(logits.split(sizes), targets.split(sizes), weights[starts].tolist(), strict=True)
    losses = [loss(group_logits, group_targets) * weight for group_logits, group_targets, weight in groups]
    return torch.stack(losses).sum()


def adjusted(loss: Loss, client_counts: Sequence[int], global_shares: Sequence[float], power: float) -> Loss:
    """Return the loss with logit adjustment (Menon et al. 2021) for one client's label distribution.

    Each logit is shifted by how much commoner its label is at the client than in the whole federation. The shift
    explains the client's label skew, so the model need not learn it. One row of the global distribution is added to
    the counts, so that a label which the client lacks has a finite shift.
    """
    global_prior = torch.tensor(global_shares).clamp(min=1e-12)
    client_prior = (torch.tensor(client_counts) + global_prior) / (sum(client_counts) + 1)
    shift = power * (client_prior / global_prior).log()
    return lambda logits, targets: loss(logits + shift.to(logits.device), targets)
