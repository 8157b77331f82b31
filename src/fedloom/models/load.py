"""Fetch a tokenizer and a model, by name or folder."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from fedloom import seeds
from fedloom.errors import FedloomError
from fedloom.models.tuning import last_layer

_USUAL_LENGTH = 256
# While transformers builds a model, it patches itself and torch for all threads. Two builds that overlap restore each
# other's patches, and no later model of the process ties its weights.
_ONE_BUILD_AT_A_TIME = threading.RLock()
_KINDS = {  # transformers' name for each kind of head, and what to give when a model has none
    "sequence": ("SequenceClassification", "an encoder, such as BERT or RoBERTa"),
    "token": ("TokenClassification", "an encoder, such as BERT or RoBERTa"),
    "causal": ("CausalLM", "a decoder, such as GPT-2, Llama or Qwen"),
    "seq2seq": ("Seq2SeqLM", "an encoder with a decoder, such as T5 or BART"),
}


@dataclass(frozen=True)
class Head:
    """What a task asks of a model."""

    kind: Literal["sequence", "token", "causal", "seq2seq"]
    labels: tuple[str, ...] = ()  # of a new head's outputs
    is_multi_label: bool = False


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


def fetch(kind: Any, name: str, **options: Any) -> Any:
    try:
        with _ONE_BUILD_AT_A_TIME, quietly():
            return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the hub's client, safetensors and the tokenizers each raise kinds of their own
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        if "No space left" in str(error):
            remedy = "Free some space, or set HF_HOME to a folder on another disk."
        elif Path(name).is_dir():
            remedy = "Give --model a folder that save_pretrained wrote, with the model's config, weights and tokenizer."
        else:
            remedy = (
                "Check the name on huggingface.co and that this machine can reach it; "
                "with no network, give --model a folder that holds the model."
            )
        raise FedloomError(f"Cannot load the model {name!r}: {cause}. {remedy}") from error


def load_tokenizer(name: str, max_length: int | None) -> tuple[Any, int]:
    """The tokenizer, and the length that texts are cut to. No weights are loaded."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise FedloomError(f"There is no model folder {name}. Give --model a folder or a name on huggingface.co.")
    settings = fetch(transformers.AutoConfig, name)
    tokenizer = fetch(transformers.AutoTokenizer, name)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when the files are missing
        raise FedloomError(f"The model {name!r} has no tokenizer files. Save its tokenizer into the same folder.")
    limit = 2**31 if hasattr(settings, "relative_attention_num_buckets") else tokenizer.model_max_length
    if (positions := getattr(settings, "max_position_embeddings", None) or 0) > 0:
        counts_from_padding = re.search("roberta|camembert|mpnet|longformer", settings.model_type)
        limit = positions - (settings.pad_token_id + 1 if counts_from_padding else 0)
    if max_length and max_length > limit:
        raise FedloomError(f"--max-length is {max_length}, but {name} reads at most {limit} tokens. Lower it.")
    return tokenizer, max_length or min(_USUAL_LENGTH, limit, tokenizer.model_max_length)


def load_settings(name: str, head: Head) -> Any:
    """The model's config, once it is known to take this head."""
    settings, (kind, remedy) = fetch(transformers.AutoConfig, name), _KINDS[head.kind]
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
    seed: int = 0,
    scratch: bool = False,
    dropout: float | None = None,
    new_head: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Any:
    """The model under its stock head, on the CPU. Weights that it lacks come from the seed.

    With `new_head`, so does a classifier's last layer: a stored one was trained for other labels.
    """
    settings = load_settings(name, head)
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
    with _ONE_BUILD_AT_A_TIME, seeded(torch.device("cpu"), seeds.derive(seed, "weights")):
        if scratch:
            return kind.from_config(settings, dtype=dtype, trust_remote_code=False).eval()
        model, report = fetch(
            kind, name, config=settings, dtype=dtype, ignore_mismatched_sizes=True, output_loading_info=True
        )
        if new_head and head.labels and (last := last_layer(model)):
            torch.nn.init.normal_(last.weight, std=getattr(settings, "initializer_range", 0.02))
            torch.nn.init.zeros_(last.bias)
    body = set((model.base_model if head.labels else model).parameters())
    needed = {key for key, parameter in model.named_parameters() if parameter in body and "pooler" not in key}
    if lacking := needed & {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}:
        raise FedloomError(
            f"The weights of {name} do not fit its config.json: {len(lacking)} are missing or have another shape, "
            f"such as {min(lacking)}. Give --model a complete model, or add --scratch to start from random weights."
        )
    return model
