"""A client owns its rows. Its replies are all that leaves it."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom import seeds
from fedloom.algorithms import compression
from fedloom.algorithms import losses as methods
from fedloom.algorithms.local_training import LocalTrainer
from fedloom.client import sampler
from fedloom.client.dp_sgd import DPSGDTrainer, clip_by_norm, count_units, poisson_batches
from fedloom.config import Split
from fedloom.config.plan import Plan
from fedloom.config.plugins import Plugin
from fedloom.models.optim import lr_at, optimizer_for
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
        plan, runner = request.plan, self.runner
        state = {}
        if plan.keeps_state:
            assert self.store
            state = {"kept": runner.private[0].zero_()}  # a control variate, or what top-k owes
            self.store.load(request.turn, state)
        if batches := self.batches(request):
            update = self._compressed(self._clipped(self._update(request, batches, state), plan), plan, state)
        else:
            update = Update(torch.empty(0), None, shrink=0.0, weight=0.0, loss=0.0, count=0)
        if state and self.store:
            self.store.save(request.turn + 1, state)
        return update

    def batches(self, request: Train) -> list[Indices]:
        plan, examples = request.plan, self.examples["train"]
        if plan.dp == "sample":
            assert request.release
            return poisson_batches(examples, request.release)
        laps = sampler.passes(plan.seed, self.name, len(examples), plan.epochs, request.turn)
        return [np.concatenate(laps)] if laps and plan.algorithm == "fedsgd" else sampler.batches(laps, plan.batch_size)

    def _update(self, request: Train, batches: list[Indices], state: dict[str, Tensor]) -> Update:
        plan, examples, method = request.plan, self.examples["train"], self._method(request, state)
        loss: methods.Loss = self.task.loss
        if request.label_shares:
            loss = methods.adjusted(loss, self.task.label_counts(examples), request.label_shares, plan.logit_adjust)
        if hasattr(method, "loss"):
            loss = methods.wrapped(loss, method.loss)
        tools, rows = (self.runner, examples, loss, getattr(method, "gradient", None)), np.concatenate(batches)
        trainer, count, weight = (
            LocalTrainer(*tools),
            int(examples.tokens.outputs[rows].sum()),
            examples.weight_of(rows),
        )
        if is_noised := plan.dp == "sample":  # how many units were drawn is secret
            assert request.release and plan.dp_clip
            trainer = DPSGDTrainer(*tools, release=request.release, clip=plan.dp_clip)
            count = math.ceil(weight := request.release.steps * request.release.rate * count_units(examples))
        dropout = self.runner.training(seeds.derive(plan.seed, "dropout", request.round, self.name))
        with nullcontext() if is_noised else dropout:
            if plan.algorithm == "fedsgd":
                change = trainer.gradient(rows)
            else:
                done = [(request.round - 1 + (step + 0.5) / len(batches)) / plan.rounds for step in range(len(batches))]
                rates = [lr_at(plan.lr, plan.schedule, share) for share in done]
                if hasattr(method, "loss"):  # a fault in a plug-in's loss may show only in the backward pass
                    change = Plugin("--algorithm", plan.algorithm).call(
                        trainer.steps, batches, rates, optimizer_for(plan)
                    )
                else:
                    change = trainer.steps(batches, rates, optimizer_for(plan))
        is_sized = plan.weighting == "size"
        update = Update(change.values, change.token_ids, change.shrink, weight if is_sized else 1, change.loss, count)
        if isinstance(method, methods.Scaffold):
            before, state["kept"] = state["kept"], method.control()
            update = replace(update, control=before.sub_(state["kept"]).mul_(-examples.rows if is_sized else -1))
        return update

    def _method(self, request: Train, state: dict[str, Tensor]) -> Any:
        match request.plan.algorithm:
            case "fedavg" | "fedsgd":
                return None
            case "fedprox":
                return methods.FedProx(request.plan.mu or 0.0)
            case "scaffold":
                assert request.control is not None
                return methods.Scaffold(request.control.to(self.runner.device), *self.runner.private)
            case spec:
                return methods.from_plugin(Plugin("--algorithm", spec))

    def _clipped(self, update: Update, plan: Plan) -> Update:
        """Under client-level DP, nothing but the clipped values may depend on the rows, or on their number."""
        if plan.dp != "client":
            return update
        assert plan.dp_clip
        return Update(
            clip_by_norm(update.values, plan.dp_clip), update.token_ids, shrink=0.0, weight=1, loss=0.0, count=1
        )

    def _compressed(self, update: Update, plan: Plan, state: dict[str, Tensor]) -> Update:
        if plan.compress.startswith("topk"):
            owed = self.runner.layout.add_into(state["kept"], update.values, update.token_ids)
            return compression.keep_largest(update, owed, plan.compress)
        return update if plan.compress == "none" else compression.quantise(update, plan.compress)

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
                losses[place] += methods.weighted(self.task.loss, unseen * scale, targets[chunk], weights[chunk])
        return ScaleLosses(losses.cpu())
