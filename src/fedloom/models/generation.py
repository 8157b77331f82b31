"""Generate text with transformers' own decoding."""

import copy
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from fedloom.config import Config
from fedloom.config.decoding import FIXED_DECODING, GREEDY, Decoding, with_given
from fedloom.models.blank_tokens import no_blank_settings
from fedloom.models.load import quietly, seeded
from fedloom.models.runner import ModelRunner
from fedloom.models.targets import decoder_start_id, leading_token_id
from fedloom.models.tokens import Tokens, longest_first

GENERATION_COST = 3  # of generating for a row with one beam, in forward passes over it
_KEPT_TOKEN_IDS = (
    "bos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
)
_MAX_SEQUENCES = {"cpu": 32, "cuda": 256}  # in a batch: rows times beams
_MICRO_BATCHES_PER_BATCH = 4  # generation keeps no activations for a backward pass, so more tokens fit


def build_generation_config(model: Any, tokenizer: Any, config: Config) -> Any:
    """Return a `GenerationConfig` with these options and the model's special tokens, but none of its other defaults."""
    stock = model.generation_config
    settings = {name: getattr(stock, name, None) for name in _KEPT_TOKEN_IDS}
    candidates = {*np.ravel(stock.eos_token_id).tolist(), tokenizer.eos_token_id, _end_of_turn_id(tokenizer)}
    stop_ids = sorted(token_id for token_id in candidates if token_id is not None)
    if settings["pad_token_id"] is None and stop_ids:
        settings["pad_token_id"] = stop_ids[0]
    if model.config.is_encoder_decoder and config.release.tokenizes_targets:
        settings |= _target_start(model, tokenizer, settings)
    avoids_blanks = model.config.is_encoder_decoder and config.release.chooses_decoding
    decoding = with_given(FIXED_DECODING if avoids_blanks else GREEDY, config)
    settings |= _decoding_settings(model, tokenizer, decoding, avoids_blanks=avoids_blanks)
    if decoding.beams > 1:
        settings["length_penalty"] = config.length_penalty
    if config.temperature:
        settings["temperature"] = config.temperature
        settings["top_k"] = 0
    return transformers.GenerationConfig(
        **settings,
        eos_token_id=stop_ids or None,
        do_sample=config.temperature > 0,
        max_new_tokens=config.max_new_tokens,
    )


def _target_start(model: Any, tokenizer: Any, stock: dict[str, Any]) -> dict[str, Any]:
    """Return the settings under which a generated text starts as every target does in training."""
    start_id = decoder_start_id(tokenizer, model.config)
    leading_id = leading_token_id(tokenizer)
    return {
        "decoder_start_token_id": stock["decoder_start_token_id"] if start_id is None else start_id,
        "forced_bos_token_id": stock["forced_bos_token_id"] if leading_id is None else leading_id,
    }


def _decoding_settings(model: Any, tokenizer: Any, decoding: Decoding, *, avoids_blanks: bool) -> dict[str, Any]:
    settings = {
        "num_beams": decoding.beams,
        "min_new_tokens": decoding.min_new_tokens or None,
        "no_repeat_ngram_size": decoding.no_repeat or None,
        "begin_suppress_tokens": None,
        "bad_words_ids": None,
    }
    if avoids_blanks and decoding.min_new_tokens:
        settings |= no_blank_settings(tokenizer, len(model.get_output_embeddings().weight))
    return settings


@contextmanager
def decoding_with(runner: ModelRunner, decoding: Decoding | None) -> Iterator[None]:
    """Make a seq2seq model generate with these settings for a while. With None, it keeps its own."""
    if decoding is None:
        yield
        return
    model = runner.model
    own = model.generation_config
    model.generation_config = copy.copy(own)
    try:
        for name, value in _decoding_settings(model, runner.tokenizer, decoding, avoids_blanks=True).items():
            setattr(model.generation_config, name, value)
        yield
    finally:
        model.generation_config = own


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
            runner.on_work(GENERATION_COST * model.generation_config.num_beams * int(tokens.sizes[rows].sum()))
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
