"""Write text with transformers' own decoding."""

from typing import Any

import numpy as np
import torch
import transformers

from fedloom.config import GenerationOptions
from fedloom.models.load import quietly, seeded
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Tokens

_TOKEN_IDS = ("bos", "pad", "decoder_start", "forced_bos", "forced_eos")
_MOST_ROWS = {"cpu": 32, "cuda": 256}  # times beams


def decoding(model: Any, tokenizer: Any, options: GenerationOptions) -> Any:
    """The model's special tokens with these options, and none of the habits that its makers stored."""
    stock = model.generation_config
    ids = {f"{name}_token_id": getattr(stock, f"{name}_token_id", None) for name in _TOKEN_IDS}
    ends = {*np.ravel(stock.eos_token_id).tolist(), tokenizer.eos_token_id, _turn_end(tokenizer)}
    stops = sorted(end for end in ends if end is not None)
    if ids["pad_token_id"] is None and stops:
        ids["pad_token_id"] = stops[0]
    search: dict[str, Any] = {"length_penalty": options.length_penalty} if options.beams > 1 else {}
    search |= {"temperature": options.temperature, "top_k": 0} if options.temperature else {}
    return transformers.GenerationConfig(
        **ids | search,
        eos_token_id=stops or None,
        num_beams=options.beams,
        do_sample=options.temperature > 0,
        max_new_tokens=options.max_new_tokens,
        min_new_tokens=options.min_new_tokens or None,
        no_repeat_ngram_size=options.no_repeat or None,
    )


def _turn_end(tokenizer: Any) -> int | None:
    """The token that closes an assistant's turn. In a base model it need not be the one that ends a text."""
    if not tokenizer.chat_template:
        return None
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    closing = tokenizer.encode(tokenizer.apply_chat_template(turns, tokenize=False).rstrip(), add_special_tokens=False)
    return closing[-1] if closing[-1] in tokenizer.added_tokens_decoder else None


def generate(runner: ModelRunner, tokens: Tokens, seed: int) -> list[str]:
    """Return what the model writes for each row, by its `generation_config`."""
    return runner.within_memory(lambda: _generate(runner, tokens, seed))


@torch.no_grad()
def _generate(runner: ModelRunner, tokens: Tokens, seed: int) -> list[str]:
    model, texts = runner.model, [""] * len(tokens)
    settings, continues = model.generation_config, not model.config.is_encoder_decoder
    order = np.argsort(-tokens.lengths, kind="stable")
    # A penalty on repeats would count a row's padding among its tokens.
    most = 1 if continues and settings.no_repeat_ngram_size else _MOST_ROWS[runner.device.type] // settings.num_beams
    with runner.exactly(), runner.precision(), seeded(runner.device, seed), quietly():
        while len(order):
            fitting = 4 * runner.micro_batch_tokens // (int(tokens.lengths[order[0]]) * settings.num_beams)
            rows, order = np.split(order, [max(min(fitting, most), 1)])
            inputs = runner.padded(tokens.take(rows), at_left=continues)
            written = model.generate(**inputs)[:, inputs["input_ids"].shape[1] if continues else 1 :]
            for row, ids in zip(rows, written.tolist(), strict=True):
                end = next((at for at, token in enumerate(ids) if token in (settings.eos_token_id or ())), None)
                texts[row] = runner.tokenizer.decode(ids[:end], skip_special_tokens=True)
            runner.on_work(int(tokens.lengths[rows].sum()))
    return texts
