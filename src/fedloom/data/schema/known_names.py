"""What columns are usually called."""

import re
import unicodedata
from collections.abc import Iterable

# In each list an earlier set wins over a later one.
TEXT_NAMES = (
    {"text"},
    {"sentence", "review", "content", "body", "message", "comment", "tweet", "utterance", "document", "texts"}
    | {"description", "question", "query", "abstract", "title", "headline", "input", "post", "feedback", "sms"},
)
LABEL_NAMES = (
    {"label", "labels"},
    {"class", "category", "target", "sentiment", "intent", "topic", "emotion", "polarity"},
    {"prediction", "tag", "y", "tags", "categories", "classes", "topics", "cats", "accept"},
)
TOKEN_NAMES = {"tokens", "words"}
TAG_NAMES = ("ner_tags", "ner", "tags", "labels", "label", "spans", "entities", "upos", "pos_tags", "pos")
PEOPLE = {"speaker", "author", "user", "username", "writer", "sender", "character"}

# The names of a source, and of what is written from it. Earlier names and earlier pairs win.
Pairs = tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]
COMPLETIONS: Pairs = ((("prompt", "instruction"), ("completion", "response", "output")),)
TARGETS: Pairs = (
    (("question", "query", "prompt", "instruction"), ("answer", "answers", "response")),
    (
        ("source", "src", "source_text", "input", "input_text", "inputs", "text"),
        ("target", "tgt", "target_text", "output", "output_text", "targets", "translation"),
    ),
    (
        ("document", "article", "dialogue", "body", "text", "content", "abstract"),
        ("summary", "highlights", "tldr", "abstract", "headline"),
    ),
    (("body",), ("subject",)),
)
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "dev", "valid", "validation"), "val"
)


def name_key(name: str) -> str:
    """The form under which two spellings are the same column."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def words(name: str) -> list[str]:
    """The words of a name, be it written `review_text`, `Review Text` or `reviewText`."""
    return re.findall(r"[^\W_]+", name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def rank(name: str, usual: tuple[set[str], ...]) -> int | None:
    """How usual a name is, from 0. A whole name wins over a last word, such as that of `airline_sentiment`."""
    parts = words(name)
    for tier, known in enumerate(usual):
        if 0 < len(parts) <= 3 and parts[-1] in known:
            return tier if len(parts) == 1 else len(usual) + tier
    return None


def is_usual(name: str, usual: tuple[set[str], ...]) -> bool:
    return any(name_key(name) in known for known in usual)


def names_a_pair(names: Iterable[str]) -> bool:
    """Whether these name both a source and what is written from it."""
    keys = set(map(name_key, names))
    return len(keys) > 1 and any(keys & {*source} and keys & {*target} for source, target in COMPLETIONS + TARGETS)


def could_be_a_name(cell: str) -> bool:
    return len(cell) <= 40 and len(cell.split()) <= 4 and not cell.endswith(tuple(".!?。！？")) and not is_number(cell)


def is_number(cell: str) -> bool:
    """Whether a cell is a number, a date or a time."""
    return re.fullmatch(r"[-+.]?\d[-+\d.,:/ TZ]*([eE][-+]?\d+)?", cell) is not None
