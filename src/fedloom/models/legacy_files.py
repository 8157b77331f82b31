"""Fill in what the files of early models, such as BioBERT and SciBERT, leave out."""

from typing import Any

import transformers
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from fedloom.errors import FedloomError

# The keys of the original BERT's bert_config.json that other architectures of that time do not all have.
_BERT_KEYS = {"attention_probs_dropout_prob", "hidden_dropout_prob", "intermediate_size", "type_vocab_size"}
_CLASS_NAME_ENDINGS = ("Model", "For", "LMHead")  # what follows the architecture's name in that of a model's class
_MIN_CAPITALISED_SHARE = 0.01  # of a cased vocabulary. An uncased one may have a few such tokens, added by hand


def config_without_model_type(name: str, **location: Any) -> Any:
    """Return the config of a model whose config.json has no `model_type`, or None for any other model.

    transformers 4 took the type from the model's name, and transformers 5 refuses the file.
    """
    settings, _ = transformers.PreTrainedConfig.get_config_dict(name, **location)
    if not settings or "model_type" in settings or "auto_map" in settings:
        return None
    model_type = _type_of_architectures(settings.get("architectures") or [])
    if model_type is None and settings.keys() >= _BERT_KEYS:
        model_type = "bert"
    if model_type is None:
        raise FedloomError(
            f"The config.json of {name} has no model_type, and its other keys do not show the architecture. "
            'Add that key, as in "model_type": "roberta", to a copy of the model, and give that folder.'
        )
    return transformers.CONFIG_MAPPING[model_type].from_dict(settings)


def _type_of_architectures(class_names: list[str]) -> str | None:
    """Return the model type of a class such as RobertaForMaskedLM, if transformers knows it."""
    for class_name in class_names:
        for ending in _CLASS_NAME_ENDINGS:
            architecture, found, _ = class_name.partition(ending)
            config_class = getattr(transformers, f"{architecture}Config", None)
            if found and config_class is not None:
                return str(config_class.model_type)
    return None


def lowers_case_by_mistake(tokenizer: Any, name: str, **location: Any) -> bool:
    """Return whether a tokenizer has a cased vocabulary, and lower-cases only because no setting says otherwise."""
    if not getattr(tokenizer, "do_lower_case", False) or "do_lower_case" in get_tokenizer_config(name, **location):
        return False
    vocabulary = tokenizer.get_vocab()
    capitalised = [token for token in vocabulary if token[:1].isupper()]
    return len(capitalised) >= _MIN_CAPITALISED_SHARE * len(vocabulary)
