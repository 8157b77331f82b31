"""Inject label noise and scrambled text. Only training rows are touched, so the scores show what the fault costs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.config.faults import Fault
from fedloom.corpus import Chat, Corpus, Form
from fedloom.errors import FedloomError


def corrupt(
    corpus: Corpus,
    form: Form,
    label_names: Sequence[str],
    training_rows: Mapping[str, np.ndarray],
    faults: Iterable[Fault],
    seed: int,
) -> Corpus:
    """Return the corpus with the faults of the kinds `labels` and `text`. `training_rows` holds each client's."""
    texts = list(corpus.texts)
    answers = list(corpus.answers)
    for fault in faults:
        if fault.kind not in ("labels", "text"):
            continue
        if fault.kind == "labels" and form == "text":
            raise FedloomError("--fault cannot plant wrong labels in plain text, which has none. Plant text instead.")
        for client in fault.clients:
            rng = seeds.generator(seed, "fault", fault.kind, client)
            rows = rng.permutation(training_rows[client]).tolist()
            num_corrupted = round(fault.amount * len(rows))
            for index, row in enumerate(rows[:num_corrupted]):
                if fault.kind == "labels":
                    next_row = rows[(index + 1) % len(rows)]
                    answers[row] = _wrong_answer(form, answers[row], corpus.answers[next_row], label_names, rng)
                elif form == "chat":
                    answers[row] = _scramble_prompts(answers[row], rng)
                else:
                    texts[row] = _scramble(texts[row], rng)
    return replace(corpus, texts=texts, answers=answers)


def _wrong_answer(
    form: Form, answer: Any, other_answer: Any, label_names: Sequence[str], rng: np.random.Generator
) -> Any:
    """Return any other class, a sentence's tags in another order, or another row's answer, as suits the form."""
    if form == "label":
        shift = int(rng.integers(1, max(len(label_names), 2)))
        return label_names[(label_names.index(answer) + shift) % len(label_names)]
    if form in ("spans", "words"):
        shuffled_tags = rng.permutation(answer.tags).tolist()
        return replace(answer, tags=tuple(shuffled_tags))
    if form == "chat":
        other_reply = next(message for message in other_answer.messages if message["role"] == "assistant")
        messages = [other_reply if message["role"] == "assistant" else message for message in answer.messages]
        return replace(answer, messages=messages)
    return other_answer


def _scramble(text: str, rng: np.random.Generator) -> str:
    """Shuffle a text's characters. White space stays where it is, so that spans still fall on words."""
    characters = [character for character in text if not character.isspace()]
    shuffled = (characters[index] for index in rng.permutation(len(characters)))
    return "".join(character if character.isspace() else next(shuffled) for character in text)


def _scramble_prompts(chat: Chat, rng: np.random.Generator) -> Chat:
    """Scramble every message but the assistant's."""
    messages = []
    for message in chat.messages:
        if message["role"] == "assistant":
            messages.append(message)
        else:
            messages.append(message | {"content": _scramble(message["content"], rng)})
    return replace(chat, messages=messages)
