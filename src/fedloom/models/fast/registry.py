"""The architectures that the fast path knows."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fedloom.models.fast.bart import Bart
from fedloom.models.fast.batch import Family
from fedloom.models.fast.bert import Bert
from fedloom.models.fast.gpt2 import Gpt2
from fedloom.models.fast.llama import Llama
from fedloom.models.fast.t5 import T5

_ROBERTA = partial(Bert, is_roberta=True)
_ENCODERS: dict[str, Callable[[Any], Family]] = {
    "bert": Bert,
    "distilbert": Bert,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
}
FAMILIES: dict[str, dict[str, Callable[[Any], Family]]] = {  # by the kind of head, and the model's type
    "sequence": _ENCODERS,
    "token": _ENCODERS,
    "causal": {"gpt2": Gpt2, "llama": Llama, "qwen2": Llama, "qwen3": Llama},
    "seq2seq": {"t5": T5, "mt5": T5, "bart": Bart},
}


def family_of(model: Any, head_kind: str) -> Family | None:
    """Return the model's padding-free forward pass, or None if the fast path would not reproduce the stock one."""
    family = FAMILIES[head_kind].get(model.config.model_type)
    if family is None or _has_unsupported_setting(model.config, head_kind):
        return None
    return family(model)


def _has_unsupported_setting(model_config: Any, head_kind: str) -> bool:
    def setting(name: str) -> Any:
        return getattr(model_config, name, None)

    is_causal_encoder = head_kind in ("sequence", "token") and setting("is_decoder")
    has_sliding_window = "sliding_attention" in (setting("layer_types") or ())
    has_layerdrop = setting("encoder_layerdrop") or setting("decoder_layerdrop")
    has_unequal_heads = setting("encoder_attention_heads") != setting("decoder_attention_heads")
    return bool(is_causal_encoder or has_sliding_window or has_layerdrop or has_unequal_heads)
