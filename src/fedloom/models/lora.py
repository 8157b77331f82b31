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
from fedloom.models.load import Head, seeded
from fedloom.models.trainable import head_parts

_TARGETS = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING | {
    "distilbert": ["q_lin", "v_lin"],
    "camembert": ["query", "value"],
}
_TASKS = {"sequence": "SEQ_CLS", "token": "TOKEN_CLS", "causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}
_ADAPTER = "default"


def targets(model: Any, config: Config, head: Head) -> dict[str, nn.Module]:
    """The linear layers that adapters go on, by name."""
    outer = list(head_parts(model).values()) if head.labels else [model.get_output_embeddings()]
    outside = {part for whole in outer for part in whole.modules()}
    layers = {
        n: part for n, part in model.named_modules() if isinstance(part, nn.Linear | Conv1D) and part not in outside
    }
    known = sorted({name.rpartition(".")[2] for name in layers})
    wanted = config.lora_targets or _TARGETS.get(model.config.model_type, known)
    chosen = []
    for target in known if wanted == ["all-linear"] else wanted:
        if not (found := [name for name in layers if f".{name}".endswith(f".{target}")]):
            raise FedloomError(
                f"--lora-targets names {target!r}, but the linear layers of {config.model} are {quoted_list(known, 20)}."
                + (suggestion(target, known) or " Give some of those, or all-linear.")
            )
        chosen += found
    return {name: layers[name] for name in chosen}


def adapt(model: Any, config: Config, head: Head) -> None:
    """Put adapters into the model's body. Every client starts from the same A, which comes from the seed."""
    chosen = targets(model, config, head)
    settings = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        target_modules=list(chosen),
        fan_in_fan_out=isinstance(next(iter(chosen.values())), Conv1D),
    )
    with seeded(torch.device("cpu"), seeds.derive(config.seed, "adapters")), warnings.catch_warnings(action="ignore"):
        peft.inject_adapter_in_model(settings, model, _ADAPTER)


def base_weights(model: Any) -> dict[str, Tensor]:
    """Return the stock model's state, without the adapters."""
    return {key.replace(".base_layer", ""): value for key, value in model.state_dict().items() if "lora_" not in key}


@torch.no_grad()
def merged_weights(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """The stock model's state with the adapters folded in. The model itself keeps them apart, and can train on."""
    state = base_weights(model)
    for name, part in model.named_modules():
        if isinstance(part, peft.tuners.lora.Linear):
            state[f"{name}.weight"] = (state[f"{name}.weight"] + part.get_delta_weight(_ADAPTER)).to("cpu", dtype)
    return state


def save_adapter(model: Any, base: str, revision: str | None, head: Head, folder: Path) -> None:
    """In peft's format, with a classifier's head as its `modules_to_save`."""
    parts = {name: part for name, part in head_parts(model).items() if part.state_dict()} if head.labels else {}
    state = {key.replace(f".{_ADAPTER}.", "."): value for key, value in model.state_dict().items() if "lora_" in key}
    state |= {f"{name}.{key}": value for name, part in parts.items() for key, value in part.state_dict().items()}
    settings = model.peft_config[_ADAPTER]
    settings = replace(settings, base_model_name_or_path=base, task_type=_TASKS[head.kind], inference_mode=True)
    settings.revision = revision
    settings.modules_to_save, settings.target_modules = list(parts) or None, sorted(settings.target_modules)
    settings.save_pretrained(folder)
    tensors = {f"base_model.model.{key}": value.detach().to("cpu", copy=True) for key, value in state.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
