"""A job is one run, or one timed count. Its name says all that decides its result, so equal ones are done once."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fedloom.config import Config, GenerationOptions, ReadOptions, conflicts, flag, validate
from fedloom.config.algorithms import LOCAL_STEPS
from fedloom.config.fields import is_plugin
from fedloom.config.plugins import Plugin
from fedloom.config.task_defaults import with_privacy_defaults
from fedloom.errors import FedloomError
from fedloom.runs.config_file import with_absolute_paths
from fedloom.studies.spec import Settings

# What pooled training has in common with a federation: the rows, the model, the scores and the machine.
_COMMON = {
    *ReadOptions.model_fields,
    *GenerationOptions.model_fields,
    "data",
    "task",
    "limit",
    "sample",
    "labels",
    "tag_map",
}
_COMMON |= {"group_column", "split_column", "val", "test", "seed", "model", "scratch", "max_length", "windows"}
_COMMON |= {"max_target_length", "prefix", "tune", "embeddings", "dropout", "head_init", "head_rows", "best_by"}
_COMMON |= {"revision", "new_head", "weight_decay", "threshold", "positive", "device", "threads", "precision"}
_COMMON |= {"kernel", "base_precision", "micro_batch", "checkpointing", "cache_mb", "reference"}
_CHANGING_ROWS = ("client_column", "exclude", "unseen", "fork", "fault", "duplicates", "canaries")
_POOLED = {"clients": 1, "algorithm": LOCAL_STEPS, "schedule": "linear"}


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    options: Settings
    is_count: bool = False


@dataclass(frozen=True)
class Namer:
    folder: Path  # where relative paths start
    idle: frozenset[str] = frozenset()  # options that are no part of a name

    def __post_init__(self) -> None:
        _digest.cache_clear()

    def run(self, title: str, settings: Settings) -> Job:
        options = {key: value for key, value in settings.items() if key != "pooled"}
        config = with_absolute_paths(validate(Config, options, f"For {title}: "), self.folder)
        try:
            conflicts.check(filled := with_privacy_defaults(config))
            identity = filled.model_dump(exclude_defaults=True, exclude=set(self.idle))
            identity |= {key: _digest(name) for key in ("val", "test") if isinstance(name := identity.get(key), str)}
            identity |= {
                key: _digest(name) for key in ("model", "embedder") if Path(name := identity.get(key, "")).is_absolute()
            }
            identity |= {"fork": _digest(f"{config.fork}/events.jsonl")} if config.fork else {}
            if (config.partition or "").startswith("file:"):
                identity["partition"] = _digest(identity["partition"].removeprefix("file:"))
            for key in ("aggregate", "algorithm"):
                if is_plugin(spec := getattr(config, key)) and (file := Plugin(flag(key), spec).file()):
                    identity[key] = spec, _digest(file)
            identity["data"] = [(Path(name).name, _digest(name)) for name in config.data]
        except FedloomError as error:
            raise FedloomError(f"For {title}: {error}") from None
        if not config.data:
            raise FedloomError(f"For {title}: there is no training data. Set `data` under [base].")
        stem = re.sub(r"\W+", "-", Path(config.data[0]).stem)[:30]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
        given = config.model_dump(include=config.model_fields_set, exclude_none=True)
        return Job(f"{stem}-seed{config.seed}-{digest}", title, given)

    def pooled(self, title: str, settings: Settings) -> Job:
        kept = _COMMON | ({"lora_rank", "lora_alpha", "lora_targets"} if settings.get("tune") == "lora" else set())
        common = {key: value for key, value in settings.items() if key in kept}
        return self.run(f"the pooled baseline of {title}", common | _POOLED | settings["pooled"])


def count_job(title: str, size: Settings) -> Job:
    return Job(f"count-{size['parties']}x{size['rows']}", title, size, is_count=True)


def can_pool(settings: Settings) -> bool:
    """Whether a run of one client can have the same rows and the same start. If not, --baselines does the pooling."""
    is_several = isinstance(data := settings.get("data"), list) and len(data) > 1
    return not is_several and not any(map(settings.get, _CHANGING_ROWS))


@cache
def _digest(name: str) -> str:
    """Of a file's bytes, so that data may be moved, and changed data is never taken for the old."""
    path, whole = Path(name), hashlib.sha256()
    try:
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            with file.open("rb") as source:
                whole.update(bytes(file.relative_to(path)) + hashlib.file_digest(source, "sha256").digest())
    except OSError as error:
        raise FedloomError(f"cannot read {name}: {error.strerror}. Check the path, and --data.") from None
    return whole.hexdigest()
