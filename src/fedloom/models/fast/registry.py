"""The architectures that the fast path knows. Each runs the stock modules over tokens with no padding."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fedloom.models.fast import bart, bert, gpt2, llama, t5
from fedloom.models.fast.batch import Family

_ROBERTA = partial(bert.Bert, counts_from_padding=True)
_ENCODERS: dict[str, Callable[[Any], Family]] = {
    "bert": bert.Bert,
    "distilbert": bert.Bert,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
}
FAMILIES: dict[str, dict[str, Callable[[Any], Family]]] = {  # by the kind of head, and the model's type
    "sequence": _ENCODERS,
    "token": _ENCODERS,
    "causal": {"gpt2": gpt2.Gpt2, "llama": llama.Llama, "qwen2": llama.Llama, "qwen3": llama.Llama},
    "seq2seq": {"t5": t5.T5, "mt5": t5.T5, "bart": bart.Bart},
}


def family_of(model: Any, kind: str) -> Family | None:
    """None for a model whose attention the fast path would not reproduce."""
    settings = model.config
    is_unusual = (
        (kind in ("sequence", "token") and getattr(settings, "is_decoder", False))
        or "sliding_attention" in (getattr(settings, "layer_types", None) or ())
        or getattr(settings, "encoder_layerdrop", 0)
        or getattr(settings, "decoder_layerdrop", 0)
        or getattr(settings, "encoder_attention_heads", 0) != getattr(settings, "decoder_attention_heads", 0)
    )
    make = None if is_unusual else FAMILIES[kind].get(settings.model_type)
    return make(model) if make else None
