"""Adapt the options of `train` to real sites, and check them before any site is waited for."""

from typing import Any

from fedloom.config import Config, flag
from fedloom.config.client_names import find_clients
from fedloom.errors import FedloomError
from fedloom.privacy.secagg import masks
from fedloom.sites.job import SIMULATION_OPTIONS, SITE_READ_OPTIONS
from fedloom.sites.pki.kit import Kit

_HEAD_SUMS_NOTE = (
    "Without --secure, a site sends the sums for the closed-form head only if it has changed its policy to allow it."
)


def adapt_to_sites(config: Config, *, demands_closed_form_head: bool) -> tuple[Config, list[str]]:
    """Return the configuration without what only a simulation can do, and notes that tell the user what changed."""
    changes: dict[str, Any] = {}
    notes = []

    simulation_options = [key for key in SIMULATION_OPTIONS if not config.is_default(key)]
    if simulation_options:
        notes.append(f"These are for a simulation, and are left out: {_flags(simulation_options)}.")
    for key in simulation_options:
        changes[key] = Config.model_fields[key].default

    read_options = [key for key in SITE_READ_OPTIONS if not config.is_default(key)]
    if read_options:
        notes.append(f"These are for the server's own files; each site gives `join` its own: {_flags(read_options)}.")

    if config.tune == "full" and not config.embeddings:
        changes["embeddings"] = "frozen"
        if config.scratch or not config.release.freezes_embeddings:  # a simulation would train them
            notes.append("The word embeddings are frozen, since their updates name a site's words. See --embeddings.")

    needs_unmasked_head_sums = config.solves_head and not config.secure and config.task not in ("seq2seq", "lm")
    if needs_unmasked_head_sums:
        if demands_closed_form_head or (config.head_init and config.only_solves_head):
            notes.append(f"{_HEAD_SUMS_NOTE} If a site keeps them back, add --secure, or use --head-init random.")
        else:  # a simulation's config.toml says `solved` whether or not that was asked for
            notes.append(f"{_HEAD_SUMS_NOTE} The head is then trained like the other layers.")
            changes["head_init"] = None
    return config.model_copy(update=changes), notes


def invited_sites(kit: Kit, config: Config) -> list[str]:
    """Return the sites that are not excluded. Raise `FedloomError` if they are too few for --quorum or --secure."""
    excluded = find_clients("--exclude", config.exclude, kit.info.sites)
    names = [name for name in kit.info.sites if name not in excluded]
    needed = config.quorum or 1
    if len(names) < needed:
        raise FedloomError(f"The run needs {needed} of its sites, and has {len(names)}. See --quorum and --exclude.")
    fewest_at_start = config.quorum or len(names)
    if config.secure and fewest_at_start < masks.MIN_CLIENTS:
        raise FedloomError(
            f"--secure hides an update among at least {masks.MIN_CLIENTS} sites. Add sites, or raise --quorum."
        )
    return names


def _flags(keys: list[str]) -> str:
    return ", ".join(flag(key) for key in keys)
