"""From a configuration to the resident model, and from it to folders that transformers and peft load."""

import hashlib
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch

from fedloom.config import Config
from fedloom.models import tuning
from fedloom.models.families import family_of
from fedloom.models.generation import decoding
from fedloom.models.load import Head, load_model, quietly
from fedloom.models.machine import settle
from fedloom.models.network import Network
from fedloom.models.packed import PackedNetwork

# `lora` is imported where it is needed, since peft takes seconds to import.


def build_network(
    config: Config, tokenizer: Any, head: Head, *, is_trained: bool = False, keeps_head: bool = False
) -> Network:
    """With `is_trained` the model is one that a run has saved: it keeps its head, and nothing of it will train."""
    machine, writes = settle(config), not head.labels
    is_halved = config.base_precision == "bf16" and (writes or not is_trained)
    model = load_model(
        config.model,
        head,
        seed=config.seed,
        scratch=config.scratch and not is_trained,
        dropout=config.dropout,
        new_head=not (config.solves_head or is_trained or keeps_head),
        dtype=torch.bfloat16 if is_halved else torch.float32,
    )
    if writes:
        model.generation_config = decoding(model, tokenizer, config)
    if config.tune == "lora" and not is_trained:
        from fedloom.models import lora

        lora.adapt(model, config, head)
    chosen = tuning.choose(model, config.model_copy(update={"tune": "head"}) if is_trained else config, writes)
    family = None if config.reference else family_of(model, head.kind)
    if family is None:
        return Network(model, tokenizer, chosen, machine)
    return PackedNetwork(model, tokenizer, chosen, machine, family)


def fingerprint(network: Network, saved: Container[str] | None = None) -> str:
    """A digest of what a checkpoint leaves out and so relies on: the vocabulary, the shapes and the frozen weights.

    `saved` names the weights that the checkpoint holds, if it is another run's.
    """
    digest = hashlib.sha256(repr(sorted(network.tokenizer.get_vocab().items())).encode())
    for name, parameter in sorted(network.model.named_parameters()):
        digest.update(f"{name}{tuple(parameter.shape)}".encode())
        if name not in (network.layout.slots if saved is None else saved):
            digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def save_model(network: Network, config: Config, folder: Path) -> None:
    """Write the model with its present weights, and any adapters merged in."""
    model, state = network.model, None
    # In bf16 a solved head's large weights would no longer cancel, so only a model that writes stays halved.
    dtype = torch.bfloat16 if network.is_halved and network.tuning.writes else torch.float32
    if config.tune == "lora":
        from fedloom.models import lora

        state = lora.merged_weights(model, dtype)
    with quietly():
        model.save_pretrained(folder, state_dict=state)
        model.config.dtype = dtype
        model.config.save_pretrained(folder)
    _save_tokenizer(network, config, folder)


def save_adapter(network: Network, config: Config, head: Head, folder: Path) -> None:
    """Write the adapters and the head, with the config that gives the base model that head's shape."""
    from fedloom.models import lora

    model = network.model
    with quietly():
        lora.save_adapter(model, config.model, head, folder)
        model.config.save_pretrained(folder)
        if network.tuning.writes:
            model.generation_config.save_pretrained(folder)
    _save_tokenizer(network, config, folder)


def _save_tokenizer(network: Network, config: Config, folder: Path) -> None:
    network.tokenizer.model_max_length = config.max_length  # so that it cuts texts where training did
    with quietly():
        network.tokenizer.save_pretrained(folder)
