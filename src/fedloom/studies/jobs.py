"""Make a study's jobs. A job is one training run, or one timed private set intersection (PSI).

A job's name is a digest of all that decides its result, so equal jobs are done once. The names are part of the stored
format: a study that an earlier release began must find its finished runs.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedloom.config import Config, GenerationOptions, ReadOptions, conflicts, flag, validate
from fedloom.config.algorithms import LOCAL_STEPS
from fedloom.config.fields import is_plugin
from fedloom.config.plugins import Plugin
from fedloom.config.releases import CURRENT_RELEASE
from fedloom.config.task_defaults import with_privacy_defaults
from fedloom.errors import FedloomError
from fedloom.runs.config_file import with_absolute_paths
from fedloom.studies.spec import Settings

# What a pooled (centralised) baseline takes from its federated run: the rows, the model, the scores and the machine.
_SHARED_WITH_BASELINE = {
    *ReadOptions.model_fields,
    *GenerationOptions.model_fields,
    *("data", "task", "limit", "sample", "labels", "tag_map", "group_column", "split_column", "val", "test", "seed"),
    *("label_map", "split_key"),
    *("model", "revision", "scratch", "new_head", "max_length", "windows", "max_target_length", "prefix"),
    *("context", "tag_tokens"),
    *("candidates", "pooling", "source_language", "target_language"),
    *("tune", "embeddings", "dropout", "head_init", "head_rows", "weight_decay"),
    *("best_by", "threshold", "positive"),
    *("device", "threads", "precision", "base_precision", "kernel", "micro_batch", "checkpointing", "cache_mb"),
    *("reference", "defaults"),
}
_LORA_OPTIONS = {"lora_rank", "lora_alpha", "lora_targets"}
_BASELINE_DEFAULTS = {"clients": 1, "algorithm": LOCAL_STEPS, "schedule": "linear"}
# With any of these, a separate run of one client would have other rows or other starting weights.
_UNPOOLABLE_OPTIONS = ("client_column", "exclude", "unseen", "fork", "fault", "duplicates", "canaries", "client_name")


@dataclass(frozen=True)
class StudyJob:
    """One unit of a study's work, which one process does."""

    name: str
    title: str  # for people
    options: Settings
    is_psi_benchmark: bool = False


class JobFactory:
    """Validates the settings of a run, and makes its job.

    Relative paths start from `data_folder`. Runs take the defaults of `release` unless their settings name another.
    The `ignored_options` are no part of a job's name.
    """

    def __init__(
        self, data_folder: Path, release: str = CURRENT_RELEASE, ignored_options: frozenset[str] = frozenset()
    ) -> None:
        self._data_folder = data_folder
        self._release = release
        self._ignored_options = ignored_options
        self._digests: dict[str, str] = {}  # by path

    def training_job(self, title: str, settings: Settings) -> StudyJob:
        """Return the job that trains a run with these settings."""
        options = {key: value for key, value in settings.items() if key != "pooled"}
        options.setdefault("defaults", self._release)
        config = with_absolute_paths(validate(Config, options, f"For {title}: "), self._data_folder)
        try:
            identity = self._identity(config)
        except FedloomError as error:
            raise FedloomError(f"For {title}: {error}") from None
        if not config.data:
            raise FedloomError(f"For {title}: there is no training data. Set `data` under [base].")
        stem = re.sub(r"\W+", "-", Path(config.data[0]).stem)[:30]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
        given = config.model_dump(include=config.model_fields_set, exclude_none=True)
        return StudyJob(f"{stem}-seed{config.seed}-{digest}", title, given)

    def pooled_baseline_job(self, title: str, settings: Settings) -> StudyJob:
        """Return the job that trains the same model on the same rows, all at one client."""
        shared_keys = _SHARED_WITH_BASELINE
        if settings.get("tune") == "lora":
            shared_keys = shared_keys | _LORA_OPTIONS
        shared = {key: value for key, value in settings.items() if key in shared_keys}
        return self.training_job(f"the pooled baseline of {title}", shared | _BASELINE_DEFAULTS | settings["pooled"])

    def _identity(self, config: Config) -> dict[str, Any]:
        """Return all that decides a run's result.

        A file is given by a digest of its bytes, so that data may be moved, and changed data makes a new job.
        """
        with_defaults = with_privacy_defaults(config)
        conflicts.check(with_defaults)
        unset_options = {key for key in Config.model_fields if with_defaults.is_default(key)}
        identity = with_defaults.model_dump(exclude=unset_options | self._ignored_options | {"defaults"})
        if config.defaults != self._release:
            identity["defaults"] = config.defaults
        for key in ("val", "test"):
            if isinstance(identity.get(key), str):  # a file, and not a fraction
                identity[key] = self._digest(identity[key])
        for key in ("model", "embedder"):
            if Path(identity.get(key, "")).is_absolute():  # a folder, and not a name on the hub
                identity[key] = self._digest(identity[key])
        if config.candidates:
            identity["candidates"] = [
                self._digest(name) if Path(name).is_absolute() else name for name in config.candidates
            ]
        if config.fork:
            identity["fork"] = self._digest(f"{config.fork}/events.jsonl")
        if config.partition and config.partition.startswith("file:"):
            identity["partition"] = self._digest(config.partition.removeprefix("file:"))
        for key in ("aggregate", "algorithm"):
            value = getattr(config, key)
            plugin_file = Plugin(flag(key), value).file() if is_plugin(value) else None
            if plugin_file:
                identity[key] = (value, self._digest(plugin_file))
        identity["data"] = [(Path(path).name, self._digest(path)) for path in config.data]
        return identity

    def _digest(self, path: str) -> str:
        if path not in self._digests:
            try:
                self._digests[path] = _hash_contents(Path(path))
            except OSError as error:
                raise FedloomError(f"cannot read {path}: {error.strerror}. Check the path, and --data.") from None
        return self._digests[path]


def psi_benchmark_job(title: str, size: Settings) -> StudyJob:
    """Return the job that times a private duplicate count. `size` has the numbers of `parties` and `rows`."""
    return StudyJob(f"count-{size['parties']}x{size['rows']}", title, size, is_psi_benchmark=True)


def can_pool_separately(settings: Settings) -> bool:
    """Return whether the pooled baseline can be a run of its own. If not, --baselines trains it within the run."""
    data = settings.get("data")
    if isinstance(data, dict) or (isinstance(data, list) and len(data) > 1):
        return False
    return not any(settings.get(key) for key in _UNPOOLABLE_OPTIONS)


def _hash_contents(path: Path) -> str:
    """Return the SHA-256 of a file, or of all the files in a folder with their relative paths."""
    files = [path]
    if path.is_dir():
        files = sorted(filter(Path.is_file, path.rglob("*")))
    combined = hashlib.sha256()
    for file in files:
        with file.open("rb") as source:
            combined.update(bytes(file.relative_to(path)) + hashlib.file_digest(source, "sha256").digest())
    return combined.hexdigest()
