"""LoRA (Hu et al. 2021) through peft. A layer's weight W becomes W + (α / r) B A, and only A and B train.

Averaging A and B apart is not the average of the products. FFA-LoRA (Sun et al. 2024) freezes A, which makes it so.
"""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fedloom import seeds
from fedloom.config import Config
from fedloom.errors import FedloomError, quoted_list, suggestion
from fedloom.models import pooling
from fedloom.models.heads import Head
from fedloom.models.load import mark_as_drawn, seeded
from fedloom.models.trainable import head_parts, is_linear

_DEFAULT_TARGETS = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING | {
    "distilbert": ["q_lin", "v_lin"],
    "camembert": ["query", "value"],
}
_PEFT_TASK_TYPES = {"sequence": "SEQ_CLS", "token": "TOKEN_CLS", "causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}
_ADAPTER_NAME = "default"
_MAX_NAMES_SHOWN = 20


def targets(model: Any, config: Config, head: Head) -> dict[str, nn.Module]:
    """Return the linear layers that get adapters, by name. Raise if --lora-targets names one that the model lacks."""
    layers = _linear_layers_of_body(model, head)
    short_names = sorted({name.rpartition(".")[2] for name in layers})
    wanted = config.lora_targets or _DEFAULT_TARGETS.get(model.config.model_type, short_names)
    if wanted == ["all-linear"]:
        wanted = short_names
    chosen: dict[str, nn.Module] = {}
    for target in wanted:
        matches = {name: layer for name, layer in layers.items() if f".{name}".endswith(f".{target}")}
        if not matches:
            listed = quoted_list(short_names, _MAX_NAMES_SHOWN)
            remedy = suggestion(target, short_names) or " Give some of those, or all-linear."
            raise FedloomError(
                f"--lora-targets names {target!r}, but the linear layers of {config.model} are {listed}.{remedy}"
            )
        chosen |= matches
    return chosen


def _linear_layers_of_body(model: Any, head: Head) -> dict[str, nn.Module]:
    head_roots = list(head_parts(model).values()) if head.labels else [model.get_output_embeddings()]
    in_head = {module for root in head_roots for module in root.modules()}
    return {name: module for name, module in model.named_modules() if is_linear(module) and module not in in_head}


def add_adapters(model: Any, config: Config, head: Head) -> None:
    """Put adapters into the model's body. Every client starts from the same A, which comes from the seed."""
    layers = targets(model, config, head)
    first_layer = next(iter(layers.values()))
    lora_config = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        target_modules=list(layers),
        fan_in_fan_out=isinstance(first_layer, Conv1D),
    )
    seed = seeds.derive(config.seed, "adapters")
    with seeded(torch.device("cpu"), seed), warnings.catch_warnings(action="ignore"):
        peft.inject_adapter_in_model(lora_config, model, _ADAPTER_NAME)
    mark_as_drawn(parameter for name, parameter in model.named_parameters() if "lora_" in name)


def base_weights(model: Any) -> dict[str, Tensor]:
    """Return the stock model's state, without the adapters."""
    return {key.replace(".base_layer", ""): value for key, value in model.state_dict().items() if "lora_" not in key}


@torch.no_grad()
def merged_weights(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the stock model's state with the adapters merged in. The model keeps them apart, and can train on."""
    state = base_weights(model)
    for name, module in model.named_modules():
        if isinstance(module, peft.tuners.lora.Linear):
            key = f"{name}.weight"
            merged = state[key] + module.get_delta_weight(_ADAPTER_NAME)
            state[key] = merged.to("cpu", dtype)
    return state


def save_adapter(model: Any, base: str, revision: str | None, head: Head, folder: Path) -> None:
    """Write the adapters in peft's format, with a classifier's head as its `modules_to_save`."""
    state = {}
    for key, value in model.state_dict().items():
        if "lora_" in key:
            state[key.replace(f".{_ADAPTER_NAME}.", ".")] = value
    modules_to_save = []
    if head.labels:
        for name, module in head_parts(model).items():
            module_state = module.state_dict(prefix=f"{name}.")
            if module_state:
                modules_to_save.append(name)
                state |= module_state
        for name in pooling.export_modules(model):
            is_in_saved_module = any(f"{name}.".startswith(f"{saved}.") for saved in modules_to_save)
            if not is_in_saved_module:
                modules_to_save.append(name)
        state |= pooling.export_weights(model)

    lora_config = replace(
        model.peft_config[_ADAPTER_NAME],
        base_model_name_or_path=base,
        task_type=_PEFT_TASK_TYPES[head.kind],
        inference_mode=True,
    )
    lora_config.revision = revision
    lora_config.modules_to_save = modules_to_save or None
    lora_config.target_modules = sorted(lora_config.target_modules)  # peft makes it a set, whose order varies
    lora_config.save_pretrained(folder)
    tensors = {f"base_model.model.{key}": value.detach().to("cpu", copy=True) for key, value in state.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
