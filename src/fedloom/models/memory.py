"""Choose the size of a pass, and whether to checkpoint, so that training fits in memory."""

import torch

from fedloom import resources
from fedloom.config import Config
from fedloom.models.fast.runner import FastModelRunner
from fedloom.models.runner import ModelRunner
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


def token_bytes(runner: ModelRunner, length: float, gradient_checkpointing: bool) -> float:
    """About what the backward pass keeps of each token, in sequences of this length."""
    shape, trainable = runner.trainable.shape, runner.trainable
    layers = max(shape.depth - (trainable.frozen_layers or 0), 1)
    layer = 30 * shape.width + 3 * shape.width / 32 * length  # states, and each head's attention
    logits = (
        4 * trainable.last.out_features if trainable.is_generative and not isinstance(runner, FastModelRunner) else 0
    )
    return 4 * ((layers * shape.width + layer if gradient_checkpointing else layers * layer) + logits)


def fit_to_memory(runner: ModelRunner, config: Config, tokens: Tokens) -> None:
    """Set the network's `micro_batch_tokens` and `recomputes`. A pass holds at least one whole row."""
    room = 0.7 * (free_bytes(runner.device) - 4 * _BUFFERS * runner.layout.trained)
    longest = int(tokens.sizes.max(initial=1))
    length = min(longest, tokens.window or longest)
    is_tight = longest * token_bytes(runner, length, gradient_checkpointing=False) > room
    can = isinstance(runner, FastModelRunner) or runner.model.supports_gradient_checkpointing
    runner.gradient_checkpointing = can and (
        is_tight if config.checkpointing == "auto" else config.checkpointing == "on"
    )
    if runner.gradient_checkpointing and not isinstance(runner, FastModelRunner):
        model = runner.model  # the method has a new name in later versions of transformers
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    fitting = max(int(room / token_bytes(runner, length, runner.gradient_checkpointing)), 1)
    # A power of two, so that a little more or less free memory gives the same run.
    chosen = min(2 ** (fitting.bit_length() - 1), _ENOUGH[runner.device.type])
    runner.micro_batch_tokens = chosen if config.micro_batch == "auto" else config.micro_batch
