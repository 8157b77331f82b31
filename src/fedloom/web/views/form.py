"""The set-up form: its fields, from the configuration's schema, and the command that its values make."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from fedloom.config import IN_MEMORY, Config, Repeated, conflicts, flag, validate
from fedloom.config.fields import explanation, is_plugin, metavar, section_of
from fedloom.config.sites import SiteOptions
from fedloom.config.task_defaults import with_privacy_defaults
from fedloom.errors import FedloomError
from fedloom.runs.folder import RunFolder
from fedloom.web.run_store import RunStore

Values = dict[str, str | bool | list[str]]  # as they would be typed after each flag


def fields() -> list[dict[str, Any]]:
    hints = get_type_hints(Config, include_extras=True)

    def field(key: str) -> dict[str, Any]:
        kinds = [each for each in (hints[key], *get_args(hints[key])) if each is not type(None)]
        choices = next((get_args(each) for each in kinds[:2] if get_origin(each) is Literal), ())
        kind = "switch" if hints[key] is bool else "list" if hints[key] == Repeated else "choice" if choices else "text"
        about = {"section": section_of(Config, key), "help": explanation(Config, key), "example": metavar(Config, key)}
        return {"key": key, "kind": kind, "choices": choices} | about

    return [
        field(key) for key in Config.model_fields if key != "data" and section_of(Config, key) != SiteOptions.__doc__
    ]


def values_of(folder: RunFolder) -> Values:
    """What was asked of a run. An older one does not say, and there it is all that differs from the defaults."""
    config, lists = folder.config(), {"data"} | {each["key"] for each in fields() if each["kind"] == "list"}
    given = folder.manifest().get("given") or config.model_dump(exclude_defaults=True)
    values: Values = {}
    for key, value in config.model_dump(include=set(given), exclude_none=True).items():
        is_kept = isinstance(value, bool) or key in lists
        values[key] = value if is_kept else ",".join(value) if isinstance(value, list) else str(value)
    return _filled(values)


def arguments(values: Values) -> list[str]:
    """Those of `fedloom train`."""
    values = _filled(values)
    found = _listed(values.pop("data", []))
    for key, value in values.items():
        for each in [] if value is True else _listed(value):
            found += [f"{flag(key)}={each}"] if each.startswith("-") else [flag(key), each]
        found += [flag(key)] * (value is True)
    return found


def checked(values: Values, shelf: RunStore) -> Config:
    """The configuration, unless it names code to run or a path out of the dashboard's reach."""
    config = with_privacy_defaults(validate(Config, _filled(values)))
    conflicts.check(config)
    if not config.data:
        raise FedloomError("There is no data. Choose a file, or upload one.")
    if IN_MEMORY in (*config.data, config.val, config.test):
        raise FedloomError("That run's data was a frame or a dataset. Choose a file in its place.")
    refuse_code(config)
    if config.fork:
        shelf.run(config.fork)
    used: set[str] | None = None
    for key, path in _paths(config):
        is_held = Path(path).is_absolute() and shelf.holds(Path(path))
        if not is_held or (key in ("data", "val", "test") and not all(map(shelf.holds, Path(path).rglob("*")))):
            used = {each for own in _configs(shelf) for _, each in _paths(own)} if used is None else used
            if path not in used:
                raise FedloomError(
                    f"The {key} {path!r} leads outside the runs folder, and no run there uses it. "
                    f"Upload it, or copy it into {shelf.uploads} and give its full path."
                )
    return config


def refuse_code(config: Config) -> None:
    for key in ("algorithm", "aggregate"):
        if is_plugin(name := getattr(config, key)):
            raise FedloomError(
                f"{flag(key)} {name} loads Python code, which the page never does. Use the command line."
            )


def data_files(shelf: RunStore) -> list[str]:
    """Uploads, and what the runs trained on."""
    used = (path for config in _configs(shelf) for path in config.data if path != IN_MEMORY)
    return list(dict.fromkeys([*map(str, shelf.files()), *used]))


def _paths(config: Config) -> Iterator[tuple[str, str]]:
    yield from (("data", path) for path in config.data)
    yield from ((key, path) for key in ("val", "test", "fork") if isinstance(path := getattr(config, key), str))
    if (config.partition or "").startswith("file:"):
        yield "partition", str(config.partition).removeprefix("file:")
    for key in ("model", "embedder"):  # a folder of the same name would be taken before the hub's model
        name = getattr(config, key)
        if name and (not re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", name) or Path(name).exists()):
            yield key, name


def _configs(shelf: RunStore) -> Iterator[Config]:
    for folder in shelf.runs():
        with contextlib.suppress(FedloomError):  # the list of runs shows the damage
            yield folder.config()


def _filled(values: Values) -> Values:
    trimmed = {key: list(filter(None, value)) if isinstance(value, list) else value for key, value in values.items()}
    return {key: value for key, value in trimmed.items() if value}


def _listed(value: str | bool | list[str]) -> list[str]:
    return list(value) if isinstance(value, list) else [str(value)]
