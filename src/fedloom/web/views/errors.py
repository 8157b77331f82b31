"""Where the best model goes wrong, in a sample of a run's rows."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.corpus import Corpus
from fedloom.errors import FedloomError
from fedloom.tasks.generative import GenerativeTask
from fedloom.tasks.seq2seq import Seq2Seq, rouge
from fedloom.tasks.tag import Tag
from fedloom.training.best_model import TrainedModel
from fedloom.web.model_cache import ModelCache

_SAMPLE = {"classify": 300, "tag": 300, "seq2seq": 16, "lm": 60}  # rows that take some seconds on a CPU
_MOST_LETTERS = 1500
_SPLITS = {"test": "test", "val": "validation", "train": "training"}
Found = Iterator[tuple[int, float, dict[str, Any]]]  # a row of the sample, how bad it is, and what to show


def mistakes(bench: ModelCache, client: str | None, split: str | None) -> dict[str, Any]:
    """With no `split`, from the first held-out one that has rows. The worst come first."""
    split = split or next((each for each in ("test", "val") if len(bench.rows(each, client))), "train")
    if not len(rows := bench.rows(split, client)):
        raise FedloomError(f"{client or 'The run'} has no {_SPLITS[split]} rows. Choose other rows.")
    best = bench.best
    sample = np.sort(seeds.generator(best.config.seed, "mistakes").permutation(rows)[: _SAMPLE[bench.dataset.task]])
    corpus = bench.dataset.corpus.take(sample.tolist())
    about: dict[str, Any] = {"split": split, "rows": len(rows), "sample": len(sample)}
    if isinstance(best.task, Tag):
        true = best.task.encode(best.text_tokenizer, corpus).examples
        said = best.task.retagged(best.runner, true)
        about["adjacent_tags"] = {"true": best.task.adjacent_tags(true), "said": best.task.adjacent_tags(said)}
        found = _mistagged(corpus, iter(best.task.word_tags(said)))
    elif isinstance(best.task, Seq2Seq):
        found = _unlike_the_target(best, corpus)
    else:
        found = _surprising(best, corpus) if isinstance(best.task, GenerativeTask) else _mislabelled(best, corpus)
    return about | {
        "mistakes": [
            {"client": bench.owners.get(int(sample[at])), "text": _short(corpus.texts[at])}
            | ({"pair": _short(corpus.pairs[at])} if corpus.pairs else {})
            | shown
            for at, _, shown in sorted(found, key=lambda each: -each[1])
        ]
    }


def _mislabelled(best: TrainedModel, corpus: Corpus) -> Found:
    for at, (answer, found) in enumerate(zip(corpus.answers, best.predict(corpus), strict=True)):
        true, said = ([answer], [found["label"]]) if "label" in found else (list(answer), found["labels"])
        if set(true) != set(said):
            sure = found.get("score") or max(abs(found["scores"][name] - (name in true)) for name in {*true, *said})
            yield at, sure, {"true": ", ".join(true), "said": ", ".join(said), "score": sure}


def _mistagged(corpus: Corpus, tags: Iterator[str]) -> Found:
    for at, (text, true) in enumerate(zip(corpus.texts, corpus.answers, strict=True)):
        words = (text[start:end] for start, end in zip(true.starts, true.ends, strict=True))
        tagged = list(zip(words, true.tags, islice(tags, len(true.tags)), strict=True))
        if wrong := [place for place, (_, wanted, said) in enumerate(tagged) if wanted != said]:
            yield at, len(wrong), {"words": tagged[max(wrong[0] - 60, 0) :][:240], "score": len(wrong)}


def _unlike_the_target(best: TrainedModel, corpus: Corpus) -> Found:
    outputs = [each["output"] for each in best.predict(corpus)]
    for at, score in enumerate(rouge(corpus.answers, outputs)["rougeL"].tolist()):
        if score < 1:
            yield at, -score, {"true": _short(corpus.answers[at]), "said": outputs[at], "score": score}


def _surprising(best: TrainedModel, corpus: Corpus) -> Found:
    assert isinstance(best.task, GenerativeTask)
    if not len(examples := best.task.encode(best.text_tokenizer, corpus).examples):
        return
    losses = best.task.row_losses(best.runner, examples, exact=True) / examples.by_row(np.ones(len(examples.targets)))
    for at, loss in zip(np.unique(examples.owners).tolist(), losses.tolist(), strict=True):
        answer = corpus.answers[at]
        yield at, loss, {"score": loss} | ({"true": _short(answer)} if isinstance(answer, str) else {})


def _short(text: str) -> str:
    return text if len(text) <= _MOST_LETTERS else text[:_MOST_LETTERS] + "…"
