"""Replace the spans that a tagger finds by their types."""

from typing import Any

from fedloom.corpus import Corpus
from fedloom.training.best_model import TrainedModel


def redact_rows(model: TrainedModel, corpus: Corpus) -> list[dict[str, Any]]:
    """Return each row's redacted text, with the spans of its placeholders."""
    return [_redacted(prediction) for prediction in model.predict(corpus)]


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
