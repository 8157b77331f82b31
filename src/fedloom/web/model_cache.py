"""A run's rows and models, kept at hand between one view and the next."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedloom.analysis.summary import best_round
from fedloom.config import IN_MEMORY, Config, GenerationOptions
from fedloom.config.client_names import find_clients
from fedloom.data.dataset import FederatedDataset
from fedloom.errors import FedloomError
from fedloom.runs.folder import RunFolder
from fedloom.simulation.simulation import rows_in_use
from fedloom.training.best_model import TrainedModel, best_model, personal_model
from fedloom.training.personalization import personal_tune
from fedloom.training.reload import reload_dataset_for_analysis
from fedloom.training.replay import Replay
from fedloom.web.views.form import refuse_code
from fedloom.web.views.overview import withheld


@dataclass
class ModelCache:
    """For one best round of one run."""

    folder: RunFolder
    _own: dict[str, tuple[TrainedModel, str]] = field(default_factory=dict)  # of the last client that was asked for

    @cached_property
    def _dealing(self) -> tuple[Config, FederatedDataset]:
        config = self.folder.config()
        if IN_MEMORY in (*config.data, config.val, config.test):
            raise FedloomError("This view reads the run's rows, and they were a frame or a dataset, which is not kept.")
        try:
            return reload_dataset_for_analysis(self.folder)
        except FedloomError as error:
            raise FedloomError(f"This view reads the run's rows. {error}") from error

    @property
    def dataset(self) -> FederatedDataset:
        return self._dealing[1]

    @cached_property
    def best(self) -> TrainedModel:
        return best_model(self.folder, "auto", GenerationOptions())

    def rows(self, split: str, client: str | None) -> np.ndarray:
        """A client's own, or all that the run used."""
        why = withheld(self.folder.config())
        if "data" in why and split == "train":
            raise FedloomError(why["data"])
        if client is not None:
            return self.dataset.clients[self._named(client)][split]
        roles = {each["name"]: each["role"] for each in self.folder.manifest()["clients"]}
        return rows_in_use(self.dataset, roles).rows_of(split)

    @cached_property
    def owners(self) -> dict[int, str]:
        return {
            row: name for name, held in self.dataset.clients.items() for own in held.values() for row in own.tolist()
        }

    def model_of(self, client: str | None) -> tuple[TrainedModel, str]:
        """The global model or a client's, and what it is."""
        round = best_round(self.folder.manifest(), self.folder.rounds())
        if client is None:
            return self.best, f"The global model of round {round}"
        if (name := self._named(client)) not in self._own:
            self._own.clear()
            personal = (self.folder.results().get("personal") or {}).get(name, {})
            if personal.get("passes") and personal_tune(self.folder.config()) != "linear:1":  # a head has no attention
                self._own[name] = personal_model(self.folder, name), f"The personal model of {name}"
            else:
                self._own[name] = self._replayed(name, max(round or 0, 1))
        return self._own[name]

    def _replayed(self, name: str, round: int) -> tuple[TrainedModel, str]:
        config, (settings, dataset) = self.folder.config(), self._dealing
        refuse_code(config)
        if why := withheld(config).get("updates"):
            raise FedloomError(why)
        if config.dedup != "none":
            raise FedloomError("A client's model is made by replaying a round, which --dedup does not allow.")
        if not config.rounds or not len(dataset.clients[name]["train"]):
            raise FedloomError(f"{name} has no model of its own, since it took no training step.")
        replay = Replay(self.folder, settings, dataset, round)
        simulation = replay.simulation
        simulation.runner.bind(replay.weights_of(name))
        steps = "its own steps" if replay.is_exact else "a pass over its rows"
        if round >= len(rounds := self.folder.rounds()) or "count" not in rounds[round]["clients"].get(name, {}):
            steps += ", had it trained in the next round"
        made = TrainedModel(settings, simulation.task, simulation.text_tokenizer, simulation.runner)
        return made, f"The model of round {round - 1} at {name}, after {steps}"

    def _named(self, client: str) -> str:
        return find_clients("The page", [client], [each["name"] for each in self.folder.manifest()["clients"]])[0]


_open: dict[tuple[object, ...], ModelCache] = {}


def model_cache(folder: RunFolder) -> ModelCache:
    """Only the last is kept, since each holds a model or two."""
    manifest = folder.manifest()
    key = folder.path, manifest["created"], manifest["status"], best_round(manifest, folder.rounds())
    if key not in _open:
        _open.clear()
        _open[key] = ModelCache(folder)
    _open[key].folder = folder
    return _open[key]
