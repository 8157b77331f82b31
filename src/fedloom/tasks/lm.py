"""Causal language modelling, of plain text, of completions or of an assistant's turns."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom.corpus import Chat, Corpus, Form
from fedloom.errors import FedloomError
from fedloom.models.generation import generate
from fedloom.models.load import Head
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Collector
from fedloom.tasks.base import Encoded, Examples
from fedloom.tasks.chat_template import rendered, transcripts
from fedloom.tasks.generative import GenerativeTask
from fedloom.tasks.tokenization import TextTokenizer

Line = tuple[int, Sequence[int], Sequence[int]]  # a row, token ids, and the places of those that the loss predicts
JOINT = "\n"  # between a prompt and its completion


@dataclass(frozen=True)
class LanguageModel(GenerativeTask):
    form: Form
    seed: int = 0

    head = Head("causal")

    def encode(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> Encoded:
        """Every wanted token is predicted once. A later window repeats at least a quarter of its length as context."""
        collector, targets, owners = Collector(), array("i"), array("q")
        size, lengths = text_tokenizer.max_length, np.zeros(len(corpus.texts), np.int64)
        for row, ids, wanted in self._lines(text_tokenizer, corpus):
            lengths[row], done = max(lengths[row], len(ids)), 0
            while done < len(wanted):
                stop = bisect_left(wanted, max(size + 1, wanted[done] + size - size // 4))
                end = wanted[stop - 1]  # the last token is predicted, and need not be read
                start = max(end - size, 0)
                collector.add(ids[start:end], reads=[place - 1 - start for place in wanted[done:stop]])
                targets.extend([ids[place] for place in wanted[done:stop]])
                owners.append(row)
                done = stop
        rows, long = np.asarray(owners), int((lengths > size + 1).sum())
        notes = [f"Texts of over {size} tokens, which are read in overlapping windows: {long:,}."] * bool(long)
        if empty := len(lengths) - len(np.unique(rows)):
            notes.append(f"Rows that are left out, since they hold no token to predict: {empty:,}.")
        is_shown = self.form != "chat" or "tools" in str(text_tokenizer.tokenizer.chat_template)
        if not is_shown and (offering := sum(bool(chat.tools) for chat in corpus.answers)):
            notes.append(
                f"Chats whose list of tools the model does not see, since its template has none: {offering:,}."
            )
        examples = Examples(collector.finish(), np.asarray(targets), rows, text_tokenizer.draws(corpus.texts)[rows])
        return Encoded(examples, lengths, 0, notes)

    def _lines(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> Iterator[Line]:
        if self.form == "chat":
            for row, chat in enumerate(corpus.answers):
                yield from _chat_lines(text_tokenizer, row, chat)
            return
        end = [] if text_tokenizer.tokenizer.eos_token_id is None else [text_tokenizer.tokenizer.eos_token_id]
        completions = text_tokenizer.tokenize(corpus.answers, special_tokens=False)
        for row, prompt in enumerate(self._prompts(text_tokenizer, corpus)):
            ids = array("i", prompt)
            if self.form == "completion":
                ids.extend(next(completions).ids)
            ids.extend(end)
            yield row, ids, range(len(prompt) if self.form == "completion" else 1, len(ids))

    def _prompts(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> Iterator[Sequence[int]]:
        if self.form == "chat":
            texts = [
                _opening(text_tokenizer, text, chat) for text, chat in zip(corpus.texts, corpus.answers, strict=True)
            ]
            return (text_tokenizer.filled(each.ids) for each in text_tokenizer.tokenize(texts, special_tokens=False))
        texts = [text + JOINT for text in corpus.texts] if self.form == "completion" else list(corpus.texts)
        return (
            text_tokenizer.filled(each.ids[: len(each.ids) - text_tokenizer.frame[1]])
            for each in text_tokenizer.tokenize(texts)
        )

    def predict(self, runner: ModelRunner, text_tokenizer: TextTokenizer, corpus: Corpus) -> list[dict[str, Any]]:
        """A prompt that would not leave room to write loses its start."""
        limit = getattr(runner.model.config, "max_position_embeddings", 2**31)
        wanted, collector = runner.model.generation_config.max_new_tokens, Collector()
        if wanted >= limit:
            raise FedloomError(f"--max-new-tokens is {wanted}, but the model holds {limit} tokens in all. Lower it.")
        for prompt in self._prompts(text_tokenizer, corpus):
            collector.add(prompt[wanted - limit :])
        return [{"output": text} for text in generate(runner, collector.finish(), self.seed)]


def _chat_lines(text_tokenizer: TextTokenizer, row: int, chat: Chat) -> Iterator[Line]:
    for text, stretches in transcripts(text_tokenizer.tokenizer, chat):
        pieces = next(text_tokenizer.tokenize([text], special_tokens=False, ends=True))
        ends = pieces.ends or ()
        is_said = np.zeros(pieces.length, bool)
        for start, end in stretches:
            is_said[max(bisect_left(ends, start + 1), 1) : bisect_left(ends, end) + 1] = True
        yield row, pieces.ids, array("q", np.flatnonzero(is_said).tobytes())


def _opening(text_tokenizer: TextTokenizer, text: str, chat: Chat | None) -> str:
    """A text is a user's turn. A conversation is answered from its last turn that is not the assistant's."""
    chat = chat or Chat([{"role": "user", "content": text}])
    asking = [at for at, message in enumerate(chat.messages) if message["role"] != "assistant"]
    return rendered(text_tokenizer.tokenizer, chat, max(asking, default=0) + 1, prompting=True)
