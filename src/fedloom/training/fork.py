"""Start a run from the weights of another."""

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
    """The configuration with the round as a number, and what to say of it."""
    if not config.fork:
        return config, []
    parent = RunFolder(Path(config.fork).expanduser())
    manifest, before = parent.manifest(), parent.config()
    rounds = parent.rounds()
    if not rounds:
        raise FedloomError(f"{parent.path} has no model yet. Wait for its first round.")
    named = {"best": best_round(manifest, rounds), "last": rounds[-1]["round"]}
    wanted = "best" if config.fork_round is None else config.fork_round
    config = config.model_copy(update={"fork_round": named[wanted] if isinstance(wanted, str) else wanted})
    saved, runner = checkpoints.names_in(_checkpoint(config)), simulation.runner
    if manifest["labels"] != simulation.dataset.label_names:
        raise FedloomError(
            f"{parent.path} has the labels {quoted_list(manifest['labels'])}. Give those, with --labels."
        )
    is_same = manifest["model_fingerprint"] == fingerprint(runner, saved) and before.lora_alpha == config.lora_alpha
    if not is_same or not saved <= runner.layout.slots.keys():
        raise FedloomError(
            f"A fork trains at least the same part of the same model. {parent.path} has --model {before.model}, "
            f"--tune {before.tune} and --head-init {before.head_init}: give those, and its --seed and LoRA options."
        )
    said = [f"Starting from round {config.fork_round} of {parent.path}."]
    if simulation.task.head.labels and config.solves_head and not before.solves_head:
        said.append("Its trained head is replaced by a solved one. --head-init random starts from the trained one.")
    if set(config.exclude) - set(before.exclude):
        said.append("What the excluded clients taught that run is still in its weights.")
    sources = [
        [each["fingerprint"] for each in own] for own in (manifest["sources"], source_records(simulation.dataset))
    ]
    if sources[0] != sources[1] or _splitting(before) != _splitting(config):
        said.append("Its data or hold-outs differ, so it may have trained on rows that are held out here.")
    return config, said


def load_fork(config: Config, runner: ModelRunner) -> None:
    path = _checkpoint(config)
    names = checkpoints.names_in(path)
    if config.new_head:
        last = set(runner.trainable.last.parameters())
        names -= {name for name, parameter in runner.parameters.items() if parameter in last}
    checkpoints.load_into(path, {name: runner.layout.slots[name].of(runner.weights) for name in names})


def _checkpoint(config: Config) -> Path:
    assert config.fork and isinstance(config.fork_round, int)
    parent = RunFolder(Path(config.fork).expanduser())
    if not (path := parent.weights_path(config.fork_round)).exists():
        raise FedloomError(
            f"{parent.path} has no checkpoint of round {config.fork_round}. A run keeps its best and its last round, "
            "until checkpoints/ is deleted. Fork one of those, or train from the start."
        )
    return path


def _splitting(config: Config) -> tuple[object, ...]:
    return config.seed, config.share("val"), config.share("test"), config.group_column, config.split_column
