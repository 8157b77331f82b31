"""What the page draws of one round's updates."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from fedloom.analysis.directions import Map, map_of, similarity
from fedloom.analysis.updates import read_updates
from fedloom.errors import FedloomError
from fedloom.runs.folder import RunFolder
from fedloom.web.views.overview import packed, withheld

_MOST_GROUPS = 16


def rounds_with_updates(folder: RunFolder) -> list[int]:
    return [each["round"] for each in folder.rounds() if any("norm" in own for own in each["clients"].values())]


def round_view(folder: RunFolder, round: int) -> dict[str, Any]:
    if why := withheld(folder.config()).get("updates"):
        raise FedloomError(why)
    if round not in (having := rounds_with_updates(folder)):
        raise FedloomError(f"No client trained in round {round}." + " Choose another." * bool(having))
    updates, first = read_updates(folder, round), folder.updates_path(having[0])
    drawn = map_of(updates).turned_to(_first_map(folder.path, having[0], first.stat().st_mtime_ns))
    groups, cosines = similarity(updates, drawn.points, _MOST_GROUPS)
    places = {each["name"]: place for place, each in enumerate(folder.manifest()["clients"])}
    clients = [places[name] for name in updates.clients]
    return {
        "round": round,
        "clients": clients,
        "layers": updates.layers,
        "layer_norms": packed(updates.layer_norms),
        "points": packed(drawn.points),
        "shown": drawn.shown,
        "groups": [[clients[at] for at in group] for group in groups],
        "cosines": packed(cosines),
    }


@lru_cache(maxsize=8)
def _first_map(path: Path, round: int, written: int) -> Map:
    """Later maps are turned to match it, so that clients do not jump about as the rounds play."""
    return map_of(read_updates(RunFolder(path), round))
