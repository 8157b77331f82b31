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

_PARTS = {"attentions": "self", "encoder_attentions": "encoder", "decoder_attentions": "decoder"}
_PARTS["cross_attentions"] = "cross"


@dataclass(frozen=True)
class Attention:
    weights: Tensor  # (heads, attending tokens, attended tokens)
    queries: Tensor | None  # (heads, attending tokens, width); None if the model does not take a plain product
    keys: Tensor | None


class _Products(TorchFunctionMode):
    """Notes the last product of matrices before each softmax. So keys are seen as they are used, after any rotation."""

    def __init__(self, found: list[Attention]) -> None:
        super().__init__()
        self.found = found
        self._factors: Sequence[Tensor] = ()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in ("matmul", "__matmul__") and args[0].dim() == args[1].dim() == 4:
            self._factors = args
        elif name == "softmax" and self._factors:
            self.found.append(Attention(result[0], self._factors[0][0], self._factors[1][0].mT))
            self._factors = ()
        return result


@torch.no_grad()
def attention_maps(runner: ModelRunner, inputs: Mapping[str, list[int]]) -> dict[str, list[Attention]]:
    """Each layer's, by part: self; or encoder, decoder and cross."""
    model, tensors = runner.model, {key: torch.tensor([ids], device=runner.device) for key, ids in inputs.items()}
    with quietly():
        for part in model.modules():  # T5's two stacks have settings of their own
            if hasattr(part, "set_attn_implementation"):
                part.set_attn_implementation("eager")
    noted: list[Attention] = []
    with runner.exactly(), runner.precision(), _Products(noted):
        outputs = model(**tensors, output_attentions=True)

    def explained(weights: Tensor) -> Attention:
        for at, each in enumerate(noted):
            if torch.equal(each.weights.to(weights.dtype), weights):
                return noted.pop(at)
        return Attention(weights, None, None)

    parts = {part: [explained(each[0]) for each in outputs[key]] for key, part in _PARTS.items() if outputs.get(key)}
    if not parts or any(each.weights.dim() != 3 for layers in parts.values() for each in layers):
        raise FedloomError(f"A {model.config.model_type} model does not give plain attention weights.")
    return parts
