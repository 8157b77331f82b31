"""Fit training to memory: the size of a micro-batch, gradient checkpointing, and how many clients train at once."""

import torch

from fedloom import resources
from fedloom.config import Config
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Tokens

_FLOAT_BYTES = 4
_USABLE_SHARE = 0.7  # of the free memory
_FULL_SPEED_TOKENS = {"cpu": 2048, "cuda": 16384}  # at which matrix products reach their full speed
_WEIGHT_COPIES = 6  # of the weights that train: the sum, the gradient, a working copy, two moments and the best

# Clients that train at once, each in a thread.
_MAX_PARALLEL_CLIENTS = 4  # Python runs one thread at a time between torch's operations
_MIN_PARALLEL_WIDTH = 256  # a narrower model spends most of its time in Python
_WEIGHT_COPIES_PER_THREAD = 4  # the gradient, a working copy and two moments

# What a layer keeps of each token for the backward pass.
_STATES_PER_LAYER = 30  # vectors of the model's width
_ATTENTION_COPIES = 3  # of each head's scores
_HEAD_WIDTH = 32  # assumed, to estimate the number of heads
_LOGITS_COPIES = 4  # on the reference path; the fast path computes logits in chunks


def free_bytes(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on a device."""
    if device.type == "cpu":
        return resources.available_memory()
    # The driver counts the blocks that torch has cached as used, though torch will hand them out again.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free, _ = torch.cuda.mem_get_info(device)
    return free + cached


def token_bytes(runner: ModelRunner, length: float, gradient_checkpointing: bool) -> float:
    """Return about how many bytes the backward pass keeps of each token, in sequences of this length."""
    trainable = runner.trainable
    width = trainable.shape.width
    trained_layers = max(trainable.shape.depth - (trainable.frozen_layers or 0), 1)
    layer_floats = _STATES_PER_LAYER * width + _ATTENTION_COPIES * width / _HEAD_WIDTH * length
    if gradient_checkpointing:  # each layer's input, and the activations of the one that is computed again
        floats = trained_layers * width + layer_floats
    else:
        floats = trained_layers * layer_floats
    if trainable.is_generative and not runner.is_fast:
        floats += _LOGITS_COPIES * trainable.last.out_features
    return _FLOAT_BYTES * floats


def fit_to_memory(runner: ModelRunner, config: Config, tokens: Tokens) -> None:
    """Set the runner's `micro_batch_tokens`, `gradient_checkpointing` and `parallel_clients`."""
    weight_bytes = _FLOAT_BYTES * _WEIGHT_COPIES * runner.layout.trained
    budget = _USABLE_SHARE * (free_bytes(runner.device) - weight_bytes)
    longest_row = int(tokens.sizes.max(initial=1))
    longest_sequence = min(longest_row, tokens.window or longest_row)

    if config.checkpointing == "auto":
        longest_row_bytes = longest_row * token_bytes(runner, longest_sequence, gradient_checkpointing=False)
        wants_checkpointing = longest_row_bytes > budget
    else:
        wants_checkpointing = config.checkpointing == "on"
    runner.set_gradient_checkpointing(wants_checkpointing)

    bytes_per_token = token_bytes(runner, longest_sequence, runner.gradient_checkpointing)
    if config.micro_batch == "auto":
        tokens_that_fit = max(int(budget / bytes_per_token), 1)
        # A power of two, so that a little more or less free memory gives the same run.
        power_of_two = 2 ** (tokens_that_fit.bit_length() - 1)
        runner.micro_batch_tokens = min(power_of_two, _FULL_SPEED_TOKENS[runner.device.type])
    else:
        runner.micro_batch_tokens = config.micro_batch

    if runner.can_run_in_threads and runner.trainable.shape.width >= _MIN_PARALLEL_WIDTH:
        pass_bytes = max(runner.micro_batch_tokens, longest_row) * bytes_per_token
        thread_bytes = pass_bytes + _FLOAT_BYTES * _WEIGHT_COPIES_PER_THREAD * runner.layout.trained
        threads_that_fit = max(int(budget / config.workers / thread_bytes), 1)
        runner.parallel_clients = min(threads_that_fit, runner.machine.threads, _MAX_PARALLEL_CLIENTS)
