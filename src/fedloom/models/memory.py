"""Choose the size of a pass, and whether to checkpoint, so that training fits in memory."""

import torch

from fedloom import resources
from fedloom.config import Config
from fedloom.models.fast.runner import PackedNetwork
from fedloom.models.runner import Network
from fedloom.models.tokens import Tokens

_ENOUGH = {"cpu": 2048, "cuda": 16384}  # tokens at which matrix products reach their full speed
_BUFFERS = 6  # of the weights that train: the sum, the gradient, a working copy, two moments and the best


def free_bytes(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on a device."""
    if device.type == "cpu":
        return resources.available_memory()
    # The driver counts the blocks that torch has cached as used, though torch will hand them out again.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def token_bytes(network: Network, length: float, recomputes: bool) -> float:
    """About what the backward pass keeps of each token, in sequences of this length."""
    shape, tuning = network.tuning.shape, network.tuning
    layers = max(shape.depth - (tuning.frozen_layers or 0), 1)
    layer = 30 * shape.width + 3 * shape.width / 32 * length  # states, and each head's attention
    logits = 4 * tuning.last.out_features if tuning.writes and not isinstance(network, PackedNetwork) else 0
    return 4 * ((layers * shape.width + layer if recomputes else layers * layer) + logits)


def fit(network: Network, config: Config, tokens: Tokens) -> None:
    """Set the network's `tokens_at_once` and `recomputes`. A pass holds at least one whole row."""
    room = 0.7 * (free_bytes(network.device) - 4 * _BUFFERS * network.layout.trained)
    longest = int(tokens.sizes.max(initial=1))
    length = min(longest, tokens.window or longest)
    is_tight = longest * token_bytes(network, length, recomputes=False) > room
    can = isinstance(network, PackedNetwork) or network.model.supports_gradient_checkpointing
    network.recomputes = can and (is_tight if config.checkpointing == "auto" else config.checkpointing == "on")
    if network.recomputes and not isinstance(network, PackedNetwork):
        model = network.model  # the method has a new name in later versions of transformers
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    fitting = max(int(room / token_bytes(network, length, network.recomputes)), 1)
    # A power of two, so that a little more or less free memory gives the same run.
    chosen = min(2 ** (fitting.bit_length() - 1), _ENOUGH[network.device.type])
    network.tokens_at_once = chosen if config.micro_batch == "auto" else config.micro_batch
