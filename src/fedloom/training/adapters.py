"""Complete an adapter's folder that was stored without its base model."""

import logging
from pathlib import Path

from fedloom.errors import FedloomError
from fedloom.models.build import build_runner, fingerprint, has_base, save_base
from fedloom.runs.folder import RunFolder
from fedloom.tasks.registry import open_task
from fedloom.training.manifest import check_same_model

logger = logging.getLogger(__name__)


def add_missing_base(folder: RunFolder, target: Path) -> None:
    """Write the run's base model into `target`, a copy of its adapter's folder, unless that has it already."""
    if has_base(target):
        return
    manifest = folder.manifest()
    stored = folder.config()
    on_cpu = {"device": "cpu", "precision": stored.base_precision, "kernel": "blas", "threads": None}
    config = stored.model_copy(update=on_cpu)
    try:
        task, text_tokenizer = open_task(config, manifest["form"], manifest["labels"])
        runner = build_runner(config, text_tokenizer.tokenizer, task.head)
        check_same_model(manifest, config, fingerprint(runner))
    except FedloomError:
        logger.warning(
            "The run's base model, %s, cannot be loaded as it was. The adapter is exported without it, "
            "so load it with peft, and not by its path.",
            config.model,
        )
        return
    save_base(runner, target)
