"""Make a tokenizer put a prefix before every text, so that an exported classifier needs no help to do so."""

import copy
from typing import Any

import transformers
from tokenizers import processors

from fedloom.errors import FedloomError

_PREFIX_KEY = "text_prefix"  # in tokenizer_config.json


def prefix_of(tokenizer: Any) -> str:
    """Return the prefix that a tokenizer adds, which is empty unless `with_prefix` made it."""
    return str(tokenizer.init_kwargs.get(_PREFIX_KEY, ""))


def with_prefix(tokenizer: Any, prefix: str) -> Any:
    """Return a tokenizer whose post-processor adds this prefix, in place of any that the given one adds.

    It is of transformers' generic class, since a model's own class builds its post-processor anew when it is loaded.
    """
    prefix = prefix.strip()
    if prefix == prefix_of(tokenizer):
        return tokenizer
    if not tokenizer.is_fast:
        raise FedloomError("This model's tokenizer cannot add a prefix. Give --prefix '', or use another model.")
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_truncation()
    backend.no_padding()
    old_length = len(backend.encode(prefix_of(tokenizer), add_special_tokens=False).ids)
    prefix_ids = backend.encode(prefix, add_special_tokens=False).ids

    # Any token will do as a text, to see what the tokenizer puts around one.
    word = tokenizer.unk_token or "a"
    single = _template(backend.encode(word), old_length, prefix_ids)
    pair = _template(backend.encode(word, word), old_length, prefix_ids)
    added_ids = sorted({int(name) for name, _ in [*single, *pair] if not name.startswith("$")})
    backend.post_processor = processors.TemplateProcessing(
        single=[f"{name}:{type_id}" for name, type_id in single],
        pair=[f"{name}:{type_id}" for name, type_id in pair],
        special_tokens=[{"id": str(id), "ids": [id], "tokens": [backend.id_to_token(id)]} for id in added_ids],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=tokenizer.model_max_length,
        model_input_names=tokenizer.model_input_names,
        padding_side=tokenizer.padding_side,
        truncation_side=tokenizer.truncation_side,
        **tokenizer.special_tokens_map,
        **{_PREFIX_KEY: prefix},
    )


def _template(probe: Any, old_length: int, prefix_ids: list[int]) -> list[tuple[str, int]]:
    """Return the parts of an encoded text or pair with the prefix put in, each with its type: $A, $B or an id."""
    parts: list[tuple[str, int]] = []
    for token_id, type_id, sequence in zip(probe.ids, probe.type_ids, probe.sequence_ids, strict=True):
        if sequence is None:
            parts.append((str(token_id), type_id))
            continue
        text = ("$A" if sequence == 0 else "$B", type_id)
        if text in parts:
            continue
        if sequence == 0:
            del parts[len(parts) - old_length :]
            parts += [(str(prefix_id), type_id) for prefix_id in prefix_ids]
        parts.append(text)
    return parts
