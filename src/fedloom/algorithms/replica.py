"""One party's copy of the global model in low-rank rounds, which it moves by the entries in the log of sums.

A step depends on the sums alone, and not on the party's own weights. So machines that round differently stay close.
"""

import math

import torch
from torch import Tensor

from fedloom.algorithms import head_from_sums
from fedloom.algorithms.base import MeanUpdate, ServerRound, create_algorithm
from fedloom.algorithms.low_rank import PowerSGD
from fedloom.algorithms.ridge_head import Solution
from fedloom.config.plan import Plan
from fedloom.models.flat_params import ParamLayout
from fedloom.protocol.sums import CalibrationSum, LeftSum, LogEntry, RidgeSum, RightSum, StartWeights, ThresholdShift

ERROR = "error"  # the key under which a checkpoint holds what the factors have missed so far
_Q = "q"
_CHECKSUMS = 32
_MAX_DRIFT = 1e-5  # in the root mean square of the weights


class Replica:
    """Holds the weights, the optimiser's state and PowerSGD's Q."""

    def __init__(self, layout: ParamLayout, plan: Plan, weights: Tensor, buffer: Tensor) -> None:
        """`weights` are changed in place. Each step overwrites `buffer`, which is as long as the weights that train."""
        assert plan.rank
        self.weights = weights
        self.factors = PowerSGD(layout, plan.rank)
        self.p = torch.empty(0)  # of the round that is under way
        self._layout = layout
        self._plan = plan
        self._buffer = buffer
        self._first_q = self.factors.first_q(plan.seed)
        self._solution: Solution | None = None  # of the head that is being solved
        # With the weights, this is all that a checkpoint must hold between rounds.
        self.state = create_algorithm(plan).initial_server_state(weights[: layout.trained])
        self.state[_Q] = self._first_q.clone()

    @property
    def q(self) -> Tensor:
        """What the next left factors are multiplied by."""
        return self.state[_Q]

    def apply(self, entry: LogEntry) -> None:
        """Move the model by one entry of the log."""
        match entry:
            case StartWeights():
                self.weights.copy_(entry.weights)
            case LeftSum():
                self.p = self.factors.p_of(entry.values)
            case RightSum():
                self._step(entry)
            case RidgeSum():
                self._solution = head_from_sums.write_ridge(self._layout, self._plan, self.weights, entry)
            case CalibrationSum():
                assert self._solution
                head_from_sums.write_calibrated(self._layout, self.weights, self._solution, entry)
            case ThresholdShift():
                shift_biases(self._layout, self.weights, entry)

    def _step(self, entry: RightSum) -> None:
        """Take the algorithm's server step on the mean gradient that the factors stand for."""
        if not entry.weight:  # no client had a row to train on
            return
        self.factors.expand(self.p, entry.values / entry.weight, self._buffer)
        mean = MeanUpdate(self._buffer, shrink=0.0, loss=0.0)
        trained_weights = self.weights[: self._layout.trained]
        create_algorithm(entry.plan).server_update(ServerRound(entry.round, trained_weights, mean, self.state))
        self.q.copy_(self.factors.next_q(entry.values, self._first_q))


def shift_biases(layout: ParamLayout, weights: Tensor, shift: ThresholdShift) -> None:
    """Move the head's biases in place, so that the usual decision applies the thresholds."""
    assert layout.bias
    bias = layout.bias.of(weights)
    bias -= torch.tensor(shift.logits).to(bias)


def checksums_of(weights: Tensor) -> list[float]:
    """Return a few sums of the weights, scaled so that a change in one is about the root mean square of the changes."""
    return [float(part.sum(dtype=torch.float64)) / math.sqrt(len(part)) for part in weights.chunk(_CHECKSUMS)]


def has_drifted(weights: Tensor, expected_checksums: list[float]) -> bool:
    """Return whether the weights differ by more than rounding from those that gave these checksums."""
    pairs = zip(checksums_of(weights), expected_checksums, strict=True)
    return any(abs(found - expected) > _MAX_DRIFT for found, expected in pairs)
