"""For tests that make one run in several ways."""

import safetensors.torch

from fedloom.config import flag
from fedloom.runs.folder import RunFolder


def last_weights(run):
    folder = RunFolder(run.path)
    return safetensors.torch.load_file(folder.weights_path(folder.last_round()))


def difference(one, other):
    """The largest in any weight of their last rounds.

    A solved head magnifies the rounding of its features, in weights that cancel. The validation loss stands in for it.
    """
    first, second = last_weights(one), last_weights(other)
    assert first.keys() == second.keys()
    found = {key: float((first[key] - second[key]).abs().max()) for key in first}
    if RunFolder(one.path).config().solves_head:
        ours, theirs = (run.summary()["rounds"][-1]["val"]["loss"] for run in (one, other))
        found |= dict.fromkeys(("classifier.weight", "classifier.bias"), abs(ours - theirs))
    return max(found.values())


def flags_of(options):
    return [part for key, value in options.items() for part in [flag(key), str(value)][: 1 if value is True else 2]]
