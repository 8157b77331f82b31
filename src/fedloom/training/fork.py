"""Start a run from the weights of another, its parent."""

from pathlib import Path

from fedloom.analysis.summary import best_round
from fedloom.config import Config
from fedloom.errors import FedloomError, quoted_list
from fedloom.models.build import fingerprint
from fedloom.models.runner import ModelRunner
from fedloom.runs import checkpoints
from fedloom.runs.folder import RunFolder
from fedloom.simulation.inputs import source_records
from fedloom.simulation.simulation import Simulation


def resolve_fork(config: Config, simulation: Simulation) -> tuple[Config, list[str]]:
    """Check that the run can start from its parent. Return the configuration with the round as a number, and notes."""
    if not config.fork:
        return config, []
    config = config.model_copy(update={"fork_round": _fork_round(config)})
    _check_fits_parent(config, simulation)
    return config, _fork_notes(config, simulation)


def load_fork(config: Config, runner: ModelRunner) -> None:
    """Load the parent's checkpoint into the runner's weights. Under --new-head, the last layer is left out."""
    path = _checkpoint_path(config)
    names = checkpoints.names_in(path)
    if config.new_head:
        last_layer = set(runner.trainable.last.parameters())
        names -= {name for name, parameter in runner.parameters.items() if parameter in last_layer}
    checkpoints.load_into(path, {name: runner.layout.slots[name].of(runner.weights) for name in names})


def _parent(config: Config) -> RunFolder:
    assert config.fork
    return RunFolder(Path(config.fork).expanduser())


def _fork_round(config: Config) -> int | None:
    parent = _parent(config)
    manifest = parent.manifest()
    rounds = parent.rounds()
    if not rounds:
        raise FedloomError(f"{parent.path} has no model yet. Wait for its first round.")
    if isinstance(config.fork_round, int):
        return config.fork_round
    if config.fork_round == "last":
        return int(rounds[-1]["round"])
    return best_round(manifest, rounds)


def _checkpoint_path(config: Config) -> Path:
    assert isinstance(config.fork_round, int)
    parent = _parent(config)
    path = parent.weights_path(config.fork_round)
    if not path.exists():
        raise FedloomError(
            f"{parent.path} has no checkpoint of round {config.fork_round}. A run keeps its best and its last round, "
            "until checkpoints/ is deleted. Fork one of those, or train from the start."
        )
    return path


def _check_fits_parent(config: Config, simulation: Simulation) -> None:
    """Refuse a fork whose labels or model are not the parent's, or that trains less of that model."""
    parent = _parent(config)
    manifest = parent.manifest()
    parent_config = parent.config()
    saved_names = checkpoints.names_in(_checkpoint_path(config))
    if manifest["labels"] != simulation.dataset.label_names:
        labels = quoted_list(manifest["labels"])
        raise FedloomError(f"{parent.path} has the labels {labels}. Give those, with --labels.")

    runner = simulation.runner
    is_same_model = manifest["model_fingerprint"] == fingerprint(runner, saved_names)
    is_same_lora_scale = parent_config.lora_alpha == config.lora_alpha
    trains_all_saved = saved_names <= runner.layout.slots.keys()
    if not (is_same_model and is_same_lora_scale and trains_all_saved):
        raise FedloomError(
            f"A fork trains at least the same part of the same model. {parent.path} has --model {parent_config.model}, "
            f"--tune {parent_config.tune} and --head-init {parent_config.head_init}: give those, and its --seed and "
            "LoRA options."
        )


def _fork_notes(config: Config, simulation: Simulation) -> list[str]:
    parent = _parent(config)
    parent_config = parent.config()
    notes = [f"Starting from round {config.fork_round} of {parent.path}."]
    if simulation.task.head.labels and config.solves_head and not parent_config.solves_head:
        notes.append(
            "Its trained head is replaced by a closed-form one. --head-init random starts from the trained one."
        )
    if set(config.exclude) - set(parent_config.exclude):
        notes.append("What the excluded clients taught that run is still in its weights.")
    parent_data = [source["fingerprint"] for source in parent.manifest()["sources"]]
    fork_data = [source["fingerprint"] for source in source_records(simulation.dataset)]
    if parent_data != fork_data or _split_options(parent_config) != _split_options(config):
        notes.append("Its data or hold-outs differ, so it may have trained on rows that are held out here.")
    return notes


def _split_options(config: Config) -> tuple[object, ...]:
    """Return the options that decide which rows are held out."""
    return config.seed, config.share("val"), config.share("test"), config.group_column, config.split_column
