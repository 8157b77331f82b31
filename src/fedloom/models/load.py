"""Fetch a tokenizer and a model, by name or folder."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from fedloom import seeds
from fedloom.errors import FedloomError
from fedloom.models import hub
from fedloom.models.heads import Head, matching_rows
from fedloom.models.trainable import last_layer

__all__ = ["Head", "fetch", "load_model", "load_settings", "load_tokenizer", "quietly", "seeded"]

_USUAL_LENGTH = 256
# A tokenizer loads without any of these, and may then lower-case a text or have no chat template.
_TOKENIZER_EXTRAS = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# While transformers builds a model, it patches itself and torch for all threads. Two builds that overlap restore each
# other's patches, and no later model of the process ties its weights.
_ONE_BUILD_AT_A_TIME = threading.RLock()
_KINDS = {  # transformers' name for each kind of head, and what to give when a model has none
    "sequence": ("SequenceClassification", "an encoder, such as BERT or RoBERTa"),
    "token": ("TokenClassification", "an encoder, such as BERT or RoBERTa"),
    "causal": ("CausalLM", "a decoder, such as GPT-2, Llama or Qwen"),
    "seq2seq": ("Seq2SeqLM", "an encoder with a decoder, such as T5 or BART"),
}


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers, which warns that a new head is untrained and draws bars of its own."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the generator that torch's own modules draw from, and give the caller's back afterwards."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def fetch(kind: Any, name: str, *, revision: str | None = None, option: str = "--model", **options: Any) -> Any:
    """Return `kind.from_pretrained(name, **options)`, from the cache if it can. Messages name `option`."""
    return hub.fetch(hub.Source(name, revision, option), partial(_from_pretrained, kind, name, **options))


def _from_pretrained(kind: Any, name: str, *, revision: str | None, local_files_only: bool, **options: Any) -> Any:
    if kind not in (transformers.AutoConfig, transformers.AutoTokenizer):
        # A model's auto class looks for an adapter first, and does so on the hub unless it is told separately.
        options["adapter_kwargs"] = {"local_files_only": local_files_only}
    with _ONE_BUILD_AT_A_TIME, quietly():
        return kind.from_pretrained(
            name, revision=revision, local_files_only=local_files_only, trust_remote_code=False, **options
        )


def load_tokenizer(
    name: str, max_length: int | None, *, revision: str | None = None, option: str = "--model"
) -> tuple[Any, int]:
    """Return the tokenizer, and the length that texts are cut to. No weights are loaded."""

    def load(**location: Any) -> Any:
        tokenizer = _from_pretrained(transformers.AutoTokenizer, name, **location)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when the files are missing
            raise FedloomError(f"The model {name!r} has no tokenizer files. Save its tokenizer into the same folder.")
        return tokenizer

    settings = fetch(transformers.AutoConfig, name, revision=revision, option=option)
    tokenizer = hub.fetch(hub.Source(name, revision, option), load, _TOKENIZER_EXTRAS)
    limit = 2**31 if hasattr(settings, "relative_attention_num_buckets") else tokenizer.model_max_length
    if (positions := getattr(settings, "max_position_embeddings", None) or 0) > 0:
        counts_from_padding = re.search("roberta|camembert|mpnet|longformer", settings.model_type)
        limit = positions - (settings.pad_token_id + 1 if counts_from_padding else 0)
    if max_length and max_length > limit:
        raise FedloomError(f"--max-length is {max_length}, but {name} reads at most {limit} tokens. Lower it.")
    return tokenizer, max_length or min(_USUAL_LENGTH, limit, tokenizer.model_max_length)


def load_settings(name: str, head: Head, revision: str | None = None) -> Any:
    """The model's config, once it is known to take this head."""
    if Path(name, "adapter_config.json").is_file():
        raise FedloomError(
            f"{name} holds an adapter. Give --model the merged model, such as a run's model folder, or use --fork."
        )
    settings = fetch(transformers.AutoConfig, name, revision=revision)
    kind, remedy = _KINDS[head.kind]
    fits = type(settings) in getattr(transformers, f"AutoModelFor{kind}")._model_mapping
    if head.kind == "causal":  # transformers offers encoders too, which would see the very token that they predict
        fits &= not settings.is_encoder_decoder and type(settings) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if not fits:
        raise FedloomError(
            f"{name} is a {settings.model_type} model, which cannot do this task. Give --model {remedy}."
        )
    return settings


def load_model(
    name: str,
    head: Head,
    *,
    revision: str | None = None,
    seed: int = 0,
    scratch: bool = False,
    dropout: float | None = None,
    new_head: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Any:
    """Return the model under its stock head, on the CPU. Weights that it lacks come from the seed.

    With `new_head`, so does a classifier's last layer. Otherwise one that was trained for the same labels gets their
    new order.
    """
    settings = load_settings(name, head, revision)
    kept_rows = matching_rows(settings, head)
    if head.labels:
        settings.id2label = dict(enumerate(head.labels))
        settings.label2id = {label: index for index, label in enumerate(head.labels)}
    if head.kind == "sequence":
        settings.problem_type = f"{'multi' if head.is_multi_label else 'single'}_label_classification"
    if dropout is not None:
        for key, value in settings.to_dict().items():
            if "drop" in key and "layerdrop" not in key and type(value) in (int, float):
                setattr(settings, key, float(dropout))
    kind = getattr(transformers, f"AutoModelFor{_KINDS[head.kind][0]}")
    weights_seed = seeds.derive(seed, "weights")
    if scratch:
        with _ONE_BUILD_AT_A_TIME, seeded(torch.device("cpu"), weights_seed):
            return kind.from_config(settings, dtype=dtype, trust_remote_code=False).eval()

    def load(**location: Any) -> tuple[Any, dict[str, Any]]:
        options = {"config": settings, "dtype": dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
        with _ONE_BUILD_AT_A_TIME, seeded(torch.device("cpu"), weights_seed):
            model, report = _from_pretrained(kind, name, **location, **options)
            if head.labels:
                _start_last_layer(model, kept_rows, new_head)
        return model, report

    extras = [] if head.labels else [transformers.utils.GENERATION_CONFIG_NAME]
    model, report = hub.fetch(hub.Source(name, revision), load, extras)
    body = set((model.base_model if head.labels else model).parameters())
    needed = {key for key, parameter in model.named_parameters() if parameter in body and "pooler" not in key}
    if lacking := needed & {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}:
        raise FedloomError(
            f"The weights of {name} do not fit its config.json: {len(lacking)} are missing or have another shape, "
            f"such as {min(lacking)}. Give --model a complete model, or add --scratch to start from random weights."
        )
    return model


@torch.no_grad()
def _start_last_layer(model: Any, kept_rows: list[int] | None, new_head: bool) -> None:
    """Put the rows of a classifier's last layer into the task's order, or draw them anew."""
    last = last_layer(model)
    if last is None:
        return
    if new_head:
        torch.nn.init.normal_(last.weight, std=getattr(model.config, "initializer_range", 0.02))
        torch.nn.init.zeros_(last.bias)
    elif kept_rows is not None:
        last.weight.data = last.weight[kept_rows]
        last.bias.data = last.bias[kept_rows]
