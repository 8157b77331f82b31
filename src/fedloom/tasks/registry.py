"""The task for each form of data."""

from collections.abc import Iterable

from fedloom.config import Config, flag
from fedloom.corpus import Form
from fedloom.errors import FedloomError
from fedloom.models.load import load_settings, load_tokenizer
from fedloom.tasks.base import Task
from fedloom.tasks.chat_template import PLAIN_TEMPLATE
from fedloom.tasks.classify import Classify, MultiLabel
from fedloom.tasks.lm import LanguageModel
from fedloom.tasks.metrics.spans import Scheme
from fedloom.tasks.seq2seq import Seq2Seq
from fedloom.tasks.tag import Tag
from fedloom.tasks.tokenization import TextTokenizer


def open_task(
    config: Config, form: Form, labels: list[str], gaps: Iterable[Iterable[str]] = ()
) -> tuple[Task, TextTokenizer]:
    """`gaps` are each set of types that some client of a tagger left unannotated. No weights are loaded."""
    tokenizer, max_length = load_tokenizer(config.model, config.max_length, revision=config.revision)
    if form == "chat" and not tokenizer.chat_template:
        tokenizer.chat_template = PLAIN_TEMPLATE
    task: Task
    match form:
        case "label" | "labels":
            task = (Classify if form == "label" else MultiLabel)(tuple(labels), config.windows)
        case "spans" | "words":
            sets = {frozenset[str](), *map(frozenset, gaps)}
            task = Tag(Scheme(tuple(labels), form == "spans"), tuple(sorted(sets, key=sorted)))
        case "target":
            task = _seq2seq(config)
        case _:
            task = LanguageModel(form, config.seed)
    load_settings(config.model, task.head, config.revision)
    return task, TextTokenizer(tokenizer, max_length, config.seed)


def _seq2seq(config: Config) -> Seq2Seq:
    settings = load_settings(config.model, Seq2Seq.head, config.revision)
    if (start := getattr(settings, "decoder_start_token_id", None)) is None:
        raise FedloomError(
            f"The config of {config.model} names no decoder_start_token_id. Add it, or use another model."
        )
    limit = getattr(settings, "max_position_embeddings", None) or 2**31
    for key in ("max_target_length", "max_new_tokens"):
        if (value := getattr(config, key)) > limit:
            raise FedloomError(f"{flag(key)} is {value}, but {config.model} writes at most {limit} tokens. Lower it.")
    return Seq2Seq(start, config.max_target_length, config.prefix, config.seed)
