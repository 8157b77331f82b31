"""Mean pooling for a classifier, and how it is exported as a stock model that reads its first token.

In training, the features are the layer-normalised mean of the last states, and the stock head's hidden layer is left
out. The export has one more encoder layer, which writes those features at every position:

- Its queries and keys are zero, so attention is uniform, and takes the mean over the text.
- Its values and its output projection are large multiples of the identity, so the mean outweighs the residual.
- Its feed-forward part is zero, and its layer norms have no scale or shift.

The head's hidden layer then passes them on. Under tanh it is a small multiple of the identity, where tanh is linear.
Under ReLU it adds a constant that keeps them positive. The last layer undoes either.
"""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedloom.models.tokens import Indices, index_tensor

_EXPORT_MARK = "has_mean_pooling_layer"  # in an export's config.json
# Powers of two, so that scaling by them is exact.
_GAIN = 2.0**10  # of the values, and again of the output projection
_TANH_SCALE = 2.0**-12


@dataclass(frozen=True)
class _Names:
    """Where an architecture keeps the modules that the export sets."""

    layers: str
    value: str  # this and the next are within a layer
    output: str
    head_hidden: str
    last: str
    has_relu: bool = False  # after the head's hidden layer; otherwise tanh


_ROBERTA = _Names(
    "roberta.encoder.layer", "attention.self.value", "attention.output.dense", "classifier.dense", "classifier.out_proj"
)
_NAMES = {  # by model type
    "bert": _Names(
        "bert.encoder.layer", "attention.self.value", "attention.output.dense", "bert.pooler.dense", "classifier"
    ),
    "distilbert": _Names(
        "distilbert.transformer.layer", "attention.v_lin", "attention.out_lin", "pre_classifier", "classifier", True
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
}


class _LeftOut(nn.Identity):
    """Takes the place of the head's hidden layer in a model whose features are the mean."""


def stock_pooling(model_config: Any) -> str:
    """Return what the model's stock classifier reads: `mean`, or `first` for a single token."""
    if getattr(model_config, "classifier_pooling", None) == "mean":
        return "mean"
    return "first"


def can_pool_mean(model_config: Any) -> bool:
    """Return whether a mean-pooled classifier of this architecture can be exported as a stock model."""
    if hasattr(model_config, "classifier_pooling"):
        return True
    return model_config.model_type in _NAMES and not getattr(model_config, "is_decoder", False)


def is_mean_export(model_config: Any) -> bool:
    """Return whether a config is that of an export with the added layer."""
    return bool(getattr(model_config, _EXPORT_MARK, False))


def configure(model_config: Any, pooling: str) -> bool:
    """Set a classifier's config for this pooling. Return whether `use_mean` must be called on its model.

    `auto` leaves the stock head as it is.
    """
    if pooling != "auto" and hasattr(model_config, "classifier_pooling"):
        model_config.classifier_pooling = "mean" if pooling == "mean" else "cls"
        return False
    return pooling == "mean"


def unmark_export(model_config: Any, *, drop_layer: bool) -> None:
    """Make an export's config that of an ordinary model, with or without the added layer."""
    delattr(model_config, _EXPORT_MARK)
    if drop_layer:
        model_config.num_hidden_layers -= 1


@torch.no_grad()
def use_mean(model: Any, *, is_export: bool) -> None:
    """Leave the head's hidden layer out of a model. If it was loaded from an export, restore its last layer."""
    names = _NAMES[model.config.model_type]
    model.set_submodule(names.head_hidden, _LeftOut())
    if not is_export:
        return
    last = model.get_submodule(names.last)
    if names.has_relu:
        last.bias.data = (last.bias.double() + _relu_shift(last) * last.weight.double().sum(1)).to(last.bias.dtype)
    else:
        last.weight.data = last.weight * _TANH_SCALE


def pools_mean(model: Any) -> bool:
    """Return whether `use_mean` was called on this model."""
    names = _NAMES.get(model.config.model_type)
    if names is None:
        return False
    modules = dict(model.named_modules())
    return isinstance(modules.get(names.head_hidden), _LeftOut)


def mean_features(states: Tensor, lengths: Indices) -> Tensor:
    """Return the layer-normalised mean of each sequence's states, which are given as (tokens, width)."""
    means = torch.segment_reduce(states.float(), "mean", lengths=index_tensor(lengths, states.device))
    return F.layer_norm(means, means.shape[1:], eps=1e-12)


def export_config(model: Any) -> Any:
    """Return the config of the stock model that computes what this one does."""
    if not pools_mean(model):
        return model.config
    model_config = copy.deepcopy(model.config)
    model_config.num_hidden_layers += 1
    setattr(model_config, _EXPORT_MARK, True)
    return model_config


@torch.no_grad()
def export_modules(model: Any) -> dict[str, dict[str, Tensor]]:
    """Return the weights that an export adds or replaces, by module and by name within it."""
    if not pools_mean(model):
        return {}
    names = _NAMES[model.config.model_type]
    layers = model.get_submodule(names.layers)
    last = model.get_submodule(names.last)
    identity = torch.eye(last.in_features)

    added_layer = {}
    for name, weight in layers[0].state_dict().items():
        if "lora_" in name:
            continue
        is_norm_scale = weight.dim() == 1 and name.endswith(".weight")
        added_layer[name.replace(".base_layer", "")] = torch.full(weight.shape, float(is_norm_scale))
    added_layer[f"{names.value}.weight"] = identity * _GAIN
    added_layer[f"{names.output}.weight"] = identity * _GAIN

    weight = last.weight.float().cpu()
    bias = last.bias.float().cpu()
    if names.has_relu:
        shift = _relu_shift(last)
        hidden = {"weight": identity, "bias": torch.full((last.in_features,), shift)}
        bias = (bias.double() - shift * weight.double().sum(1)).float()
    else:
        hidden = {"weight": identity * _TANH_SCALE, "bias": torch.zeros(last.in_features)}
        weight = weight / _TANH_SCALE
    return {
        f"{names.layers}.{len(layers)}": added_layer,
        names.head_hidden: hidden,
        names.last: {"weight": weight, "bias": bias},
    }


def export_weights(model: Any) -> dict[str, Tensor]:
    """Return `export_modules` under the names of a model's state."""
    modules = export_modules(model)
    return {f"{module}.{name}": weight for module, weights in modules.items() for name, weight in weights.items()}


def _relu_shift(last: nn.Linear) -> float:
    """Return a bound on the size of a layer-normalised feature."""
    return float(math.ceil(math.sqrt(last.in_features)))
