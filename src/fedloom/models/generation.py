"""Generate text with transformers' own decoding."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch
import transformers

from fedloom.config import GenerationOptions
from fedloom.models.load import quietly, seeded
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Tokens, longest_first

_KEPT_TOKEN_IDS = (
    "bos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
)
_MAX_SEQUENCES = {"cpu": 32, "cuda": 256}  # in a batch: rows times beams
_MICRO_BATCHES_PER_BATCH = 4  # generation keeps no activations for a backward pass, so more tokens fit


def build_generation_config(model: Any, tokenizer: Any, options: GenerationOptions) -> Any:
    """Return a `GenerationConfig` with these options and the model's special tokens, but none of its other defaults."""
    stock = model.generation_config
    settings = {name: getattr(stock, name, None) for name in _KEPT_TOKEN_IDS}
    candidates = {*np.ravel(stock.eos_token_id).tolist(), tokenizer.eos_token_id, _end_of_turn_id(tokenizer)}
    stop_ids = sorted(token_id for token_id in candidates if token_id is not None)
    if settings["pad_token_id"] is None and stop_ids:
        settings["pad_token_id"] = stop_ids[0]
    if options.beams > 1:
        settings["length_penalty"] = options.length_penalty
    if options.temperature:
        settings["temperature"] = options.temperature
        settings["top_k"] = 0
    return transformers.GenerationConfig(
        **settings,
        eos_token_id=stop_ids or None,
        num_beams=options.beams,
        do_sample=options.temperature > 0,
        max_new_tokens=options.max_new_tokens,
        min_new_tokens=options.min_new_tokens or None,
        no_repeat_ngram_size=options.no_repeat or None,
    )


def _end_of_turn_id(tokenizer: Any) -> int | None:
    """Return the token that closes an assistant's turn. In a base model it need not be the one that ends a text."""
    if not tokenizer.chat_template:
        return None
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    text = tokenizer.apply_chat_template(turns, tokenize=False).rstrip()
    last_id: int = tokenizer.encode(text, add_special_tokens=False)[-1]
    if last_id not in tokenizer.added_tokens_decoder:
        return None
    return last_id


def generate(runner: ModelRunner, tokens: Tokens, seed: int) -> list[str]:
    """Return the text that the model generates for each row, by its `generation_config`."""
    return runner.within_memory(lambda: _generate(runner, tokens, seed))


@torch.no_grad()
def _generate(runner: ModelRunner, tokens: Tokens, seed: int) -> list[str]:
    model = runner.model
    is_decoder_only = not model.config.is_encoder_decoder
    stop_ids = model.generation_config.eos_token_id or ()
    texts = [""] * len(tokens)
    remaining = longest_first(tokens.lengths)
    with runner.exactly(), runner.autocast(), seeded(runner.device, seed), quietly():
        while len(remaining):
            batch_size = _batch_size(runner, longest=int(tokens.lengths[remaining[0]]))
            rows, remaining = np.split(remaining, [batch_size])
            inputs = runner.padded(tokens.take(rows), pad_left=is_decoder_only)
            # An output begins with the prompt, or else with the decoder's start token.
            prefix_length = inputs["input_ids"].shape[1] if is_decoder_only else 1
            generated = model.generate(**inputs)[:, prefix_length:]
            for row, ids in zip(rows, generated.tolist(), strict=True):
                texts[row] = runner.tokenizer.decode(_before_stop(ids, stop_ids), skip_special_tokens=True)
            runner.on_work(int(tokens.lengths[rows].sum()))
    return texts


def _batch_size(runner: ModelRunner, longest: int) -> int:
    """Return how many rows to generate for together, if the longest has this many tokens."""
    settings = runner.model.generation_config
    if settings.no_repeat_ngram_size and not runner.model.config.is_encoder_decoder:
        return 1  # the ban on repeats would count a row's padding among its tokens
    max_rows = _MAX_SEQUENCES[runner.device.type] // settings.num_beams
    rows_that_fit = _MICRO_BATCHES_PER_BATCH * runner.micro_batch_tokens // (longest * settings.num_beams)
    return max(int(min(rows_that_fit, max_rows)), 1)


def _before_stop(ids: list[int], stop_ids: Container[int]) -> list[int]:
    for index, token_id in enumerate(ids):
        if token_id in stop_ids:
            return ids[:index]
    return ids
