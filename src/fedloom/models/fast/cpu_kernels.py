"""Faster stand-ins for a linear layer and dropout on a CPU. They compute what torch's own compute."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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


@contextmanager
def overwriting(weights: Sequence[Any]) -> Iterator[None]:
    """Treat these weights' gradients as 0, without a pass to clear them. Meanwhile only `linear` may use them."""
    for weight in weights:
        weight.has_stale_grad = True
    try:
        yield
    finally:
        for weight in filter(_was_stale, weights):
            weight.grad.zero_()


def _was_stale(weight: Any) -> bool:
    """Whoever is told so must write the whole gradient."""
    return bool(vars(weight).pop("has_stale_grad", False))


def _gather(weight: Any, gradient: Tensor) -> None:
    (weight.grad.copy_ if _was_stale(weight) else weight.grad.add_)(gradient)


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
            _gather(weight, _onednn(left.t().contiguous(), right.t()))
        elif wants_weight:
            weight.grad.addmm_(left.t(), right, beta=0 if _was_stale(weight) else 1)
        return inward, None, outward.sum(0) if wants_bias else None, None, None


def _filled_out(rows: Tensor) -> Tensor:
    """In bf16, with rows of zeros up to one of four sizes in each doubling."""
    step = max(2 ** len(rows).bit_length() // 8, 32)
    if not (missing := -len(rows) % step):
        return rows.bfloat16()
    filled = rows.new_empty(len(rows) + missing, rows.shape[1], dtype=torch.bfloat16)
    filled[: len(rows)], filled[len(rows) :] = rows, 0
    return filled


class _RoughLinear(torch.autograd.Function):
    """In bf16. oneDNN compiles a kernel for each new shape, which can take ten times as long as the product itself."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool) -> Tensor:
        filled, matrix = _filled_out(inputs), (weight.t() if flipped else weight).bfloat16()
        ctx.save_for_backward(filled if weight.requires_grad else None, matrix)
        ctx.weight, ctx.flipped = weight, flipped
        return F.linear(filled, matrix, bias)[: len(inputs)]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        (outward,), (inputs, matrix), filled = gradients, ctx.saved_tensors, _filled_out(gradients[0])
        wants_inputs, wants_weight, wants_bias, _ = ctx.needs_input_grad
        if wants_weight:
            _gather(ctx.weight, inputs.t() @ filled if ctx.flipped else filled.t() @ inputs)
        inward = (filled @ matrix)[: len(outward)] if wants_inputs else None
        return inward, None, outward.sum(0) if wants_bias else None, None


_linear: Callable[..., Tensor] = _Linear.apply
_rough_linear: Callable[..., Tensor] = _RoughLinear.apply


def linear(layer: Any, inputs: Tensor, kernel: str) -> Tensor:
    """`layer(inputs)` for inputs of shape (tokens, features). A weight that trains must already have its `grad`.

    The layer is torch's, GPT-2's (whose weight is stored transposed), or either of them under peft's adapter.
    """
    outputs: Tensor
    if not inputs.is_cpu:
        outputs = layer(inputs)
    elif hasattr(layer, "lora_A"):
        (name,) = layer.active_adapters
        narrow = layer.lora_A[name](inputs) * layer.scaling[name]
        outputs = torch.addmm(linear(layer.base_layer, inputs, kernel), narrow, layer.lora_B[name].weight.t())
    elif torch.is_autocast_enabled("cpu"):
        outputs = _rough_linear(inputs, layer.weight, layer.bias, not isinstance(layer, nn.Linear))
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
