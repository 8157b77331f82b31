"""A client owns its rows. Its replies are all that leaves it."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedloom import seeds
from fedloom.algorithms.base import ClientRound, create_algorithm
from fedloom.algorithms.local_training import LocalTrainer
from fedloom.algorithms.losses import Loss, adjusted, weighted
from fedloom.client import sampler
from fedloom.client.dp_sgd import DPSGDTrainer, count_units, poisson_batches
from fedloom.client.transforms import Transform, update_transforms
from fedloom.config import Split
from fedloom.config.plan import Plan
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Indices
from fedloom.privacy.channel import Refusal
from fedloom.privacy.psi.party import duplicate_weights as row_weights
from fedloom.protocol.base import Reply, Request
from fedloom.protocol.messages import (
    Describe,
    Description,
    Evaluate,
    FeatureSums,
    MetricCounts,
    ScaleLosses,
    SumFeatures,
    Train,
    TryScales,
    Update,
)
from fedloom.runs.client_state import StateStore
from fedloom.tasks.base import SCORES_AT_ONCE, Examples, Solvable, Task
from fedloom.tasks.tag import Tag

_RESIDUAL = "kept"  # the key of what top-k has not yet sent, in a client's stored state


@dataclass
class Client:
    name: str
    examples: Mapping[Split, Examples]
    task: Task
    runner: ModelRunner
    store: StateStore | None = None
    # A round's features, between the two steps of solving the head.
    _sampled: tuple[int, Tensor] | None = field(default=None, init=False)

    def answer(self, request: Request) -> Reply:
        if isinstance(request, Describe):
            return self.describe()
        if not isinstance(request, Train | SumFeatures | TryScales | Evaluate):
            raise Refusal("it was not set up for privacy")
        self.runner.bind(request.weights)
        match request:
            case Train():
                return self._train(request)
            case SumFeatures():
                return self._sum_features(request)
            case TryScales():
                return self._try_scales(request)
            case Evaluate():
                return MetricCounts(
                    self.task.metric_counts(self.runner, self.examples[request.split], full=request.full)
                )

    def describe(self) -> Description:
        return Description(
            rows={split: examples.rows for split, examples in self.examples.items()},
            tokens={split: int(examples.tokens.sizes.sum()) for split, examples in self.examples.items()},
            labels=self.task.label_counts(self.examples["train"]),
            examples=len(self.examples["train"]),
            adjacent_tags=self.task.adjacent_tags(self.examples["train"]) if isinstance(self.task, Tag) else None,
            weight=math.ceil(self.examples["train"].weight_of(np.arange(len(self.examples["train"])))),
        )

    def _train(self, request: Train) -> Update:
        """Train for one round: load the state, run the algorithm, transform its update, and save the state."""
        plan = request.plan
        state = self._load_state(request)
        batches = self.batches(request)
        if batches:
            update = self._update(request, batches, state)
            for transform in self._transforms(plan, state.get(_RESIDUAL)):
                update = transform(update)
        else:
            update = Update(torch.empty(0), None, shrink=0.0, weight=0.0, loss=0.0, count=0)
        if state:
            assert self.store
            self.store.save(request.turn + 1, state)
        return update

    def batches(self, request: Train) -> list[Indices]:
        """Return the training examples of each of this round's steps."""
        plan = request.plan
        examples = self.examples["train"]
        if plan.dp == "sample":
            assert request.release
            return poisson_batches(examples, request.release)
        epochs = sampler.passes(plan.seed, self.name, len(examples), plan.epochs, request.turn)
        if epochs and plan.algorithm_info.sends_gradient:
            return [np.concatenate(epochs)]
        return sampler.batches(epochs, plan.batch_size)

    def _load_state(self, request: Train) -> dict[str, Tensor]:
        """Return the vectors that this client keeps between rounds, as they were after its last turn."""
        info = request.plan.algorithm_info
        layout = self.runner.layout
        state = {}
        if info.client_state:
            size = layout.size if info.is_personal else layout.trained
            state[info.client_state] = self.runner.buffer("client state", size).zero_()
        if request.plan.keeps_residual:
            if _RESIDUAL in state:
                raise Refusal("its algorithm cannot be used with top-k compression")
            state[_RESIDUAL] = self.runner.buffer("residual").zero_()
        if state:
            assert self.store
            self.store.load(request.turn, state)
        return state

    def _update(self, request: Train, batches: list[Indices], state: dict[str, Tensor]) -> Update:
        """Run the algorithm's client half, and return its change with a weight that goes by size."""
        plan = request.plan
        examples = self.examples["train"]
        loss = self._loss(request)
        dropout: AbstractContextManager[None]
        if plan.dp == "sample":
            assert request.release and plan.dp_clip
            trainer: LocalTrainer = DPSGDTrainer(
                self.runner, examples, loss, release=request.release, clip=plan.dp_clip
            )
            dropout = nullcontext()
            # How many units were drawn is secret, so their expected number stands in.
            weight = request.release.steps * request.release.rate * count_units(examples)
            count = math.ceil(weight)
        else:
            trainer = LocalTrainer(self.runner, examples, loss)
            dropout = self.runner.training(seeds.derive(plan.seed, "dropout", request.round, self.name))
            rows = np.concatenate(batches)
            weight = examples.weight_of(rows)
            count = int(examples.tokens.outputs[rows].sum())
        client_round = ClientRound(
            name=self.name,
            round=request.round,
            trainer=trainer,
            batches=batches,
            size=examples.rows if plan.weighting == "size" else 1,
            state=state.get(plan.algorithm_info.client_state or ""),
            control=request.control,
        )
        with dropout:
            change = create_algorithm(plan).client_update(client_round)
        return Update(change.values, change.token_ids, change.shrink, weight, change.loss, count, change.control)

    def _loss(self, request: Train) -> Loss:
        if not request.label_shares:
            return self.task.loss
        label_counts = self.task.label_counts(self.examples["train"])
        return adjusted(self.task.loss, label_counts, request.label_shares, request.plan.logit_adjust)

    def _transforms(self, plan: Plan, residual: Tensor | None) -> list[Transform]:
        return update_transforms(plan, self.runner.layout, residual)

    def _sample(self, request: SumFeatures | TryScales) -> tuple[Tensor, Tensor, np.ndarray]:
        """Return the features, the target and the weight of each output that the head is solved from.

        A row that occurs once has the weight 1, since the solution takes the weights' sum for the number of rows.
        """
        examples = self.examples["train"]
        rows = np.flatnonzero(examples.draws < request.rate)
        if isinstance(request, SumFeatures) or not self._sampled or self._sampled[0] != request.round:
            self._sampled = request.round, self.runner.infer(examples.tokens, rows)
        targets = examples.targets_of(rows, self.runner.device)
        weights = np.ones(len(rows)) if examples.weights is None else examples.weights[rows] / row_weights(1)
        return self._sampled[1], targets, weights.repeat(examples.tokens.outputs[rows])

    def _sum_features(self, request: SumFeatures) -> FeatureSums:
        assert isinstance(self.task, Solvable)
        features, targets, weights = self._sample(request)
        roots = torch.from_numpy(weights).sqrt().to(features.device)[:, None]
        x = torch.nn.functional.pad(features.double(), (0, 1), value=1.0) * roots
        y = self.task.head_targets(targets).mul_(roots)  # (outputs, labels), which is too large to copy
        upper = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu()
        xy = x.T @ y
        return FeatureSums((x.T @ x)[upper].cpu(), xy.cpu(), y.square_().sum().cpu())

    @torch.no_grad()
    def _try_scales(self, request: TryScales) -> ScaleLosses:
        assert isinstance(self.task, Solvable)
        features, targets, weights = self._sample(request)
        self._sampled = None
        losses = torch.zeros(len(request.scales), dtype=torch.float64, device=features.device)
        size = max(SCORES_AT_ONCE // len(self.task.head.labels), 1)
        for start in range(0, len(targets), size):
            chunk = slice(start, start + size)
            # The head was fitted to these rows. Taking each row's own pull out of its fitted value estimates what the
            # head would say had the row been left out, and so keeps the scale from growing without bound.
            fitted = self.runner.logits(features[chunk]).double()
            unseen = (fitted - request.leverage * self.task.head_targets(targets[chunk])) / (1 - request.leverage)
            for place, scale in enumerate(request.scales):
                losses[place] += weighted(self.task.loss, unseen * scale, targets[chunk], weights[chunk])
        return ScaleLosses(losses.cpu())
