"""Write a run's model to a folder that can be shared."""

import shutil
from pathlib import Path

from fedloom.api.best_model import best_model, personal_model
from fedloom.api.personal import personal_tune
from fedloom.config import Generating
from fedloom.errors import FedloomError
from fedloom.models.build import save_adapter, save_model
from fedloom.runs.files import folder_aside, writing
from fedloom.runs.folder import ENDED, RunFolder


def export(folder: RunFolder, target: Path, adapter: bool, client: str | None) -> Path:
    config = folder.config()
    has_adapter = config.tune == "lora" if client is None else personal_tune(config) == "lora"
    if adapter and not has_adapter:
        lacking = "--tune lora" if client is None else "--personalize adapter"
        raise FedloomError(f"{folder.path} was not trained with {lacking}, so it has no adapter. Leave --adapter out.")
    target, saved = target.resolve(), folder.adapter if adapter else folder.model
    with writing(target):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise FedloomError(f"{target} already exists and is not an empty folder. Export to a new one.")
        best = None if client is None else personal_model(folder, str(client))
        target.parent.mkdir(parents=True, exist_ok=True)
        with folder_aside(target, shared=True) as partial:
            if not best and folder.status() in ENDED and saved.is_dir():
                for file in saved.iterdir():
                    shutil.copyfile(file, partial / file.name)
                return target
            best = best or best_model(folder, "cpu", Generating(), from_checkpoint=True)
            if adapter:
                save_adapter(best.network, best.config, best.task.head, partial)
            else:
                save_model(best.network, best.config, partial)
    return target
