"""Replace the spans that a tagger finds by their types."""

import re
from dataclasses import replace
from typing import Any

from fedloom.corpus import Corpus
from fedloom.tasks.sentences import sentence_bounds
from fedloom.tasks.tag import Tag
from fedloom.training.best_model import TrainedModel
from fedloom.training.inference.inputs import as_corpus

Span = dict[str, Any]

_LINE = re.compile(r"[^\r\n]+")


def redact_rows(model: TrainedModel, corpus: Corpus) -> list[dict[str, Any]]:
    """Return each row's redacted text, with the spans of its placeholders."""
    task = model.task
    assert isinstance(task, Tag)
    predictions = model.predict(corpus)
    if not task.by_sentence and model.config.release.redacts_by_sentence_too:
        by_sentence = replace(model, task=replace(task, by_sentence=True)).predict(corpus)
        for prediction, second in zip(predictions, by_sentence, strict=True):
            prediction["spans"] = _union(prediction["spans"] + second["spans"])
    _add_spans_of_lines(model, predictions)
    return [_redacted(prediction) for prediction in predictions]


def _add_spans_of_lines(model: TrainedModel, predictions: list[dict[str, Any]]) -> None:
    """Add what the tagger finds in each line alone, wherever it read several lines as one sentence.

    Lines with no full stop may be wrapped prose, or each a sentence of its own. A name must go in either case.
    """
    places = []  # of each line: its text's prediction, and where in that text it starts
    lines = []
    for prediction in predictions:
        text = prediction["text"]
        for start, end in sentence_bounds(text):
            matches = list(_LINE.finditer(text, start, end))
            if len(matches) > 1:
                places += [(prediction, match.start()) for match in matches]
                lines += [match[0] for match in matches]
    if not lines:
        return
    found_in_lines = model.predict(as_corpus(lines, "spans", has_pair=False))
    for (prediction, start), found in zip(places, found_in_lines, strict=True):
        for span in found["spans"]:
            prediction["spans"].append(span | {"start": start + span["start"], "end": start + span["end"]})
    for prediction in predictions:
        prediction["spans"] = _union(prediction["spans"])


def _union(spans: list[Span]) -> list[Span]:
    """Return the spans in order. Those that overlap become one, with the type and the score of the first."""
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: span["start"]):
        if merged and span["start"] < merged[-1]["end"]:
            merged[-1]["end"] = max(merged[-1]["end"], span["end"])
        else:
            merged.append(span)
    return merged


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
