"""Predict with a run's best model, and score it on a file."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from fedloom import seeds
from fedloom.config import GenerationOptions, PredictOptions, ReadOptions, validate
from fedloom.config.fields import Schema
from fedloom.corpus import Corpus
from fedloom.data.dataset import scoring_corpus
from fedloom.data.load import read_rows
from fedloom.data.load_unlabelled import read_texts
from fedloom.errors import FedloomError
from fedloom.reporting.progress import Progress
from fedloom.runs.folder import RunFolder
from fedloom.simulation.inputs import describe_reading
from fedloom.tasks.base import SCORES_PER_CHUNK
from fedloom.tasks.lm import LanguageModel
from fedloom.tasks.seq2seq import Seq2Seq
from fedloom.training.best_model import TrainedModel, best_model
from fedloom.training.inference.inputs import as_corpus, items_of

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
    training_source = manifest["sources"][0]
    if isinstance(texts, str):
        items = [texts]
    elif hasattr(texts, "columns") or hasattr(texts, "column_names"):  # iterating over a frame gives its columns' names
        items = items_of(read_texts(texts, ReadOptions(), prefer=training_source))
    else:
        items = list(texts)
    corpus = as_corpus(items, manifest["form"], has_pair=bool(training_source.get("pair")))
    model = best_model(folder, device, _with_run_defaults(GenerationOptions, folder, options))
    predictions = _predict_in_batches(model, corpus)
    if redact:
        return map(_redacted, predictions)
    return predictions


def evaluate(folder: RunFolder, data: object, options: Mapping[str, Any], device: str, quiet: bool) -> dict[str, Any]:
    """Return the best model's test scores on labelled data, as `fedloom evaluate --json` prints them."""
    manifest = folder.manifest()
    config = folder.config()
    if manifest["form"] == "text" and config.format in ("lines", "paragraphs") and not options.get("format"):
        options = {**options, "format": config.format}  # what a row is, which decides the perplexity
    predict_options = _with_run_defaults(PredictOptions, folder, options)
    rows = read_rows(data, predict_options, task=config.task, form=manifest["form"], prefer=manifest["sources"][0])
    remedy = "Correct or remove those rows, or check --label."
    corpus = scoring_corpus(rows, manifest["labels"], "the model", remedy, config.tag_map)

    model = best_model(folder, device, predict_options)
    encoded = model.task.encode(model.text_tokenizer, corpus)
    progress = Progress(quiet)
    for sentence in [*describe_reading(rows), *encoded.notes]:
        progress.say(sentence)
    if not len(encoded.examples):
        raise FedloomError(f"The model finds nothing to predict in {rows.source}. Check it with `fedloom inspect`.")

    model.runner.on_work = progress.advance
    progress.describe("Scoring")
    with progress.working(int(encoded.examples.tokens.sizes.sum())):
        counts = model.task.metric_counts(model.runner, encoded.examples, full=True)
    if not counts["loss"].isfinite().all():
        raise FedloomError(f"The model of {folder.path} gives numbers that are not finite. Train with a lower --lr.")
    return {
        "run": str(folder.path),
        "task": config.task,
        "labels": manifest["labels"],
        "skipped": rows.skipped,
        "test": model.task.report(counts),
    }


def _with_run_defaults(schema: type[Schema], folder: RunFolder, options: Mapping[str, Any]) -> Schema:
    """Return the validated options. Those for generation that are not given stay as the run had them."""
    given = {key: value for key, value in options.items() if value is not None}
    defaults = folder.config().model_dump(include=set(GenerationOptions.model_fields))
    if str(given.get("beams")) == "1":  # a length penalty is only for beam search
        del defaults["length_penalty"]
    return validate(schema, defaults | given)


def _predict_in_batches(model: TrainedModel, corpus: Corpus) -> Iterator[dict[str, Any]]:
    task = model.task
    max_rows = min(SCORES_PER_CHUNK // max(len(task.head.labels), 1), _BATCH_ROWS)
    for rows in _batches(corpus, max_rows):
        if rows.start and isinstance(task, LanguageModel | Seq2Seq):  # or every batch would draw the same samples
            batch_seed = seeds.derive(task.seed, "prediction", rows.start)
            model = replace(model, task=replace(task, seed=batch_seed))
        for row, prediction in zip(rows, model.predict(corpus.take(rows)), strict=True):
            if corpus.pairs:
                prediction["pair"] = corpus.pairs[row]
            yield prediction


def _batches(corpus: Corpus, max_rows: int) -> Iterator[range]:
    """Yield ranges of rows, each of which ends once it has enough rows or enough characters."""
    start = 0
    characters = 0
    for stop, text in enumerate(corpus.texts, 1):
        characters += len(text)
        if stop - start >= max_rows or characters >= _BATCH_CHARACTERS or stop == len(corpus.texts):
            yield range(start, stop)
            start = stop
            characters = 0


def _redacted(prediction: dict[str, Any]) -> dict[str, Any]:
    """Return a tagger's prediction with each span replaced by its type.

    Nothing that was replaced is left anywhere in the result, and its offsets are those of the new text.
    """
    text = prediction["text"]
    parts = []
    spans = []
    old_end = 0  # of the last span, in the text and in the redacted text
    new_end = 0
    for span in prediction["spans"]:
        between = text[old_end : span["start"]]
        placeholder = f"[{span['type']}]"
        new_start = new_end + span["start"] - old_end
        new_end = new_start + len(placeholder)
        old_end = span["end"]
        parts += [between, placeholder]
        spans.append(span | {"start": new_start, "end": new_end, "text": placeholder})
    parts.append(text[old_end:])
    return {"text": "".join(parts), "spans": spans}
