"""`join` watches over the job process, which holds the rows, the model and the connection, and starts it again."""

import json
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom import processes
from fedloom.config import Config, flag, validate
from fedloom.errors import FedloomError
from fedloom.reporting.progress import Progress
from fedloom.runs.config_file import with_absolute_paths
from fedloom.runs.locations import Location
from fedloom.sites.job import JOIN_OPTIONS
from fedloom.sites.pki.kit import POLICY, Kit
from fedloom.sites.site.policy import read_policy

_DEATHS, _SPAN = 5, 600  # so many in so many seconds are no accident


def own_options(data: Location, options: Mapping[str, Any]) -> dict[str, Any]:
    """A site's options as JSON, checked, with absolute paths."""
    given = {key: value for key, value in options.items() if value is not None}
    config = validate(Config, given | {"data": data})
    if foreign := given.keys() - set(JOIN_OPTIONS):
        raise FedloomError(f"{flag(min(foreign))} is the server's to set. Leave it out of `join`.")
    if config.model and not Path(config.model).expanduser().is_dir():
        raise FedloomError(f"There is no folder {config.model}. At a site, --model says where the server's model lies.")
    return with_absolute_paths(config, Path.cwd()).model_dump(include=config.model_fields_set)


def supervise(
    kit: Kit, data: Location, out: Location | None, alone: bool, quiet: bool, options: Mapping[str, Any]
) -> Path:
    progress, deaths = Progress(quiet), list[float]()
    read_policy(kit.path / POLICY)
    settings = {"kit": str(kit.path), "options": own_options(data, options), "alone": alone, "quiet": quiet}
    settings["out"] = out and str(Path(out).absolute())
    for sentence in kit.cautions():
        progress.say(sentence)
    with kit.held(), tempfile.TemporaryDirectory() as folder:
        outcome = Path(folder, "outcome.json")
        while True:
            again = settings | {"outcome": str(outcome), "is_restart": bool(deaths)}
            with processes.child_process("fedloom.sites", again, {"HF_HUB_OFFLINE": "1"}) as job:
                code = job.wait()
            if outcome.exists():
                break
            deaths = [each for each in deaths if each > time.monotonic() - _SPAN] + [time.monotonic()]
            if code >= 0 or len(deaths) >= _DEATHS:
                raise FedloomError(
                    f"The job process {processes.describe_exit(code)}. Remove the cause, and join again."
                )
            progress.say(f"The job process {processes.describe_exit(code)}. Starting it again.")
        ending = json.loads(outcome.read_bytes())
    if "error" in ending:
        raise FedloomError(ending["error"])
    return Path(ending["run"])
