"""Faster versions of a linear layer and of dropout on a CPU. They compute what torch's own compute."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from fedloom.models.fast.patching import Forwards, replaced_forwards

_PLAIN_LINEARS = (nn.Linear, Conv1D)  # a subclass may compute something else
_MIN_PADDING_STEP = 32  # rows
_DROPOUT_LEVELS = 2**16  # a mask takes 16 random bits for each value
_DRAWS_PER_WORD = 4  # of 16 bits, in a generator's 64

# The weights within `overwriting` that no backward pass has reached yet, so that their `grad` holds old values.
_stale_weights: set[Tensor] = set()
# What dropout draws from in a thread that trains beside others. None stands for torch's global generator.
thread_generator: ContextVar[torch.Generator | None] = ContextVar("thread_generator", default=None)


@cache
def has_onednn() -> bool:
    """Return whether this PyTorch has oneDNN's matrix product. Its operator is private, so this tries it."""
    inputs = torch.arange(6.0).view(2, 3)
    weight = torch.arange(12.0).view(4, 3)
    bias = torch.arange(4.0)
    try:
        return torch.equal(_onednn_linear(inputs, weight, bias), F.linear(inputs, weight, bias))
    except (AttributeError, RuntimeError, TypeError):
        return False


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


@contextmanager
def overwriting(weights: Sequence[Any]) -> Iterator[None]:
    """Start these weights' gradients from 0 without a pass to clear them: the first backward pass overwrites each.

    A gradient that autograd is about to add to, since its weight was not used through `linear`, is zeroed first. One
    that no pass has written is zeroed at the end.
    """
    hooks = [weight.register_hook(partial(_clear_before_autograd, weight)) for weight in weights]
    _stale_weights.update(weights)
    try:
        yield
    finally:
        for weight, hook in zip(weights, hooks, strict=True):
            hook.remove()
            if _pop_stale(weight):
                weight.grad.zero_()


def _clear_before_autograd(weight: Any, gradient: Tensor | None) -> None:
    if gradient is not None and _pop_stale(weight):
        weight.grad.zero_()


def _pop_stale(weight: Tensor) -> bool:
    """Return whether a weight's `grad` is stale, and forget that. If it is, the caller must overwrite it, not add."""
    is_stale = weight in _stale_weights
    _stale_weights.discard(weight)
    return is_stale


def _accumulate_gradient(weight: Any, gradient: Tensor) -> None:
    if _pop_stale(weight):
        weight.grad.copy_(gradient)
    else:
        weight.grad.add_(gradient)


class Fp32Linear(torch.autograd.Function):
    """Adds the weight's gradient straight into its buffer, where autograd would allocate it and then add it.

    The kernel is `blas`, `onednn`, or `mixed`, which takes BLAS for the weight's gradient and oneDNN for the rest.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, kernel: str, is_transposed: bool
    ) -> Tensor:
        """Return the layer's outputs. `is_transposed` says that the weight is stored as (inputs, outputs)."""
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        ctx.weight = weight
        ctx.is_transposed = is_transposed
        ctx.kernel = kernel
        ctx.product = F.linear if kernel == "blas" else _onednn_linear
        matrix = weight.t() if is_transposed else weight
        outputs: Tensor = ctx.product(inputs, matrix, bias)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, None, Tensor | None, None, None]:
        """Accumulate the weight's gradient, and return those of the inputs and the bias."""
        (grad_output,) = grad_outputs
        (inputs,) = ctx.saved_tensors
        weight = ctx.weight
        needs_input_grad, needs_weight_grad, needs_bias_grad, *_ = ctx.needs_input_grad

        grad_input = None
        if needs_input_grad:
            matrix = weight if ctx.is_transposed else weight.t()
            grad_input = ctx.product(grad_output, matrix)
        if needs_weight_grad and ctx.is_transposed:
            accumulate_product(weight, inputs, grad_output, ctx.kernel)
        elif needs_weight_grad:
            accumulate_product(weight, grad_output, inputs, ctx.kernel)
        grad_bias = grad_output.sum(0) if needs_bias_grad else None
        return grad_input, None, grad_bias, None, None


def accumulate_product(weight: Any, left: Tensor, right: Tensor, kernel: str) -> None:
    """Add `left.T @ right` to the weight's gradient."""
    if kernel == "onednn":
        _accumulate_gradient(weight, _onednn_linear(left.t().contiguous(), right.t()))
    else:
        beta = 0 if _pop_stale(weight) else 1
        weight.grad.addmm_(left.t(), right, beta=beta)


def write_product(left: Tensor, right: Tensor, result: Tensor) -> None:
    """Write `left.T @ right` into an fp32 matrix. It is computed in bf16 if either factor is in bf16."""
    if left.dtype == right.dtype == torch.float32:
        torch.mm(left.t(), right, out=result)
    elif left.is_cpu:
        result.copy_(_padded_bf16(left).t() @ _padded_bf16(right))
    else:
        result.copy_(left.bfloat16().t() @ right.bfloat16())


def _padded_bf16(rows: Tensor) -> Tensor:
    """Return a matrix in bf16, with rows of zeros added up to one of four sizes in each doubling."""
    next_power_of_two = 2 ** len(rows).bit_length()
    step = max(next_power_of_two // 8, _MIN_PADDING_STEP)
    padding = -len(rows) % step
    if not padding:
        return rows.bfloat16()
    padded = rows.new_empty(len(rows) + padding, rows.shape[1], dtype=torch.bfloat16)
    padded[: len(rows)] = rows
    padded[len(rows) :] = 0
    return padded


class Bf16Linear(torch.autograd.Function):
    """As `Fp32Linear`, in bf16 and padded to a few shapes.

    oneDNN compiles a kernel for each new shape, which can take ten times as long as the product itself.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
        """Return the layer's outputs."""
        padded_inputs = _padded_bf16(inputs)
        matrix = (weight.t() if is_transposed else weight).bfloat16()
        ctx.save_for_backward(padded_inputs if weight.requires_grad else None, matrix)
        ctx.weight = weight
        ctx.is_transposed = is_transposed
        outputs = F.linear(padded_inputs, matrix, bias)[: len(inputs)]
        return outputs.detach()  # autograd forbids a model to change a view from here in place

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        """Accumulate the weight's gradient, and return those of the inputs and the bias."""
        (grad_output,) = grad_outputs
        padded_inputs, matrix = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad, _ = ctx.needs_input_grad
        padded_grad = _padded_bf16(grad_output)

        if needs_weight_grad and ctx.is_transposed:
            _accumulate_gradient(ctx.weight, padded_inputs.t() @ padded_grad)
        elif needs_weight_grad:
            _accumulate_gradient(ctx.weight, padded_grad.t() @ padded_inputs)
        grad_input = None
        if needs_input_grad:
            grad_input = (padded_grad @ matrix)[: len(grad_output)]
        grad_bias = grad_output.sum(0) if needs_bias_grad else None
        return grad_input, None, grad_bias, None


_fp32_linear: Callable[..., Tensor] = Fp32Linear.apply
_bf16_linear: Callable[..., Tensor] = Bf16Linear.apply


def linear(layer: Any, inputs: Tensor, kernel: str) -> Tensor:
    """Return `layer(inputs)`, for inputs of shape (tokens, features). A weight that trains must have its `grad`.

    The layer is torch's, GPT-2's (whose weight is stored transposed), or a module around either, such as peft's.
    """
    if type(layer) in _PLAIN_LINEARS:
        return _plain_linear(layer, kernel, inputs)
    with replaced_forwards(forwards_within(layer, kernel)):
        outputs: Tensor = layer(inputs)
    return outputs


def forwards_within(root: nn.Module, kernel: str) -> Forwards:
    """Return a faster `forward` for each module in `root` that has one."""
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for name, module in root.named_modules():
        if type(module) in _PLAIN_LINEARS and "lora_" not in name:  # an adapter's matrices are too small to gain
            forwards[module] = partial(_plain_linear, module, kernel)
        elif type(module) is nn.Dropout:
            forwards[module] = partial(_module_dropout, module)
        elif type(module) is NewGELUActivation:  # the stock module takes eight operations for this
            forwards[module] = partial(F.gelu, approximate="tanh")
    return forwards


def _plain_linear(layer: Any, kernel: str, inputs: Tensor) -> Tensor:
    if inputs.dim() != 2:
        outputs = _plain_linear(layer, kernel, inputs.reshape(-1, inputs.shape[-1]))
        return outputs.view(*inputs.shape[:-1], outputs.shape[-1])
    return product(inputs, layer.weight, layer.bias, kernel, isinstance(layer, Conv1D))


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None, kernel: str, is_transposed: bool) -> Tensor:
    """Return a linear layer's outputs. A `TorchFunctionMode` sees this as one operation, as it does `F.linear`."""
    outputs: Tensor
    if has_torch_function((inputs,)):
        outputs = handle_torch_function(product, (inputs,), inputs, weight, bias, kernel, is_transposed)
    elif not inputs.is_cpu:
        outputs = F.linear(inputs, weight.t() if is_transposed else weight, bias)
    elif torch.is_autocast_enabled("cpu"):
        outputs = _bf16_linear(inputs, weight, bias, is_transposed)
    else:
        outputs = _fp32_linear(inputs, weight, bias, kernel, is_transposed)
    return outputs


def _module_dropout(module: nn.Dropout, inputs: Tensor) -> Tensor:
    return dropout(inputs, dropout_p(module))


def dropout_p(module: nn.Dropout | None) -> float:
    """Return the probability with which a dropout module drops a value now: 0 unless it is in training mode."""
    if module is None:
        return 0.0
    return if_training(module, module.p)


def if_training(module: nn.Module, probability: float) -> float:
    """Return a dropout probability if the module is in training mode, and else 0."""
    return probability if module.training else 0.0


def dropout(inputs: Tensor, probability: float) -> Tensor:
    """Return `F.dropout(inputs, probability)`, with a mask from NumPy on a CPU. torch's generator seeds it.

    torch draws a mask on one core, a number at a time, which takes a tenth of a small model's step.
    """
    if not probability:
        return inputs
    if not inputs.is_cpu:
        return F.dropout(inputs, probability)
    generator = np.random.SFC64(int(torch.randint(2**62, (), generator=thread_generator.get())))
    words = generator.random_raw(inputs.numel() // _DRAWS_PER_WORD + 1)
    draws = words.view(np.uint16)[: inputs.numel()]
    threshold = round(probability * _DROPOUT_LEVELS)
    is_kept = torch.from_numpy((draws >= threshold).view(np.uint8)).view(inputs.shape)
    scale = _DROPOUT_LEVELS / (_DROPOUT_LEVELS - threshold)
    return inputs * is_kept.to(inputs.dtype).mul_(scale)


def stock_dropout(module: nn.Dropout, inputs: Tensor) -> Tensor:
    """Return `module(inputs)`. A thread with its own generator draws the same mask from that."""
    generator = thread_generator.get()
    probability = dropout_p(module)
    if generator is None or not probability:
        outputs: Tensor = module(inputs)
        return outputs
    is_kept = torch.empty_like(inputs).bernoulli_(1 - probability, generator=generator)
    return inputs * is_kept.div_(1 - probability)
