"""Load a run's best model, or a client's personal one."""

from dataclasses import dataclass
from typing import Any

from fedloom.analysis.summary import best_round
from fedloom.api.personal import personal_network
from fedloom.api.reopening import check_same_model
from fedloom.config import Config, Generating, validate
from fedloom.corpus import Corpus
from fedloom.defaults import for_task
from fedloom.errors import FedloomError
from fedloom.models.build import build_network, fingerprint
from fedloom.models.network import Network
from fedloom.naming import find_clients
from fedloom.runs import checkpoints
from fedloom.runs.folder import ENDED, RunFolder
from fedloom.runs.writer import resume_command
from fedloom.tasks.choice import open_task
from fedloom.tasks.encoding import Encoder
from fedloom.tasks.task import Task


@dataclass(frozen=True)
class Best:
    config: Config
    task: Task
    encoder: Encoder
    network: Network

    def predict(self, corpus: Corpus) -> list[dict[str, Any]]:
        found = self.task.predict(self.network, self.encoder, corpus) if corpus.texts else []
        return [{"text": text, **each} for text, each in zip(corpus.texts, found, strict=True)]


def personal_model(folder: RunFolder, client: str) -> Best:
    manifest, personal = folder.manifest(), folder.results().get("personal")
    config = folder.config().model_copy(update={"device": "cpu", "kernel": "blas", "threads": None})
    if config.personalize == "none":
        raise FedloomError(f"{folder.path} has no personal models. Train with --personalize, or leave --client out.")
    if not personal or folder.status() not in ENDED:
        raise FedloomError(f"{folder.path} has no personal models yet. Wait, or {resume_command(folder.path)}.")
    (name,) = find_clients("--client", [client], personal)
    task, encoder = open_task(
        config.model_copy(update={"model": str(folder.model)}), manifest["form"], manifest["labels"]
    )
    config, network = personal_network(config, folder, encoder.tokenizer, task)
    if personal[name]["passes"]:
        checkpoints.load_into(folder.personal_path(name), network.layout.named(network.weights))
    return Best(config, task, encoder, network)


def best_model(folder: RunFolder, device: str, options: Generating, *, from_checkpoint: bool = False) -> Best:
    """From model/ once the run has ended, and until then from the starting model and the best checkpoint."""
    manifest, config = folder.manifest(), folder.config()
    is_exported = folder.status() in ENDED and folder.model.is_dir() and not from_checkpoint
    changes = options.model_dump(include=options.model_fields_set & set(Generating.model_fields))
    changes |= {"device": device, "precision": config.base_precision, "kernel": "blas", "threads": None}
    if is_exported:
        changes["model"] = str(folder.model)
    elif (round := best_round(manifest, folder.rounds())) is None:
        raise FedloomError(
            f"{folder.path} has no model yet. Wait for its first round, or {resume_command(folder.path)}."
        )
    assert config.task
    config = for_task(
        validate(Config, config.model_dump() | changes), config.task, manifest["form"], manifest["labels"]
    )
    task, encoder = open_task(config, manifest["form"], manifest["labels"])
    network = build_network(config, encoder.tokenizer, task.head, is_trained=is_exported)
    if not is_exported and round is not None:
        check_same_model(manifest, config, fingerprint(network))
        checkpoints.load_into(folder.kept_weights(round), network.layout.named(network.weights))
    return Best(config, task, encoder, network)
