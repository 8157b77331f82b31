"""A vector for each text, from a stock model: for clusters, and for MAUVE."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers

from fedloom.models.device import find_device
from fedloom.models.load import fetch, load_tokenizer
from fedloom.models.long_texts import LongTexts

_TOKENS_AT_ONCE = 4096


@torch.no_grad()
def embed(name: str, texts: Sequence[str], device: str, option: str) -> np.ndarray:
    """Of length 1: an encoder's mean state, as in Sentence-BERT, or a decoder's last, which alone has read it all."""
    place = find_device(device)
    tokenizer, length = load_tokenizer(name, None, option=option)
    model = fetch(transformers.AutoModel, name, option=option, dtype=torch.float32).to(place)
    kind = type(model.config)
    is_causal = (
        kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    long_texts = LongTexts(tokenizer)
    order, parts = np.argsort([-len(text) for text in texts], kind="stable"), []
    for chunk in np.array_split(order, -(-len(texts) // 1024)):
        rows = [long_texts.truncated([texts[row]], length)[0] for row in chunk]
        size = max(_TOKENS_AT_ONCE // max(*map(len, rows), 1), 1)
        for start in range(0, len(rows), size):
            ids = [torch.tensor(each or [0], device=place) for each in rows[start : start + size]]
            lengths = torch.tensor(list(map(len, ids)), device=place)
            padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=tokenizer.pad_token_id or 0)
            real = torch.arange(padded.shape[1], device=place) < lengths[:, None]
            states = model(input_ids=padded, attention_mask=real.long()).last_hidden_state
            pooled = states[range(len(ids)), lengths - 1] if is_causal else (states * real[..., None]).sum(1)
            parts.append(torch.nn.functional.normalize(pooled).cpu())
    return np.asarray(torch.cat(parts).numpy()[np.argsort(order)])
