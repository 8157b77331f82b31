"""Choose which parameters train."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fedloom.config import Config
from fedloom.errors import FedloomError
from fedloom.models.flat_params import ParamLayout, arrange

# Without rotary positions, a key's bias adds the same to all of a query's scores, and softmax ignores it. Its gradient
# is rounding alone, which Adam would scale up to full steps.
_IDLE_KEY_BIASES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "bart")


@dataclass(frozen=True)
class ModelShape:
    width: int
    depth: int  # layers, of the encoder where there is a decoder too


@dataclass(frozen=True)
class TrainableParams:
    shape: ModelShape
    layout: ParamLayout
    last: nn.Linear  # the layer that gives the logits
    is_generative: bool  # whether those are over the vocabulary, and not over a new head's labels
    frozen_layers: int | None  # how many layers above the frozen embeddings are frozen too; None when all trains
    dropping: list[nn.Module]  # the modules that are in training mode during a step


def last_layer(model: Any) -> nn.Linear | None:
    """The layer that gives the logits, if the head is of the kind that encoders have."""
    head = [part for whole in model.children() if whole is not model.base_model for part in whole.modules()]
    last = next((part for part in reversed(head) if isinstance(part, nn.Linear)), None)
    return last if last and last.bias is not None and last.out_features == model.config.num_labels else None


def head_parts(model: Any) -> dict[str, nn.Module]:
    """A classifier's modules above the last layer of attention, by name."""
    body = model.base_model
    poolers = {f"{model.base_model_prefix}.{name}": part for name, part in body.named_children() if "pooler" in name}
    return {name: part for name, part in model.named_children() if part is not body} | poolers


def choose_trainable(model: Any, config: Config, is_generative: bool) -> TrainableParams:
    """Freeze what `tune` leaves out, and lay out the rest. Under LoRA the adapters must be in the model already."""
    if not (last := model.get_output_embeddings() if is_generative else last_layer(model)):
        raise FedloomError(
            f"A {model.config.model_type} model has no encoder's classification head. "
            "Give --model an encoder, such as BERT or RoBERTa."
        )
    body, head = (model, {}) if is_generative else (model.base_model, head_parts(model))
    depth, solves_head = getattr(model.config, "num_hidden_layers", 0), config.solves_head and not is_generative
    frozen_layers: int | None
    if config.tune.startswith("linear:"):
        frozen_layers, layers, linears = _trained_linears(
            model, body, depth, config.tune, last if is_generative else None
        )
    else:
        (frozen_layers, layers), linears = _trained_layers(model, body, depth, config.tune), None

    model.requires_grad_(False)
    for name, part in head.items():
        # A pooler's inputs share a large constant part, so a step of Adam on it moves all features at once, and a
        # solved head's large weights magnify that in the logits.
        part.float().requires_grad_(not (solves_head and "pooler" in name))
    adapted = ("lora_B",) if config.lora_average == "ffa" else ("lora_A", "lora_B")
    for name, parameter in (entry for part in layers for entry in part.named_parameters()):
        parameter.requires_grad |= ("pooler" not in name) if config.tune != "lora" else any(n in name for n in adapted)
        if model.config.model_type in _IDLE_KEY_BIASES and name.endswith(("key.bias", "k_lin.bias", "k_proj.bias")):
            parameter.requires_grad = False
    if linears is not None:
        chosen = {parameter for part in linears for parameter in part.parameters()}
        for name, parameter in model.named_parameters():
            parameter.requires_grad = parameter in chosen and (parameter.requires_grad or "pooler" in name)
    if config.embeddings == "frozen":  # the gradient of a vocabulary's output layer names the tokens too
        for part in (model.get_input_embeddings(), *[last] * is_generative):
            part.requires_grad_(False)
    for name, parameter in model.named_parameters():  # under a bf16 base, only frozen matrices stay halved
        if parameter.requires_grad or parameter.dim() < 2 or "lora_" in name:
            parameter.data = parameter.data.to(torch.float32)

    for name, parameter in model.named_parameters():  # GPT-2 keeps its idle key bias between the two others
        if model.config.model_type == "gpt2" and name.endswith("c_attn.bias") and parameter.requires_grad:
            parameter.register_hook(_without_the_middle_third)

    names = {parameter: name for name, parameter in model.named_parameters()}
    shapes = {name: tuple(parameter.shape) for parameter, name in names.items() if parameter.requires_grad}
    table = getattr(model.get_input_embeddings(), "weight", None)
    # As the output layer, every row of the table gets a gradient.
    is_sparse = names.get(table) in shapes and table is not last.weight
    solved = (names[last.weight], names[last.bias]) if solves_head else None
    layout = arrange(shapes, names.get(table) if is_sparse else None, solved)
    layout = layout if is_generative else replace(layout, bias=layout.slots[names[last.bias]])
    if solves_head:
        last.requires_grad_(False)

    # A solved head has large weights that cancel, and dropout before it would drown the logits in noise. Batch
    # normalisation would carry one client's statistics to the next in its buffers.
    dropping = [part for whole in [*layers, *([] if solves_head else head.values())] for part in whole.modules()]
    shape = ModelShape(getattr(model.config, "hidden_size", last.in_features), depth)
    return TrainableParams(
        shape, layout, last, is_generative, frozen_layers, [p for p in dropping if not hasattr(p, "running_mean")]
    )


def _without_the_middle_third(gradient: Tensor) -> Tensor:
    queries, keys, values = gradient.chunk(3)
    return torch.cat([queries, torch.zeros_like(keys), values])


def _trained_layers(model: Any, body: nn.Module, depth: int, tune: str) -> tuple[int | None, list[nn.Module]]:
    """How many layers form a frozen prefix, and the parts of the body in which anything trains."""
    if tune in ("full", "lora"):
        return None, [body]
    if tune == "head":
        return depth, []
    count, stack = int(tune.removeprefix("last:")), _stack(model, body, depth)
    if count > len(stack):
        raise FedloomError(f"--tune last:{count} asks for more than the model's {len(stack)} layers. Lower the number.")
    return depth if model.config.is_encoder_decoder else depth - count, stack[-count:]


def _trained_linears(
    model: Any, body: nn.Module, depth: int, tune: str, output: nn.Module | None
) -> tuple[int, list[nn.Module], list[nn.Module]]:
    """As `_trained_layers`, and the linear layers themselves. A vocabulary's `output` layer may be the embeddings."""
    count = int(tune.removeprefix("linear:"))
    stack = _stack(model, body, depth) if output or count > 1 else []  # a classifier is found without one
    above = [] if output else [part for name, part in head_parts(model).items() if "pooler" in name]
    above += [] if output else [part for part in head_parts(model).values() if part not in above]
    linears = [
        (whole, part) for whole in stack + above for part in whole.modules() if isinstance(part, nn.Linear | Conv1D)
    ]
    if count > len(linears):
        raise FedloomError(f"--tune {tune} asks for more than the model's {len(linears)} linear layers. Lower it.")
    layers = [whole for whole in stack if any(whole is owner for owner, _ in linears[-count:])]
    frozen = depth if model.config.is_encoder_decoder else depth - len(layers)
    return frozen, layers, [part for _, part in linears[-count:]]


def _stack(model: Any, body: nn.Module, depth: int) -> list[nn.Module]:
    """The model's layers, or its decoder's."""
    has_decoder = model.config.is_encoder_decoder
    lists = [
        part for part in (model.get_decoder() if has_decoder else body).modules() if isinstance(part, nn.ModuleList)
    ]
    stacks = lists[:1] if has_decoder else [part for part in lists if len(part) == depth]
    if len(stacks) != 1:
        kind = model.config.model_type
        raise FedloomError(f"A {kind} model has no single stack of layers to count. Use --tune full or --tune lora.")
    return list(stacks[0])
