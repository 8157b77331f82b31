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
_MIN_PARALLEL_TOKENS = 1024  # in a micro-batch. A smaller one means that memory is short
_WEIGHT_COPIES_PER_THREAD = 4  # the gradient, a working copy and two moments
_MAX_THREADS_BYTES = 2e9  # of those copies, in all further threads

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

    threads = _wanted_threads(runner, config)
    if config.micro_batch == "auto":
        bytes_per_token = token_bytes(runner, longest_sequence, runner.gradient_checkpointing)
        tokens_that_fit = budget / bytes_per_token
        if threads > 1:
            tokens_each = (budget - (threads - 1) * _thread_bytes(runner)) / threads / bytes_per_token
            if tokens_each >= max(_MIN_PARALLEL_TOKENS, longest_row):
                tokens_that_fit = tokens_each
            else:  # only a small micro-batch tells a resumed run that it has one thread; see below
                tokens_that_fit = min(tokens_that_fit, _MIN_PARALLEL_TOKENS - 1)
        # A power of two, so that a little more or less free memory gives the same run.
        power_of_two = 2 ** (max(int(tokens_that_fit), 1).bit_length() - 1)
        runner.micro_batch_tokens = min(power_of_two, _FULL_SPEED_TOKENS[runner.device.type])
    else:
        runner.micro_batch_tokens = config.micro_batch
    # This follows from options that a run stores, and not from the free memory, so a resumed run rounds alike.
    runner.parallel_clients = threads if runner.micro_batch_tokens >= _MIN_PARALLEL_TOKENS else 1


def _wanted_threads(runner: ModelRunner, config: Config) -> int:
    """Return how many clients would train at once, given enough memory."""
    is_plain = config.dp == "none" and not config.is_secure and config.release.trains_in_threads
    if not is_plain or not runner.can_run_in_threads or runner.trainable.shape.width < _MIN_PARALLEL_WIDTH:
        return 1
    further_threads = int(_MAX_THREADS_BYTES / max(_thread_bytes(runner), 1))
    return min(1 + further_threads, runner.machine.threads, _MAX_PARALLEL_CLIENTS)


def _thread_bytes(runner: ModelRunner) -> int:
    return _FLOAT_BYTES * _WEIGHT_COPIES_PER_THREAD * runner.layout.trained
