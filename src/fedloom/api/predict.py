"""Predict with a run's best model, and score it on a file."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from fedloom import seeds
from fedloom.api.predict_inputs import as_corpus, items_of
from fedloom.config import GenerationOptions, PredictOptions, ReadOptions, validate
from fedloom.config.fields import Schema
from fedloom.corpus import Corpus
from fedloom.data.dataset import corpus_of
from fedloom.data.load import read_rows
from fedloom.data.load_unlabelled import read_texts
from fedloom.errors import FedloomError
from fedloom.reporting.progress import Progress
from fedloom.runs.folder import RunFolder
from fedloom.simulation.inputs import describe_reading
from fedloom.tasks.base import SCORES_AT_ONCE
from fedloom.tasks.lm import LanguageModel
from fedloom.tasks.seq2seq import Seq2Seq
from fedloom.training.best_model import TrainedModel, best_model

_BATCH_ROWS = 4096
_BATCH_CHARACTERS = 2**22


def predict(
    folder: RunFolder, texts: Iterable[Any], options: Mapping[str, Any], device: str, redact: bool
) -> Iterator[dict[str, Any]]:
    """Check the texts and load the model. Return an iterator that predicts a batch of rows at a time."""
    manifest = folder.manifest()
    if redact and manifest["form"] != "spans":
        raise FedloomError(
            f"--redact replaces the spans that a tagger finds, and {folder.path} finds none. Leave it out."
        )
    if hasattr(texts, "columns") or hasattr(texts, "column_names"):  # iterating over a frame gives its columns' names
        texts = items_of(read_texts(texts, ReadOptions(), prefer=manifest["sources"][0]))
    items = [texts] if isinstance(texts, str) else list(texts)
    corpus = as_corpus(items, manifest["form"], has_pair=bool(manifest["sources"][0].get("pair")))
    best = best_model(folder, device, _over_the_runs(GenerationOptions, folder, options))
    found = _predictions(best, corpus)
    return map(_redacted, found) if redact else found


def _predictions(best: TrainedModel, corpus: Corpus) -> Iterator[dict[str, Any]]:
    task = best.task
    most_rows = min(SCORES_AT_ONCE // max(len(task.head.labels), 1), _BATCH_ROWS)
    for rows in _batches(corpus, most_rows):
        if rows.start and isinstance(task, LanguageModel | Seq2Seq):  # or every batch would draw the same samples
            best = replace(best, task=replace(task, seed=seeds.derive(task.seed, "prediction", rows.start)))
        for row, found in zip(rows, best.predict(corpus.take(rows)), strict=True):
            if corpus.pairs:
                found["pair"] = corpus.pairs[row]
            yield found


def _batches(corpus: Corpus, most_rows: int) -> Iterator[range]:
    """Yield runs of rows, each of which ends once it has enough rows or enough characters."""
    start = 0
    characters = 0
    for stop, text in enumerate(corpus.texts, 1):
        characters += len(text)
        if stop - start >= most_rows or characters >= _BATCH_CHARACTERS or stop == len(corpus.texts):
            yield range(start, stop)
            start = stop
            characters = 0


def _over_the_runs(schema: type[Schema], folder: RunFolder, options: Mapping[str, Any]) -> Schema:
    """Options for writing that are not given stay as the run had them."""
    given = {key: value for key, value in options.items() if value is not None}
    kept = folder.config().model_dump(include=set(GenerationOptions.model_fields))
    if str(given.get("beams")) == "1":
        del kept["length_penalty"]
    return validate(schema, kept | given)


def _redacted(found: dict[str, Any]) -> dict[str, Any]:
    """Nothing that was replaced is left anywhere in the result, and its offsets are those of the new text."""
    parts = []
    spans = []
    length = 0
    done = 0
    for span in found["spans"]:
        mark = f"[{span['type']}]"
        start = length + span["start"] - done
        length = start + len(mark)
        parts += [found["text"][done : span["start"]], mark]
        spans.append(span | {"start": start, "end": length, "text": mark})
        done = span["end"]
    return {"text": "".join([*parts, found["text"][done:]]), "spans": spans}


def evaluate(folder: RunFolder, data: object, options: Mapping[str, Any], device: str, quiet: bool) -> dict[str, Any]:
    manifest, config, progress = folder.manifest(), folder.config(), Progress(quiet)
    if manifest["form"] == "text" and config.format in ("lines", "paragraphs") and not options.get("format"):
        options = {**options, "format": config.format}  # what a row is, which decides the perplexity
    given = _over_the_runs(PredictOptions, folder, options)
    rows = read_rows(data, given, task=config.task, form=manifest["form"], prefer=manifest["sources"][0])
    remedy = "Correct or remove those rows, or check --label."
    corpus = corpus_of(rows, manifest["labels"], "the model", remedy, config.tag_map)
    best = best_model(folder, device, given)
    encoded = best.task.encode(best.text_tokenizer, corpus)
    for sentence in [*describe_reading(rows), *encoded.notes]:
        progress.say(sentence)
    if not len(encoded.examples):
        raise FedloomError(f"The model finds nothing to predict in {rows.source}. Check it with `fedloom inspect`.")
    best.runner.on_work = progress.advance
    progress.describe("Scoring")
    with progress.working(int(encoded.examples.tokens.sizes.sum())):
        counts = best.task.metric_counts(best.runner, encoded.examples, full=True)
    if not counts["loss"].isfinite().all():
        raise FedloomError(f"The model of {folder.path} gives numbers that are not finite. Train with a lower --lr.")
    about = {"run": str(folder.path), "task": config.task, "labels": manifest["labels"]}
    return about | {"skipped": rows.skipped, "test": best.task.report(counts)}
