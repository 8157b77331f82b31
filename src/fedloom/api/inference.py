"""Use a run's best model."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedloom.analysis.summary import best_round
from fedloom.api.personal import personal_network, personal_tune
from fedloom.api.progress import Progress
from fedloom.api.prompts import as_corpus, items_of
from fedloom.api.reopening import check_same_model
from fedloom.api.sources import describe_reading
from fedloom.config import Applying, Config, Generating, Reading, validate
from fedloom.config.options import Schema
from fedloom.corpus import Corpus
from fedloom.data.dealing import corpus_of
from fedloom.data.rows import read_rows
from fedloom.data.unlabelled import read_texts
from fedloom.defaults import for_task
from fedloom.errors import FedloomError
from fedloom.models.build import build_network, fingerprint, save_adapter, save_model
from fedloom.models.network import Network
from fedloom.naming import find_clients
from fedloom.runs import checkpoints
from fedloom.runs.files import aside, writing
from fedloom.runs.folder import ENDED, RunFolder
from fedloom.runs.writer import resume_command
from fedloom.tasks.choice import open_task
from fedloom.tasks.encoding import Encoder
from fedloom.tasks.task import Task


@dataclass(frozen=True)
class Best:
    config: Config
    task: Task
    encoder: Encoder
    network: Network

    def predict(self, corpus: Corpus) -> list[dict[str, Any]]:
        found = self.task.predict(self.network, self.encoder, corpus) if corpus.texts else []
        return [{"text": text, **each} for text, each in zip(corpus.texts, found, strict=True)]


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


def export(folder: RunFolder, target: Path, adapter: bool, client: str | None) -> Path:
    config = folder.config()
    has_adapter = config.tune == "lora" if client is None else personal_tune(config) == "lora"
    if adapter and not has_adapter:
        lacking = "--tune lora" if client is None else "--personalize adapter"
        raise FedloomError(f"{folder.path} was not trained with {lacking}, so it has no adapter. Leave --adapter out.")
    target, saved = target.resolve(), folder.adapter if adapter else folder.model
    with writing(target):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise FedloomError(f"{target} already exists and is not an empty folder. Export to a new one.")
        best = None if client is None else personal_model(folder, str(client))
        target.parent.mkdir(parents=True, exist_ok=True)
        with aside(target) as partial:
            if not best and folder.status() in ENDED and saved.is_dir():
                shutil.copytree(saved, partial)
                return target
            best = best or best_model(folder, "cpu", Generating(), from_checkpoint=True)
            if adapter:
                save_adapter(best.network, best.config, best.task.head, partial)
            else:
                save_model(best.network, best.config, partial)
    return target


def personal_model(folder: RunFolder, client: str) -> Best:
    manifest, personal = folder.manifest(), folder.results().get("personal")
    config = folder.config().model_copy(update={"device": "cpu", "kernel": "blas", "threads": None})
    if config.personalize == "none":
        raise FedloomError(f"{folder.path} has no personal models. Train with --personalize, or leave --client out.")
    if not personal or folder.status() not in ENDED:
        raise FedloomError(f"{folder.path} has no personal models yet. Wait, or {resume_command(folder.path)}.")
    (name,) = find_clients("--client", [client], personal)
    task, encoder = open_task(
        config.model_copy(update={"model": str(folder.model)}), manifest["form"], manifest["labels"]
    )
    config, network = personal_network(config, folder, encoder.tokenizer, task)
    if personal[name]["passes"]:
        checkpoints.load_into(folder.personal_path(name), network.layout.named(network.weights))
    return Best(config, task, encoder, network)


def best_model(folder: RunFolder, device: str, options: Generating, *, from_checkpoint: bool = False) -> Best:
    """From model/ once the run has ended, and until then from the starting model and the best checkpoint."""
    manifest, config = folder.manifest(), folder.config()
    is_exported = folder.status() in ENDED and folder.model.is_dir() and not from_checkpoint
    changes = options.model_dump(include=options.model_fields_set & set(Generating.model_fields))
    changes |= {"device": device, "precision": config.base_precision, "kernel": "blas", "threads": None}
    if is_exported:
        changes["model"] = str(folder.model)
    elif (round := best_round(manifest, folder.rounds())) is None:
        raise FedloomError(
            f"{folder.path} has no model yet. Wait for its first round, or {resume_command(folder.path)}."
        )
    assert config.task
    config = for_task(
        validate(Config, config.model_dump() | changes), config.task, manifest["form"], manifest["labels"]
    )
    task, encoder = open_task(config, manifest["form"], manifest["labels"])
    network = build_network(config, encoder.tokenizer, task.head, is_trained=is_exported)
    if not is_exported and round is not None:
        check_same_model(manifest, config, fingerprint(network))
        checkpoints.load_into(folder.kept_weights(round), network.layout.named(network.weights))
    return Best(config, task, encoder, network)
