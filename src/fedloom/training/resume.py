"""Build a stored run's simulation again, and refuse data or a model that is no longer the same."""

from dataclasses import replace
from typing import Any

from fedloom.config import Config
from fedloom.data.dataset import FederatedDataset
from fedloom.errors import FedloomError, quoted_list
from fedloom.models import hub
from fedloom.models.build import fingerprint
from fedloom.models.device import find_device
from fedloom.runs.folder import RunFolder
from fedloom.server.federation import Federation
from fedloom.server.roles import Roster
from fedloom.simulation.inputs import Inputs, gather_inputs, source_records
from fedloom.simulation.simulation import RuntimeFactory, Simulation, build_simulation


def reload_dataset(folder: RunFolder, sources: Inputs) -> tuple[Config, FederatedDataset]:
    manifest, given = folder.manifest(), sources.config
    if "served" in manifest or "site" in manifest:
        raise FedloomError("The run was made on real sites, and only a simulation can read its clients' rows again.")
    dealing = ("partition", "label_mix", "clusters")
    if manifest.get("is_partition_pinned"):  # another machine's clusters may differ, and a saved file may be gone
        pinned = {key: Config.model_fields[key].default for key in dealing}
        pinned["partition"] = f"file:{folder.partition_path}"
        sources = replace(sources, config=given.model_copy(update=pinned))
    settings, dataset = sources.load_dataset()
    if "new_head" not in given.model_fields_set and settings.task in ("classify", "tag") and not settings.solves_head:
        # Runs from before that option always began with a new head, unless a fork's weights replaced it.
        awaits_fork = bool(settings.fork) and folder.last_round() < 0
        settings = settings.model_copy(update={"new_head": not awaits_fork})
    check_same_rows(manifest["sources"], source_records(dataset))
    if len(dataset.files) > 1 and list(dataset.clients) != (names := [each["name"] for each in manifest["clients"]]):
        raise FedloomError(f"Files name their clients, and this run's are {quoted_list(names)}. Restore those names.")
    return settings.model_copy(update={key: getattr(given, key) for key in dealing}), dataset


def reload_dataset_for_analysis(
    folder: RunFolder, data: object = None, **moved: object
) -> tuple[Config, FederatedDataset]:
    """To look at a run, and not to go on with it: one from a GPU is opened on the CPU where that GPU is absent."""
    config = folder.config()
    try:
        find_device(config.device)
    except FedloomError:
        moved |= {"device": "cpu", "precision": config.base_precision, "micro_batch": "auto", "checkpointing": "auto"}
    return reload_dataset(folder, gather_inputs(data, folder.config_path, moved))


def reopen(
    folder: RunFolder, settings: Config, dataset: FederatedDataset, runtime_factory: RuntimeFactory | None = None
) -> tuple[Simulation, Federation, Roster]:
    manifest, simulation = folder.manifest(), build_simulation(settings, dataset)
    federation, roster = simulation.build_federation(settings, folder, manifest.get("counted"), runtime_factory)
    check_same_model(manifest, settings, fingerprint(simulation.runner))
    if _without_tag_counts(client_records(dataset, roster)) != _without_tag_counts(manifest["clients"]):
        raise FedloomError(f"The rows no longer fall to the same clients. Undo any change to {folder.config_path}.")
    if counted_records(roster) != manifest.get("counted", {}):
        raise FedloomError("The count of duplicates no longer covers the same clients. Resume when all can answer.")
    return simulation, federation, roster


def _without_tag_counts(clients: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`adjacent_tags` are only drawn, and a stored run may have them for more tags than a new one would."""
    return [client | {"adjacent_tags": None} for client in clients]


def counted_records(roster: Roster) -> dict[str, int]:
    """The training rows that --dedup left to each client that it covers."""
    return {name: client.rows["train"] for name, client in roster.counted.items()}


def client_records(dataset: FederatedDataset, roster: Roster) -> list[dict[str, Any]]:
    """As run.json lists them."""
    return [
        {"name": name, "role": roster.roles[name], "rows": sum(client.rows.values())}
        | {f"{split}_rows": rows for split, rows in client.rows.items()}
        | {"train_labels": dict(zip(dataset.label_names, client.labels, strict=True))}
        | ({"adjacent_tags": client.adjacent_tags} if client.adjacent_tags else {})
        for name, client in roster.described.items()
    ]


def check_same_model(manifest: dict[str, Any], config: Config, found: str) -> None:
    if found != manifest["model_fingerprint"]:
        remedy = hub.remedy_for_change(hub.Source(config.model, config.revision))
        raise FedloomError(f"The model {config.model} has changed since the run began. {remedy}")


def check_same_rows(before: list[dict[str, Any]], now: list[dict[str, Any]]) -> None:
    if [each["role"] for each in before] != [each["role"] for each in now]:
        raise FedloomError(f"The run began with {', '.join(each['source'] for each in before)}. Give the same data.")
    for old, new in zip(before, now, strict=True):
        if old["fingerprint"] != new["fingerprint"]:
            raise FedloomError(
                f"The data in {new['source']} has changed since the run began ({old['rows']:,} rows then, "
                f"{new['rows']:,} now). Restore it, point --data at a copy of the original, or train again."
            )
