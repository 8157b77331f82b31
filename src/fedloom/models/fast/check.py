"""Compare a padding-free forward pass with the stock model, on a few tokens."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedloom.models.fast.runner import FastModelRunner
from fedloom.models.heads import Head
from fedloom.models.padding import padded_forward
from fedloom.models.tokens import Tokens, TokensBuilder

# Of an output's L2 norm. Rounding alone stays well below either.
_FP32_TOLERANCE = 1e-4
_BF16_TOLERANCE = 0.1
# Sequences that follow each other, and of which two are padded together in attention and the last is not.
_LENGTHS = (9, 5, 2)
_DECODER_LENGTHS = (2, 4, 3)
_CANDIDATE_IDS = 1000


def tolerance(runner: FastModelRunner) -> float:
    """Return the largest `difference_from_stock` that counts as rounding."""
    if runner.bf16_weights:
        return _BF16_TOLERANCE
    return _FP32_TOLERANCE


@torch.no_grad()
def difference_from_stock(runner: FastModelRunner, head: Head) -> float:
    """Return the largest relative difference between an output of the runner and that of the stock model.

    The tokens are fixed and dropout is off, so the result depends on the model alone, and no generator advances.
    """
    tokens = _probe(runner, head)
    with runner.exactly():
        found = runner.features(tokens, np.arange(len(tokens)))
        # With bf16 weights, the fast path still keeps the residual stream in fp32. Here the stock model does too.
        embeddings = runner.model.get_input_embeddings()
        with runner.autocast(), embeddings.register_forward_hook(lambda module, args, output: output.float()):
            expected = padded_forward(runner.model, runner.trainable, tokens, runner.pad_id, runner.device).float()
        if runner.trainable.is_generative:
            found = runner.logits(found)
    if runner.trainable.is_generative and not runner.bf16_weights:  # in bf16, rounding grows with that mean
        found = _centred(found)
        expected = _centred(expected)
    if found.shape != expected.shape:
        raise ValueError("its outputs have another shape")
    norms = expected.norm(dim=1).clamp(min=torch.finfo(expected.dtype).tiny)
    return float(((found - expected).norm(dim=1) / norms).max())


def _centred(logits: Tensor) -> Tensor:
    """Subtract each output's mean logit, which softmax ignores. GPT-2's is large enough to hide a difference."""
    return logits - logits.mean(1, keepdim=True)


def _probe(runner: FastModelRunner, head: Head) -> Tokens:
    """Return a few sequences of ordinary tokens, with outputs where this kind of head has them."""
    tokenizer = runner.tokenizer
    candidates = np.arange(min(tokenizer.vocab_size, _CANDIDATE_IDS))
    ordinary_ids = np.setdiff1d(candidates, tokenizer.all_special_ids)[::-1]
    tokens = _sequences(ordinary_ids, _LENGTHS)
    if head.kind == "seq2seq":
        decoder_inputs = _sequences(ordinary_ids[::2], _DECODER_LENGTHS)
        return replace(tokens, outputs=decoder_inputs.outputs, output_positions=None, decoder_inputs=decoder_inputs)
    if head.kind != "sequence":
        return tokens
    types = tokens.types.copy()
    if "token_type_ids" in tokenizer.model_input_names:  # the second text of a pair
        types[_LENGTHS[0] - 1] = getattr(runner.model.config, "type_vocab_size", 2) > 1
    return replace(tokens, types=types, outputs=np.ones_like(tokens.lengths), output_positions=None)


def _sequences(ids: np.ndarray, lengths: tuple[int, ...]) -> Tokens:
    """Return sequences of these lengths that take the ids in turn, with an output at every token."""
    builder = TokensBuilder()
    for sequence in np.split(np.resize(ids, sum(lengths)), np.cumsum(lengths)[:-1]):
        builder.add(sequence.tolist(), output_positions=range(len(sequence)))
    return builder.build()
