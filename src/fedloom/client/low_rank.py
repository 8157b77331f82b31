"""A real site's part in a low-rank round: it holds its gradient between the two sums, and keeps its error."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedloom.algorithms.diagnostics import UpdateSketch, site_sketcher
from fedloom.algorithms.replica import ERROR, Replica
from fedloom.config.plan import Plan
from fedloom.models.flat_params import ParamLayout, zeros
from fedloom.protocol.messages import LeftFactors, RightFactors, SumLeftFactors, SumRightFactors, Train, Update
from fedloom.protocol.sums import LeftSum, LogEntry, RightSum


@dataclass(frozen=True)
class _Gradient:
    """What goes with the gradient that is held."""

    round: int
    turn: int
    weight: float
    loss: float
    count: int
    sketch: UpdateSketch | None


class LowRankClient:
    """Holds a site's replica of the model, and factors its gradients."""

    def __init__(
        self, name: str, train: Callable[[Train], Update], layout: ParamLayout, plan: Plan, weights: Tensor
    ) -> None:
        """`train` returns the site's whole gradient. `weights` are changed in place."""
        self._name = name
        self._train = train
        self._layout = layout
        self._sketcher = site_sketcher(layout, plan)
        self._gradient = zeros(layout.trained, weights.device)  # weighted. The replica's step overwrites it
        self._held: _Gradient | None = None
        self._error = zeros(layout.trained, weights.device)
        self.replica = Replica(layout, plan, weights, self._gradient)
        self.replica.state[ERROR] = self._error

    def left_factors(self, request: SumLeftFactors) -> LeftFactors:
        """Return the site's part in the round's first sum."""
        factors = self.replica.factors
        self._hold_gradient(request)
        values = factors.left_factors(self._gradient, self.replica.q)
        if request.with_error:
            values += factors.left_factors(self._error, self.replica.q)
        return LeftFactors(values)

    def right_factors(self, request: SumRightFactors) -> RightFactors:
        """Return the site's part in the round's second sum."""
        factors = self.replica.factors
        held = self._hold_gradient(request)
        values = factors.right_factors(self._gradient, self.replica.p)
        if request.with_error:
            values += factors.right_factors(self._error, self.replica.p)
        layer_norms = torch.tensor(held.sketch.layer_norms if held.sketch else [])
        sample = held.sketch.sample if held.sketch else torch.empty(0)
        return RightFactors(values, held.weight, held.loss, held.count, layer_norms, sample)

    def apply(self, entry: LogEntry, *, updates_error: bool) -> None:
        """Move the replica by an entry of the log. Without `updates_error`, the site cannot train from here on."""
        if isinstance(entry, RightSum) and updates_error:
            self._update_error(entry)
        self.replica.apply(entry)
        if not isinstance(entry, LeftSum):  # the weights have changed
            self._held = None

    def _update_error(self, entry: RightSum) -> None:
        """Add to the error what the round's factors missed of the site's gradient."""
        is_member = self._name in entry.turns
        if not is_member or not entry.has_errors:
            self._error.zero_()
        if not is_member or not entry.weight or not entry.plan.feeds_errors_back:
            return
        turn = entry.turns[self._name]
        self._hold_gradient(Train(entry.round, turn, entry.plan, self.replica.weights, None, entry.label_shares))
        self._error += self._gradient
        factors = self.replica.factors
        factors.subtract(self._error, self.replica.p, factors.right_factors(self._error, self.replica.p))

    def _hold_gradient(self, request: Train) -> _Gradient:
        """Compute the round's gradient, unless it is held. It is not, after a restart."""
        if self._held and (self._held.round, self._held.turn) == (request.round, request.turn):
            return self._held
        self._held = None
        update = self._train(request)
        self._gradient.zero_()
        values = self._gradient
        if update.count:
            values = update.values
            self._layout.add_into(self._gradient, values, update.token_ids, update.weight)
        sketch = self._sketcher.sketch(values) if self._sketcher else None
        self._held = _Gradient(request.round, request.turn, float(update.weight), update.loss, update.count, sketch)
        return self._held
