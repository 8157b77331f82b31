"""Find which sites of a run are connected, from the server's log of them."""

from typing import Any

from fedloom.runs.folder import RunFolder
from fedloom.runs.journal import Journal
from fedloom.runs.records import delivered_round


def site_status(folder: RunFolder) -> list[dict[str, Any]]:
    """Return each site's status. None is connected to a run that is not running, whatever the log last said."""
    manifest = folder.manifest()
    is_running = folder.status() == "running"
    sites: dict[str, dict[str, Any]] = {}
    for client in manifest["clients"]:
        name = client["name"]
        sites[name] = {"name": name, "connected": False, "since": None, "has_model": False, "ignored": 0}

    for entry in Journal(folder.sites_path).entries("started", "connected", "disconnected", "delivered", "ignored"):
        kind = entry["kind"]
        if kind == "started":  # a server that starts has no connections
            for site in sites.values():
                site.update(connected=False, since=entry["time"])
            continue
        if entry["site"] not in sites:
            continue
        site = sites[entry["site"]]
        if kind == "connected":
            site.update(connected=is_running, since=entry["time"])
        elif kind == "disconnected":
            site.update(connected=False, since=entry["time"])
        elif kind == "ignored":
            site["ignored"] += 1
        elif kind == "delivered" and delivered_round(entry) == manifest.get("best_round"):
            site["has_model"] = True
    return list(sites.values())
