"""A stock model's attention weights for one input, with the queries and keys behind them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedloom.errors import FedloomError
from fedloom.models.load import quietly
from fedloom.models.runner import ModelRunner

_PART_OF_OUTPUT = {
    "attentions": "self",
    "encoder_attentions": "encoder",
    "decoder_attentions": "decoder",
    "cross_attentions": "cross",
}


@dataclass(frozen=True)
class Attention:
    """One layer's attention."""

    weights: Tensor  # (heads, attending tokens, attended tokens)
    queries: Tensor | None  # (heads, attending tokens, width); None if the model does not take a plain product
    keys: Tensor | None


class _AttentionRecorder(TorchFunctionMode):
    """Records the last matrix product before each softmax. So keys are seen as they are used, after any rotation."""

    def __init__(self) -> None:
        super().__init__()
        self._recorded: list[Attention] = []
        self._factors: Sequence[Tensor] = ()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name in ("matmul", "__matmul__") and args[0].dim() == args[1].dim() == 4:
            self._factors = args
        elif name == "softmax" and self._factors:
            queries = self._factors[0][0]
            keys = self._factors[1][0].mT
            self._recorded.append(Attention(result[0], queries, keys))
            self._factors = ()
        return result

    def pop_match(self, weights: Tensor) -> Attention:
        """Remove and return the first record with these weights. If there is none, return the weights alone."""
        for index, attention in enumerate(self._recorded):
            if torch.equal(attention.weights.to(weights.dtype), weights):
                return self._recorded.pop(index)
        return Attention(weights, None, None)


@torch.no_grad()
def attention_maps(runner: ModelRunner, inputs: Mapping[str, list[int]]) -> dict[str, list[Attention]]:
    """Return each layer's attention, by part of the model: self; or encoder, decoder and cross."""
    model = runner.model
    tensors = {key: torch.tensor([ids], device=runner.device) for key, ids in inputs.items()}
    with quietly():
        for module in model.modules():  # T5's two stacks have settings of their own
            if hasattr(module, "set_attn_implementation"):
                module.set_attn_implementation("eager")
    recorder = _AttentionRecorder()
    with runner.exactly(), runner.autocast(), recorder:
        outputs = model(**tensors, output_attentions=True)

    parts = {}
    for key, part in _PART_OF_OUTPUT.items():
        if outputs.get(key):
            parts[part] = [recorder.pop_match(layer_weights[0]) for layer_weights in outputs[key]]
    is_plain = all(attention.weights.dim() == 3 for layers in parts.values() for attention in layers)
    if not parts or not is_plain:
        raise FedloomError(f"A {model.config.model_type} model does not give plain attention weights.")
    return parts
