"""Which sites of a run are connected, from the server's log of them."""

from typing import Any

from fedloom.runs.folder import RunFolder
from fedloom.runs.journal import Journal
from fedloom.runs.records import delivered_round


def site_status(folder: RunFolder) -> list[dict[str, Any]]:
    """None is connected to a run that is not running, whatever the log last said."""
    manifest, is_running = folder.manifest(), folder.status() == "running"
    blank = {"connected": False, "since": None, "has_model": False, "ignored": 0}
    sites: dict[str, dict[str, Any]] = {each["name"]: dict(blank) for each in manifest["clients"]}
    for entry in Journal(folder.sites_path).entries("started", "connected", "disconnected", "delivered", "ignored"):
        kind, site = entry["kind"], sites.get(entry["site"], dict(blank))
        for each in sites.values() if kind == "started" else [site] if kind.endswith("connected") else ():
            each |= {"connected": is_running and kind == "connected", "since": entry["time"]}
        if kind == "delivered" and delivered_round(entry) == manifest.get("best_round"):
            site["has_model"] = True
        site["ignored"] += kind == "ignored"
    return [{"name": name} | site for name, site in sites.items()]
