"""Build a stored run's simulation again, and refuse data or a model that is no longer the same."""

from dataclasses import replace

from fedloom.config import Config
from fedloom.data.dataset import FederatedDataset
from fedloom.errors import FedloomError, quoted_list
from fedloom.models.device import find_device
from fedloom.runs.folder import RunFolder
from fedloom.server.federation import Federation
from fedloom.server.roles import Roster
from fedloom.simulation.inputs import Inputs, gather_inputs, source_records
from fedloom.simulation.simulation import RuntimeFactory, build_simulation
from fedloom.training.manifest import check_same_clients, check_same_rows
from fedloom.training.prepare import PreparedRun, prepare_run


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


def reopen_simulation(
    folder: RunFolder, config: Config, dataset: FederatedDataset, runtime_factory: RuntimeFactory | None = None
) -> PreparedRun:
    """Build a stored run's model and clients again, and check that they are the same."""
    manifest = folder.manifest()
    simulation = build_simulation(config, dataset)

    def connect(config: Config) -> tuple[Federation, Roster]:
        federation, roster = simulation.build_federation(config, folder, manifest.get("counted"), runtime_factory)
        check_same_clients(folder, dataset, roster)
        return federation, roster

    return prepare_run(config, simulation, connect, stored_manifest=manifest)
