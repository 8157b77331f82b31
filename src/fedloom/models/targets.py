"""Tokenise a seq2seq model's targets as it was pretrained to write them, in their own language."""

import re
from typing import Any

from fedloom.config import Config, flag
from fedloom.errors import FedloomError, suggestion

_LANGUAGE_CODE = re.compile(r"[a-z]{2,3}_[A-Za-z]{2,4}")  # NLLB's deu_Latn, or mBART's de_DE
_STARTS_FROM_LAST_TOKEN = ("mbart", "plbart")  # as their `shift_tokens_right` has it


class TargetTokenizer:
    """Wraps a tokenizer, so that a call reads its texts as targets. Those may have their own pieces and language."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __call__(self, texts: str | list[str], **options: Any) -> Any:
        return self._tokenizer(text_target=texts, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


def language_codes(tokenizer: Any) -> list[str]:
    """Return the languages that a tokenizer marks a text with. Most have none."""
    if not hasattr(tokenizer, "src_lang"):
        return []
    if hasattr(tokenizer, "lang_code_to_id"):
        return list(tokenizer.lang_code_to_id)
    return [token for token in tokenizer.all_special_tokens if _LANGUAGE_CODE.fullmatch(token)]


def set_languages(tokenizer: Any, model_config: Any, config: Config) -> None:
    """Give a multilingual tokenizer the run's languages, which it then saves with its files.

    A language that is not given stays the model's own. A model with none for its targets writes that of its texts.
    """
    codes = language_codes(tokenizer)
    for key in ("source_language", "target_language"):
        code = getattr(config, key)
        if code and not codes:
            raise FedloomError(f"{config.model} has no language codes, as NLLB or mBART has. Leave {flag(key)} out.")
        if code and code not in codes:
            remedy = suggestion(code, codes) or f" Give one of its {len(codes)} codes, such as {codes[0]}."
            raise FedloomError(f"{flag(key)} is {code!r}, which {config.model} does not know.{remedy}")
    if not codes or not config.release.tokenizes_targets:
        return
    start_id = getattr(model_config, "decoder_start_token_id", None)
    start_code = next((code for code in codes if tokenizer.convert_tokens_to_ids(code) == start_id), None)
    tokenizer.src_lang = config.source_language or tokenizer.src_lang
    tokenizer.tgt_lang = config.target_language or tokenizer.tgt_lang or start_code or tokenizer.src_lang


def decoder_start_id(tokenizer: Any, model_config: Any) -> int | None:
    """Return the token that the decoder reads first. In mBART it is a target's last, which may be its language."""
    if model_config.model_type in _STARTS_FROM_LAST_TOKEN:
        return int(tokenizer(text_target="a")["input_ids"][-1])
    return getattr(model_config, "decoder_start_token_id", None)


def leading_token_id(tokenizer: Any) -> int | None:
    """Return the special token that begins every target, such as BART's <s> or NLLB's language, if there is one."""
    encoding = tokenizer(text_target="a", return_special_tokens_mask=True)
    marks = encoding["special_tokens_mask"]
    if marks[:2] == [1, 0]:
        return int(encoding["input_ids"][0])
    return None
