"""Shorten the absolute paths among a study's options, which its report must not show."""

from collections.abc import Iterable, Iterator
from pathlib import PurePath

from fedloom.studies.grid import GridRow


class ShortPaths:
    """Replaces each absolute path by its file name, with as many folders as it takes to tell it from the others."""

    def __init__(self, rows: Iterable[GridRow]) -> None:
        paths = {path for row in rows for path in _absolute_paths([row.settings, row.candidates])}
        longest_first = sorted(paths, key=len, reverse=True)  # one path may be the start of another
        self._names = {path: _short_name(path, paths) for path in longest_first}

    def shorten(self, text: str) -> str:
        """Return the text with each of the study's paths replaced by its short name."""
        for path, name in self._names.items():
            text = text.replace(path, name)
        return text


def _absolute_paths(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _absolute_paths(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _absolute_paths(item)
    elif isinstance(value, str):
        path = value.removeprefix("file:")
        if PurePath(path).is_absolute() and PurePath(path).name:
            yield path


def _short_name(path: str, paths: set[str]) -> str:
    parts = PurePath(path).parts[1:]
    others = {PurePath(other).parts[1:] for other in paths} - {parts}
    depth = 1
    while depth < len(parts) and any(other[-depth:] == parts[-depth:] for other in others):
        depth += 1
    return "/".join(parts[-depth:])
