"""Load a run's best model, or a client's personal one."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from fedloom.algorithms.replica import shift_biases
from fedloom.analysis.summary import best_round
from fedloom.config import Config, GenerationOptions, validate
from fedloom.config.client_names import find_clients
from fedloom.config.task_defaults import with_task_defaults
from fedloom.corpus import Corpus
from fedloom.errors import DamagedFileError, FedloomError, OutOfMemoryError, as_fedloom_error, first_line
from fedloom.models.build import build_runner
from fedloom.models.digests import fingerprint
from fedloom.models.load import load_model
from fedloom.models.runner import ModelRunner
from fedloom.runs import checkpoints
from fedloom.runs.damage import has_checksums, model_damage
from fedloom.runs.files import damaged
from fedloom.runs.folder import ENDED, RunFolder
from fedloom.server.thresholds import stored_shift
from fedloom.tasks.base import Task
from fedloom.tasks.registry import open_task
from fedloom.tasks.tokenization import TextTokenizer
from fedloom.training.manifest import check_same_model
from fedloom.training.personalization import personal_runner
from fedloom.training.stored_weights import load_round

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    """A model that is ready for inference, with its task and its tokenizer."""

    config: Config
    task: Task
    text_tokenizer: TextTokenizer
    runner: ModelRunner

    def predict(self, corpus: Corpus) -> list[dict[str, Any]]:
        """Return each text with the task's prediction for it."""
        if not corpus.texts:
            return []
        predictions = self.task.predict(self.runner, self.text_tokenizer, corpus)
        return [{"text": text, **prediction} for text, prediction in zip(corpus.texts, predictions, strict=True)]


def personal_model(folder: RunFolder, client: str) -> TrainedModel:
    """Load a client's personal model on the CPU."""
    manifest = folder.manifest()
    personal = folder.results().get("personal")
    config = folder.config().model_copy(update={"device": "cpu", "kernel": "blas", "threads": None})
    if not config.has_personal_models:
        raise FedloomError(f"{folder.path} has no personal models. Train with --personalize, or leave --client out.")
    if not personal or folder.status() not in ENDED:
        raise FedloomError(f"{folder.path} has no personal models yet. Wait, or {folder.resume_command()}.")
    (name,) = find_clients("--client", [client], personal)
    if config.algorithm_info.is_personal:  # it was trained in the rounds, from the pretrained model
        model = _pretrained_model(folder, "cpu", GenerationOptions())
        checkpoints.load_into(folder.personal_path(name), model.runner.layout.named(model.runner.weights))
        return model
    try:
        verify_saved(folder, folder.model)
    except DamagedFileError as damage:
        raise damage.with_remedy(folder.rebuild_remedy()) from None
    exported = config.model_copy(update={"model": str(folder.model)})
    task, text_tokenizer = open_task(exported, manifest["form"], manifest["labels"])
    config, runner = personal_runner(config, folder, text_tokenizer.tokenizer, task)
    if personal[name]["passes"]:  # otherwise the client kept the shared model
        checkpoints.load_into(folder.personal_path(name), runner.layout.named(runner.weights))
    return TrainedModel(config, task, text_tokenizer, runner)


def best_model(folder: RunFolder, device: str, options: GenerationOptions) -> TrainedModel:
    """Load model/ if the run has ended and it is intact, and otherwise the best checkpoint."""
    if not has_intact(folder, folder.model):
        return model_from_checkpoint(folder, device, options)
    config, task, text_tokenizer = _open_task(folder, device, options, model=str(folder.model))
    runner = build_runner(config, text_tokenizer.tokenizer, task.head, is_trained=True)
    return TrainedModel(config, task, text_tokenizer, runner)


def model_from_checkpoint(
    folder: RunFolder, device: str = "cpu", options: GenerationOptions | None = None
) -> TrainedModel:
    """Build the best model from the pretrained model, the best checkpoint and the run's thresholds."""
    manifest = folder.manifest()
    round = best_round(manifest, folder.rounds())
    if round is None:
        raise FedloomError(f"{folder.path} has no model yet. Wait for its first round, or {folder.resume_command()}.")
    folder.check_unpruned()
    model = _pretrained_model(folder, device, options or GenerationOptions())
    try:
        load_round(folder, round, model.runner.layout.named(model.runner.weights))
    except DamagedFileError as damage:
        raise damage.with_remedy(f"Restore it from a copy, or let {folder.resume_command()} repair the run.") from None
    if manifest["status"] in ENDED and model.config.threshold not in (None, "none"):
        _restore_thresholds(folder, model.runner, model.task)
    return model


def _pretrained_model(folder: RunFolder, device: str, options: GenerationOptions) -> TrainedModel:
    """Load the model that the run began with, ready to take one of its checkpoints."""
    config, task, text_tokenizer = _open_task(folder, device, options)
    runner = build_runner(config, text_tokenizer.tokenizer, task.head)
    check_same_model(folder.manifest(), config, fingerprint(runner))
    return TrainedModel(config, task, text_tokenizer, runner)


def has_intact(folder: RunFolder, path: Path) -> bool:
    """Return whether the run has ended and its model/ or adapter/ is intact. If not, a checkpoint must stand in."""
    if folder.status() not in ENDED:
        return False
    try:
        verify_saved(folder, path)
    except DamagedFileError as damage:
        if folder.checkpoints.exists():
            logger.warning("%s Using the best checkpoint; %s repairs the run.", damage.finding, folder.resume_command())
        elif path.exists():
            raise damage.with_remedy(folder.restore_or_retrain()) from None
        return False
    return True


def verify_saved(folder: RunFolder, path: Path) -> None:
    """Raise `DamagedFileError` unless the run's model/ or adapter/ matches its checksums, or has none and loads."""
    damage = model_damage(folder, path)
    if damage:
        raise damage
    if not has_checksums(folder, path):
        verify_loads(folder, path, is_adapter=path == folder.adapter)


def verify_loads(folder: RunFolder, path: Path, *, is_adapter: bool) -> None:
    """Raise `DamagedFileError` unless the model or adapter of this run that lies at `path` can be loaded."""
    try:
        if is_adapter:
            _load_adapter(path)
        else:
            _, task, _ = _open_task(folder, "cpu", GenerationOptions(), model=str(path))
            load_model(str(path), task.head, dtype=torch.bfloat16)
    except OutOfMemoryError:
        raise
    except FedloomError as error:
        cause = first_line(error.__cause__) if error.__cause__ else "some of its files are missing or do not fit"
        raise damaged(path, f"it does not load ({cause})") from error


def _load_adapter(path: Path) -> None:
    """Read an adapter's settings, weights and tokenizer. The model that it adapts is not needed for that."""
    import peft  # it takes seconds to import

    if not (path / "adapter_config.json").is_file():  # peft would take the path for a name on the hub
        raise FedloomError(f"{path} has no adapter_config.json.")
    try:
        peft.PeftConfig.from_pretrained(str(path))
        safetensors.torch.load_file(path / "adapter_model.safetensors")
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, local_files_only=True)
    except Exception as error:  # each of these libraries raises types of its own
        raise as_fedloom_error(error) or FedloomError(f"Cannot load the adapter in {path}.") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when the files are missing
        raise FedloomError(f"The adapter in {path} has no tokenizer.")


def _open_task(
    folder: RunFolder, device: str, options: GenerationOptions, **changes: Any
) -> tuple[Config, Task, TextTokenizer]:
    """Return the run's configuration for inference on this device, with its task and its tokenizer."""
    manifest = folder.manifest()
    stored = folder.config()
    changes |= options.model_dump(include=options.model_fields_set & set(GenerationOptions.model_fields))
    changes |= {"device": device, "precision": stored.base_precision, "kernel": "blas", "threads": None}
    assert stored.task
    chosen = folder.decoding()
    if changes.get("temperature") and stored.beams is None:  # the beams were chosen for a search, and not for sampling
        chosen.pop("beams", None)
    if chosen and "max_new_tokens" in changes and stored.min_new_tokens is None:
        chosen["min_new_tokens"] = min(chosen["min_new_tokens"], changes["max_new_tokens"])
    config = validate(Config, stored.model_dump() | chosen | changes)
    config = with_task_defaults(config, stored.task, manifest["form"], manifest["labels"])
    task, text_tokenizer = open_task(config, manifest["form"], manifest["labels"])
    return config, task, text_tokenizer


def _restore_thresholds(folder: RunFolder, runner: ModelRunner, task: Task) -> None:
    """Move the head's biases by the thresholds that were chosen when the run ended. A checkpoint is without them."""
    if not folder.results_path.exists():
        raise damaged(folder.results_path, "there is no such file").with_remedy(folder.rebuild_remedy())
    thresholds = folder.results().get("thresholds")
    if thresholds:
        shift_biases(runner.layout, runner.weights, stored_shift(task.head.labels, thresholds))
