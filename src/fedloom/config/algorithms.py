"""The table of algorithms, with what the rest of fedloom needs to know about each.

The table is here, and not beside the implementations, so that `--help`, the checks of options and `show` can read it
without importing torch.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class AlgorithmInfo:
    """What an algorithm declares about itself. Other code tests these fields, and never the algorithm's name."""

    title: str
    implementation: str  # the subclass of `Algorithm`, as module.Class under fedloom.algorithms
    sends_gradient: bool = False  # a client sends one gradient, and not the change after local steps
    can_share_a_pass: bool = False  # on one batch, the update follows from the plain gradient, value by value
    corrects_gradient: bool = False  # local steps change the gradient, so they can move any weight
    default_mu: float | None = None  # None if it has no proximal term
    # The name of a model-sized vector that a client keeps between rounds. Do not use "kept" for a new one: stored runs
    # have that name for both SCAFFOLD's and top-k's state, which cannot be used together.
    client_state: str | None = None
    is_personal: bool = False  # the client's state is its personal model
    has_control_variates: bool = False  # the server keeps one, and it goes both ways beside the weights


ALGORITHMS = {
    "fedavg": AlgorithmInfo("FedAvg", "fedavg.FedAvg", can_share_a_pass=True),
    "fedsgd": AlgorithmInfo("FedSGD", "fedsgd.FedSGD", sends_gradient=True, can_share_a_pass=True),
    "fedprox": AlgorithmInfo("FedProx", "fedprox.FedProx", corrects_gradient=True, default_mu=0.01),
    "scaffold": AlgorithmInfo(
        "SCAFFOLD", "scaffold.Scaffold", corrects_gradient=True, client_state="kept", has_control_variates=True
    ),
    "ditto": AlgorithmInfo("Ditto", "ditto.Ditto", default_mu=0.1, client_state="personal", is_personal=True),
}

# The algorithms that fedloom takes when the user has named none.
LOCAL_STEPS = "fedavg"
ONE_GRADIENT = "fedsgd"

_PLUGIN = AlgorithmInfo("", "plugin.PluginAlgorithm", corrects_gradient=True)


def algorithm_info(name: str) -> AlgorithmInfo:
    """Return what is declared for an algorithm in the table, for `auto`, or for a plug-in's `module:Name`."""
    if name == "auto":  # whichever is chosen later has no state, and no option of its own
        return ALGORITHMS[LOCAL_STEPS]
    if name in ALGORITHMS:
        return ALGORITHMS[name]
    return replace(_PLUGIN, title=name)
