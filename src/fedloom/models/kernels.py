"""Faster stand-ins for a linear layer and dropout on a CPU. They compute what torch's own compute."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return product


def has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _Linear(torch.autograd.Function):
    """Adds the weight's gradient straight into its buffer, where autograd would allocate it and then add it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, kernel: str, flipped: bool) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        ctx.weight, ctx.kernel, ctx.flipped = weight, kernel, flipped
        product: Callable[..., Tensor] = F.linear if kernel == "blas" else _onednn
        return product(inputs, weight.t() if flipped else weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, Tensor | None, None, None]:
        (outward,), (inputs,), weight = gradients, ctx.saved_tensors, ctx.weight
        wants_inputs, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        inward = None
        if wants_inputs:
            back = weight if ctx.flipped else weight.t()
            inward = F.linear(outward, back) if ctx.kernel == "blas" else _onednn(outward, back)
        left, right = (inputs, outward) if ctx.flipped else (outward, inputs)
        if wants_weight and ctx.kernel == "onednn":
            weight.grad.add_(_onednn(left.t().contiguous(), right.t()))
        elif wants_weight:
            weight.grad.addmm_(left.t(), right)
        return inward, None, outward.sum(0) if wants_bias else None, None, None


_linear: Callable[..., Tensor] = _Linear.apply


def linear(layer: Any, inputs: Tensor, kernel: str) -> Tensor:
    """`layer(inputs)` for inputs of shape (tokens, features). A weight that trains must already have its `grad`.

    The layer is torch's, GPT-2's (whose weight is stored transposed), or either of them under peft's adapter.
    """
    outputs: Tensor
    if not inputs.is_cpu or torch.is_autocast_enabled("cpu"):
        outputs = layer(inputs)
    elif hasattr(layer, "lora_A"):
        (name,) = layer.active_adapters
        narrow = layer.lora_A[name](inputs) * layer.scaling[name]
        outputs = torch.addmm(linear(layer.base_layer, inputs, kernel), narrow, layer.lora_B[name].weight.t())
    else:
        outputs = _linear(inputs, layer.weight, layer.bias, kernel, not isinstance(layer, nn.Linear))
    return outputs


def rate_of(stock: nn.Dropout | None) -> float:
    return stock.p if stock is not None and stock.training else 0.0


def dropout(inputs: Tensor, rate: float) -> Tensor:
    """torch draws a mask on one core, a number at a time, which takes a tenth of a small model's step."""
    if not rate:
        return inputs
    if not inputs.is_cpu:
        return F.dropout(inputs, rate)
    source = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = source.random_raw(inputs.numel() // 4 + 1).view(np.uint16)[: inputs.numel()]
    threshold = round(rate * 2**16)
    kept = torch.from_numpy((draws >= threshold).view(np.uint8)).view(inputs.shape)
    return inputs * kept.to(inputs.dtype).mul_(2**16 / (2**16 - threshold))
