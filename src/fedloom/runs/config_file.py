"""A configuration as a TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Any

from fedloom.config import IN_MEMORY, Config, option_name, validate
from fedloom.errors import FedloomError

VERSION = 1


def read_versioned(path: Path, known: int, kind: str) -> dict[str, Any]:
    """A TOML file without its `version`, which may be left out."""
    try:
        stored = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FedloomError(f"Cannot read the {kind} {path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise FedloomError(f"{path} is not valid TOML in UTF-8: {error}. Correct the file.") from None
    if str(version := stored.pop("version", known)) != str(known):
        raise FedloomError(f"{path} has version {version!r}, and this fedloom reads {known}. Upgrade fedloom.")
    return stored


def read_toml(path: Path) -> dict[str, Any]:
    """The options that a TOML file sets. Its relative paths start from its own folder."""
    stored = read_versioned(path, VERSION, "configuration")
    checked = validate(Config, {option_name(key): value for key, value in stored.items()}, f"In {path}: ")
    return with_absolute_paths(checked, path.parent).model_dump(include=checked.model_fields_set)


def with_absolute_paths(config: Config, folder: Path) -> Config:
    """The same configuration with absolute paths, so that it means the same from any working directory."""

    def absolute(name: Any) -> Any:
        is_path = isinstance(name, str) and name != IN_MEMORY
        return os.path.normpath((folder / Path(name).expanduser()).absolute()) if is_path else name

    paths = {
        "data": [absolute(name) for name in config.data],
        "val": absolute(config.val),
        "test": absolute(config.test),
        "fork": absolute(config.fork),
    }
    for key in ("model", "embedder"):
        if (name := getattr(config, key)) and Path(absolute(name)).is_dir():
            paths[key] = absolute(name)
    if (config.partition or "").startswith("file:"):
        paths["partition"] = "file:" + absolute(str(config.partition).removeprefix("file:"))
    return config.model_copy(update=paths)
