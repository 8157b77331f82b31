"""Predict with a run's best model, and score it on a file."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedloom.api.best_model import best_model
from fedloom.api.progress import Progress
from fedloom.api.prompts import as_corpus, items_of
from fedloom.api.sources import describe_reading
from fedloom.config import Applying, Generating, Reading, validate
from fedloom.config.options import Schema
from fedloom.data.dealing import corpus_of
from fedloom.data.rows import read_rows
from fedloom.data.unlabelled import read_texts
from fedloom.errors import FedloomError
from fedloom.runs.folder import RunFolder


def predict(
    folder: RunFolder, texts: Iterable[Any], options: Mapping[str, Any], device: str, redact: bool
) -> list[dict[str, Any]]:
    manifest = folder.manifest()
    if redact and manifest["form"] != "spans":
        raise FedloomError(
            f"--redact replaces the spans that a tagger finds, and {folder.path} finds none. Leave it out."
        )
    if hasattr(texts, "columns") or hasattr(texts, "column_names"):  # iterating over a frame gives its columns' names
        texts = items_of(read_texts(texts, Reading(), prefer=manifest["sources"][0]))
    items = [texts] if isinstance(texts, str) else list(texts)
    corpus = as_corpus(items, manifest["form"], has_pair=bool(manifest["sources"][0].get("pair")))
    found = best_model(folder, device, _over_the_runs(Generating, folder, options)).predict(corpus)
    for each, pair in zip(found, corpus.pairs or (), strict=False):
        each["pair"] = pair
    return list(map(_redacted, found)) if redact else found


def _over_the_runs(schema: type[Schema], folder: RunFolder, options: Mapping[str, Any]) -> Schema:
    """Options for writing that are not given stay as the run had them."""
    given = {key: value for key, value in options.items() if value is not None}
    kept = folder.config().model_dump(include=set(Generating.model_fields))
    if str(given.get("beams")) == "1":
        del kept["length_penalty"]
    return validate(schema, kept | given)


def _redacted(found: dict[str, Any]) -> dict[str, Any]:
    """Nothing that was replaced is left anywhere in the result, and its offsets are those of the new text."""
    text, done, spans = "", 0, []
    for span in found["spans"]:
        text, mark = text + found["text"][done : span["start"]], f"[{span['type']}]"
        spans.append(span | {"start": len(text), "end": len(text) + len(mark), "text": mark})
        text, done = text + mark, span["end"]
    return {"text": text + found["text"][done:], "spans": spans}


def evaluate(folder: RunFolder, data: object, options: Mapping[str, Any], device: str, quiet: bool) -> dict[str, Any]:
    manifest, config, progress = folder.manifest(), folder.config(), Progress(quiet)
    if manifest["form"] == "text" and config.format in ("lines", "paragraphs") and not options.get("format"):
        options = {**options, "format": config.format}  # what a row is, which decides the perplexity
    given = _over_the_runs(Applying, folder, options)
    rows = read_rows(data, given, task=config.task, form=manifest["form"], prefer=manifest["sources"][0])
    remedy = "Correct or remove those rows, or check --label."
    corpus = corpus_of(rows, manifest["labels"], "the model", remedy, config.tag_map)
    best = best_model(folder, device, given)
    encoded = best.task.encode(best.encoder, corpus)
    for sentence in [*describe_reading(rows), *encoded.notes]:
        progress.say(sentence)
    if not len(encoded.examples):
        raise FedloomError(f"The model finds nothing to predict in {rows.source}. Check it with `fedloom inspect`.")
    best.network.on_work = progress.advance
    progress.describe("Scoring")
    with progress.working(int(encoded.examples.tokens.sizes.sum())):
        counts = best.task.tally(best.network, encoded.examples, full=True)
    if not counts["loss"].isfinite().all():
        raise FedloomError(f"The model of {folder.path} gives numbers that are not finite. Train with a lower --lr.")
    about = {"run": str(folder.path), "task": config.task, "labels": manifest["labels"]}
    return about | {"skipped": rows.skipped, "test": best.task.report(counts)}
