"""Train a round again at one client, since a run keeps no client's local model."""

from dataclasses import replace

from torch import Tensor

from fedloom.config import Config
from fedloom.config.algorithms import LOCAL_STEPS
from fedloom.data.dataset import FederatedDataset
from fedloom.protocol.messages import Train, Update
from fedloom.runs.folder import RunFolder
from fedloom.training.reload import reopen_simulation
from fedloom.training.stored_weights import load_round


class Replay:
    """One round of a stored simulation, ready to be trained again. It neither reads nor writes a client's state."""

    def __init__(self, folder: RunFolder, config: Config, dataset: FederatedDataset, round: int) -> None:
        run = reopen_simulation(folder, config, dataset)
        runner = run.simulation.runner
        self.simulation = run.simulation
        self._folder = folder
        self._round = round
        self._records = folder.rounds()
        self._federation = run.federation

        replay_config, self.is_exact = _stateless_config(config)
        clients = run.federation.clients.described.values()
        plan, _ = run.simulation.plan_rounds(replay_config, clients)
        self._plan = replace(plan, compress="none")
        assert not self._plan.keeps_state

        self.start = runner.weights.clone()  # the global model that the round began with
        folder.check_unpruned()
        load_round(folder, round - 1, runner.layout.named(self.start))

    def participants(self) -> list[str]:
        """Return the clients that were selected for the round and did not drop out of it."""
        return self._participants_of(self._round)

    def weights_of(self, name: str) -> Tensor:
        """Return a client's local model, after its steps in the round."""
        earlier_turns = sum(name in self._participants_of(round) for round in range(1, self._round))
        label_shares = self._federation.label_shares(self._plan)
        request = Train(self._round, earlier_turns, self._plan, self.start, None, label_shares)
        update = self.simulation.client(name, self._folder).answer(request)
        assert isinstance(update, Update)

        layout = self.simulation.runner.layout
        weights = self.start.clone()
        decayed = weights[: layout.trained].mul_(1 + update.shrink)
        layout.add_into(decayed, update.values, update.token_ids)
        return weights

    def _participants_of(self, round: int) -> list[str]:
        selected = self._federation.select(self._plan, round)
        return [name for name in selected if name not in self._records[round]["dropped"]]


def _stateless_config(config: Config) -> tuple[Config, bool]:
    """Return a configuration in which clients take local steps with no state, and whether those are the run's."""
    info = config.algorithm_info
    if info.is_personal:  # beside its personal model, a client trains the global one as FedAvg does
        return config.model_copy(update={"algorithm": LOCAL_STEPS}), True
    if info.sends_gradient or info.client_state:
        # FedSGD makes no local model, and SCAFFOLD's state of that round is gone. An epoch of FedAvg stands in.
        stand_in = {"algorithm": LOCAL_STEPS, "epochs": None, "lr": None, "schedule": None, "compress": "none"}
        return config.model_copy(update=stand_in), False
    return config, True
