"""The models that a run tries when the user names none. docs/results/defaults.md compares them."""

from dataclasses import dataclass

from fedloom.config.data import TaskName

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT_UNCASED = "distilbert/distilbert-base-uncased"
_E5 = "intfloat/e5-small-v2"
_DISTILBERT_CASED = "distilbert/distilbert-base-cased"
_MULTILINGUAL_MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MULTILINGUAL_DISTILBERT = "distilbert/distilbert-base-multilingual-cased"


@dataclass(frozen=True)
class Candidates:
    """The models for one task."""

    english: tuple[str, ...]  # the first is taken where models cannot be compared
    multilingual: str  # fetched only for text that the first English model reads badly


CANDIDATES: dict[TaskName, Candidates] = {
    "classify": Candidates((_E5, MINILM), _MULTILINGUAL_MINILM),
    "tag": Candidates((_DISTILBERT_CASED, DISTILBERT_UNCASED, MINILM), _MULTILINGUAL_DISTILBERT),
}

# What a refusal recommends for text that a model cannot read.
READS_ANY_SCRIPT: dict[TaskName, str] = {
    "classify": _MULTILINGUAL_MINILM,
    "tag": _MULTILINGUAL_DISTILBERT,
    "seq2seq": "google/mt5-small",
    "lm": "Qwen/Qwen2.5-0.5B",
}
