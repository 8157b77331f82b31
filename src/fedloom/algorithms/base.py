"""The interface of a federated algorithm: what a client does in a round, and what the server does."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor

from fedloom.algorithms.local_training import Change, LocalTrainer
from fedloom.config.plan import Plan
from fedloom.models.tokens import Indices

CONTROL = "control"  # the key of the server's control variate in its state, if it has one


@dataclass(frozen=True)
class MeanUpdate:
    """The clients' updates, aggregated into one. It stands for `values + shrink * weights`."""

    values: Tensor
    shrink: float
    loss: float  # for each row, word or token
    control: Tensor | None = None  # the sum of the changes in the clients' control variates


@dataclass(frozen=True)
class ClientRound:
    """What a client has for one round."""

    name: str
    round: int
    trainer: LocalTrainer  # its runner is bound to the global weights
    batches: list[Indices]
    size: int  # its training rows, or 1 under --weighting uniform. Its weight in the mean is set apart from this
    state: Tensor | None  # the vector that it keeps between rounds, to change in place; zeros until it is first changed
    control: Tensor | None  # the server's control variate


@dataclass(frozen=True)
class ServerRound:
    """What the server has once a round's updates are aggregated."""

    round: int
    weights: Tensor  # those that train, to change in place
    mean: MeanUpdate
    state: dict[str, Tensor]  # what checkpoints keep, to change in place
    total_size: int = 1  # the sum of all clients' `ClientRound.size`
    trained_size: int = 1  # the same sum over the clients whose updates are in `mean`


class Algorithm(ABC):
    """A federated algorithm. `config/algorithms.py` lists each, with what it declares about itself.

    An instance keeps nothing between rounds. What must last goes in the client's or the server's state.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @abstractmethod
    def client_update(self, client: ClientRound) -> Change:
        """Train on the client's batches, and return what it sends."""

    @abstractmethod
    def server_update(self, server: ServerRound) -> None:
        """Move the global weights by the aggregated update."""

    def update_from_gradient(self, gradient: Tensor, round: int) -> float:
        """Turn any part of the gradient of a client's only batch into its update, in place. Return its `shrink`.

        Only an algorithm that declares `can_share_a_pass` is asked.
        """
        raise NotImplementedError

    def initial_server_state(self, weights: Tensor) -> dict[str, Tensor]:
        """Return the server's state before round 1. `weights` are those that train."""
        return {}


def create_algorithm(plan: Plan) -> Algorithm:
    """Return the algorithm that the plan names."""
    module_name, class_name = plan.algorithm_info.implementation.split(".")
    algorithm_class: type[Algorithm] = getattr(import_module(f"fedloom.algorithms.{module_name}"), class_name)
    return algorithm_class(plan)


def server_state_vectors(plan: Plan) -> int:
    """Return how many model-sized vectors the server keeps between rounds."""
    state = create_algorithm(plan).initial_server_state(torch.zeros(1))
    return sum(tensor.dim() == 1 for tensor in state.values())
