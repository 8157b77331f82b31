"""Write a run's model to a folder that can be shared."""

import shutil
from pathlib import Path

from fedloom.errors import DamagedFileError, FedloomError
from fedloom.models.build import save_adapter, save_model
from fedloom.runs.files import atomic_folder, wrap_io_errors
from fedloom.runs.folder import RunFolder
from fedloom.training.adapters import add_missing_base
from fedloom.training.best_model import TrainedModel, has_intact, model_from_checkpoint, personal_model, verify_loads
from fedloom.training.personalization import personal_tune


def export(folder: RunFolder, target: Path, adapter: bool, client: str | None) -> Path:
    """Write the best model, its adapter or a client's personal model to `target`, which appears only if it loads."""
    if adapter:
        _check_has_adapter(folder, client)
    target = target.resolve()
    saved = folder.adapter if adapter else folder.model
    with wrap_io_errors(target):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise FedloomError(f"{target} already exists and is not an empty folder. Export to a new one.")
    best = None
    if client is not None:
        best = personal_model(folder, str(client))
    elif not has_intact(folder, saved):
        best = model_from_checkpoint(folder)
    with wrap_io_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_folder(target, shared=True) as partial:
            if best:
                _save(best, partial, adapter)
            else:
                _copy_files(saved, partial)
                if adapter:
                    add_missing_base(folder, partial)
            try:
                verify_loads(folder, partial, is_adapter=adapter)
            except DamagedFileError as damage:
                raise FedloomError(f"Nothing was exported. {damage.finding} Check the disk of {target}.") from damage
    return target


def _check_has_adapter(folder: RunFolder, client: str | None) -> None:
    config = folder.config()
    if client is None:
        tune = config.tune
        needed = "--tune lora"
    else:
        tune = personal_tune(config)
        needed = "--personalize adapter"
    if tune != "lora":
        raise FedloomError(f"{folder.path} was not trained with {needed}, so it has no adapter. Leave --adapter out.")


def _save(best: TrainedModel, folder: Path, adapter: bool) -> None:
    if adapter:
        save_adapter(best.runner, best.config, best.task.head, folder)
    else:
        save_model(best.runner, best.config, folder)


def _copy_files(source: Path, target: Path) -> None:
    """Copy a folder's files without their modes, which are private."""
    for file in sorted(source.rglob("*")):
        copy = target / file.relative_to(source)
        if file.is_dir():
            copy.mkdir()
        else:
            shutil.copyfile(file, copy)
