"""Plant wrong labels and scrambled text. Only training rows are touched, so the scores show what the fault costs."""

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
    labels: Sequence[str],
    rows: Mapping[str, np.ndarray],
    faults: Iterable[Fault],
    seed: int,
) -> Corpus:
    """`rows` holds each client's training rows."""
    texts, answers = list(corpus.texts), list(corpus.answers)
    for fault in (fault for fault in faults if fault.kind in ("labels", "text")):
        if fault.kind == "labels" and form == "text":
            raise FedloomError("--fault cannot plant wrong labels in plain text, which has none. Plant text instead.")
        for client in fault.clients:
            random = seeds.generator(seed, "fault", fault.kind, client)
            own = random.permutation(rows[client]).tolist()
            for row, other in list(zip(own, own[1:] + own[:1], strict=True))[: round(fault.amount * len(own))]:
                if fault.kind == "labels":
                    answers[row] = _wrong(form, answers[row], corpus.answers[other], labels, random)
                elif form == "chat":
                    answers[row] = _with_scrambled_prompts(answers[row], random)
                else:
                    texts[row] = _scrambled(texts[row], random)
    return replace(corpus, texts=texts, answers=answers)


def _wrong(form: Form, own: Any, other: Any, labels: Sequence[str], random: np.random.Generator) -> Any:
    """Any other class; a sentence's tags in another order; or another row's answer."""
    if form == "label":
        return labels[(labels.index(own) + int(random.integers(1, max(len(labels), 2)))) % len(labels)]
    if form in ("spans", "words"):
        return replace(own, tags=tuple(random.permutation(own.tags).tolist()))
    if form == "chat":
        reply = next(message for message in other.messages if message["role"] == "assistant")
        return replace(own, messages=[reply if each["role"] == "assistant" else each for each in own.messages])
    return other


def _scrambled(text: str, random: np.random.Generator) -> str:
    """The characters in another order. White space stays where it is, so that spans still fall on words."""
    letters = [letter for letter in text if not letter.isspace()]
    shuffled = (letters[place] for place in random.permutation(len(letters)))
    return "".join(letter if letter.isspace() else next(shuffled) for letter in text)


def _with_scrambled_prompts(chat: Chat, random: np.random.Generator) -> Chat:
    messages = [
        each if each["role"] == "assistant" else each | {"content": _scrambled(each["content"], random)}
        for each in chat.messages
    ]
    return replace(chat, messages=messages)
