"""Embed each text as one vector with a stock model, for clustering and for MAUVE."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from fedloom.models.device import find_device
from fedloom.models.load import fetch, load_tokenizer
from fedloom.models.long_texts import LongTexts

_TEXTS_PER_CHUNK = 1024  # tokenised before any is embedded
_TOKENS_PER_BATCH = 4096


@torch.no_grad()
def embed(name: str, texts: Sequence[str], device: str, option: str) -> np.ndarray:
    """Return a vector of L2 norm 1 for each text. Messages about the model name `option`.

    It is an encoder's mean hidden state, as in Sentence-BERT, or a decoder's last, which alone has seen the whole text.
    """
    torch_device = find_device(device)
    tokenizer, max_length = load_tokenizer(name, None, option=option)
    model = fetch(transformers.AutoModel, name, option=option, dtype=torch.float32).to(torch_device)
    is_causal = _is_causal(model.config)
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    long_texts = LongTexts(tokenizer)
    pad_id = tokenizer.pad_token_id or 0

    order = np.argsort([-len(text) for text in texts], kind="stable")
    vectors = []
    for rows in np.array_split(order, math.ceil(len(texts) / _TEXTS_PER_CHUNK)):
        sequences = []
        for row in rows:
            ids, _ = long_texts.truncated([texts[row]], max_length)
            sequences.append(torch.tensor(ids or [0], device=torch_device))
        longest = max(map(len, sequences))
        batch_size = max(_TOKENS_PER_BATCH // longest, 1)
        for start in range(0, len(sequences), batch_size):
            vectors.append(_embed_batch(model, sequences[start : start + batch_size], pad_id, is_causal))
    return np.asarray(torch.cat(vectors).numpy()[np.argsort(order)])


def _is_causal(model_config: Any) -> bool:
    """Return whether a model is a decoder. transformers lists some encoders as causal language models too."""
    config_class = type(model_config)
    return (
        config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and config_class not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )


def _embed_batch(model: Any, sequences: list[Tensor], pad_id: int, is_causal: bool) -> Tensor:
    padded = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=pad_id)
    lengths = torch.tensor([len(ids) for ids in sequences], device=padded.device)
    is_token = torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]
    hidden = model(input_ids=padded, attention_mask=is_token.long()).last_hidden_state
    if is_causal:
        pooled = hidden[range(len(sequences)), lengths - 1]
    else:
        pooled = (hidden * is_token[..., None]).sum(1)  # once normalised, the sum is the mean
    return torch.nn.functional.normalize(pooled).cpu()
