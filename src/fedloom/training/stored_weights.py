"""Load the global weights of a round from a run's folder, whether they were saved or must be rebuilt from the log."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedloom.algorithms.replica import Replica
from fedloom.config.plan import Plan
from fedloom.models.flat_params import ParamLayout, zeros
from fedloom.runs import checkpoints
from fedloom.runs.files import damaged
from fedloom.runs.folder import RunFolder
from fedloom.runs.sum_files import BaseFinder, read_round


def has_round(folder: RunFolder, round: int) -> bool:
    """Return whether the run keeps this round. A low-rank run keeps every one."""
    return round in folder.saved_rounds()


def weight_names(folder: RunFolder, round: int) -> set[str]:
    """Return the names of the weights that the run has for this round."""
    if folder.logged_rounds():
        round = BaseFinder(folder).base_of(round, needs_optimizer=False)
    return checkpoints.names_in(folder.weights_path(round))


def load_round(folder: RunFolder, round: int, tensors: Mapping[str, Tensor]) -> None:
    """Fill the tensors with the weights of their names. Raise `DamagedFileError` if the files do not allow that."""
    base = round
    if folder.logged_rounds():
        base = BaseFinder(folder).base_of(round, needs_optimizer=False)
    if base == round:
        checkpoints.load_into(folder.weights_path(round), tensors)
        return
    rebuilt = _rebuild(folder, base, round)
    for name, tensor in tensors.items():
        if name not in rebuilt or rebuilt[name].shape != tensor.shape:
            raise damaged(folder.weights_path(base), f"it lacks {name} in the shape {tuple(tensor.shape)}")
        tensor.copy_(rebuilt[name])


def _rebuild(folder: RunFolder, base: int, round: int) -> dict[str, Tensor]:
    """Return a round's weights by name, from those of an earlier round and the sums since."""
    cpu = torch.device("cpu")
    header, saved_weights = checkpoints.load(folder.weights_path(base))
    layout = ParamLayout.from_json(header["layout"])
    weights = layout.flatten(saved_weights, cpu)
    plan = Plan(**read_round(folder, round).header["plan"])
    replica = Replica(layout, plan, weights, zeros(layout.trained, cpu))
    if base:
        checkpoints.load_into(folder.optimizer_path(base), replica.state)
    for later_round in range(base + 1, round + 1):
        for entry in read_round(folder, later_round).entries():
            replica.apply(entry)
    return layout.named(weights)
