"""Train a round again at one client, since a run keeps no client's model."""

from dataclasses import replace

from torch import Tensor

from fedloom.algorithms.planning import plan_rounds
from fedloom.config import Config
from fedloom.config.algorithms import LOCAL_STEPS
from fedloom.data.dataset import FederatedDataset
from fedloom.protocol.messages import Train, Update
from fedloom.runs import checkpoints
from fedloom.runs.folder import RunFolder
from fedloom.training.reload import reopen_simulation


class Replay:
    def __init__(self, folder: RunFolder, config: Config, dataset: FederatedDataset, round: int) -> None:
        self.folder, self.round, self._rounds = folder, round, folder.rounds()
        run = reopen_simulation(folder, config, dataset)
        self.simulation = run.simulation
        self._federation = run.federation
        runner, described = self.simulation.runner, self._federation.clients.described.values()
        # FedSGD makes no client's model, and SCAFFOLD's state of that round is gone: a pass of FedAvg stands in.
        self.is_exact = not config.algorithm_info.sends_gradient and not config.algorithm_info.client_state
        plain = {} if self.is_exact else {"algorithm": LOCAL_STEPS} | dict.fromkeys(("epochs", "lr", "schedule"))
        self._plan, _ = plan_rounds(
            config.model_copy(update=plain), self.simulation.task_defaults, described, runner.trainable.shape
        )
        self.start = runner.weights.clone()
        checkpoints.load_into(folder.kept_weights(round - 1), runner.layout.named(self.start))

    def took_part(self) -> list[str]:
        chosen = self._federation.select(self._plan, self.round)
        return [name for name in chosen if name not in self._rounds[self.round]["dropped"]]

    def weights_of(self, name: str) -> Tensor:
        """After the client's own steps."""
        simulation, federation, plan = self.simulation, self._federation, self._plan
        earlier = range(1, self.round)
        turn = sum(name in federation.select(plan, r) and name not in self._rounds[r]["dropped"] for r in earlier)
        client = simulation.client(name, self.folder)
        whole = replace(plan, compress="none")
        update = client.answer(Train(self.round, turn, whole, self.start, None, federation.label_shares(plan)))
        assert isinstance(update, Update)
        weights, layout = self.start.clone(), simulation.runner.layout
        layout.add_into(weights[: layout.trained].mul_(1 + update.shrink), update.values, update.token_ids)
        return weights
