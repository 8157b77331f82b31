"""The attention views, after BertViz (Vig 2019)."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedloom.api.predict_inputs import as_corpus
from fedloom.corpus import Corpus
from fedloom.data.partition.splits import text_key
from fedloom.errors import FedloomError
from fedloom.models.attention_maps import Attention, attention_maps
from fedloom.training.best_model import TrainedModel
from fedloom.web.model_cache import ModelCache
from fedloom.web.views.overview import packed

_MOST_TOKENS = 48
_FITTING_LETTERS = 150  # about what so many tokens hold


def opening_texts(bench: ModelCache) -> dict[str, Any]:
    """What the views start on: for a tagger the two test sentences that are most alike, and otherwise a short row."""
    rows = next((own for split in ("test", "val") if len(own := bench.rows(split, None))), None)
    if rows is None:
        raise FedloomError("The run has no held-out row to start on. Type a text.")
    corpus = bench.dataset.corpus.take(rows.tolist())
    if bench.dataset.task == "tag" and (found := most_alike(corpus)):
        return {"text": corpus.texts[found[0]], "second": corpus.texts[found[1]], "cosine": found[2]}
    row = min(range(len(rows)), key=lambda at: abs(len(corpus.texts[at]) - _FITTING_LETTERS // 2))
    answer = corpus.answers[row] if bench.dataset.form in ("target", "completion") else ""
    return {"text": corpus.texts[row], "second": corpus.pairs[row] if corpus.pairs else answer}


def most_alike(corpus: Corpus) -> tuple[int, int, float] | None:
    """The two different sentences whose counts of each tag but O have the highest cosine, and that cosine.

    Many pairs tie at 1. Of those it takes one that fits the view, and then the one with the most tags.
    """
    kept: dict[frozenset[tuple[str, int]], dict[str, int]] = {}  # for each mix of tags, the two shortest sentences
    for row in sorted(range(len(corpus.texts)), key=lambda row: len(corpus.texts[row])):
        mix = frozenset(Counter(tag for tag in corpus.answers[row].tags if tag != "O").items())
        if mix and len(own := kept.setdefault(mix, {})) < 2:
            own.setdefault(text_key(corpus.texts[row]), row)
    entries = [(dict(mix), key, row) for mix, own in kept.items() for key, row in own.items()]
    tags = sorted({tag for mix in kept for tag, _ in mix})
    counts = np.array([[mix.get(tag, 0) for tag in tags] for mix, _, _ in entries], float)
    keys = np.unique(np.array([key for _, key, _ in entries], object), return_inverse=True)[1]
    letters, best = np.array([len(corpus.texts[row]) for *_, row in entries]), None
    sizes, norms = counts.sum(-1), np.linalg.norm(counts, axis=-1)
    for at in range(len(entries)):
        cosines = np.where(keys == keys[at], -1, counts @ counts[at] / norms / norms[at]).round(9)
        excess = np.maximum(letters + letters[at] - _FITTING_LETTERS, 0)
        other = np.lexsort((sizes, -excess, cosines))[-1]
        found = (cosines[other], -excess[other], sizes[at] + sizes[other], entries[at][2], entries[other][2])
        best = max(best or found, found)
    return None if best is None or best[0] < 0 else (best[3], best[4], float(best[0]))


def attention(bench: ModelCache, client: str | None, text: str, second: str) -> dict[str, Any]:
    best, title = bench.model_of(client)
    inputs, cut_at = _inputs(bench.best, text, second)
    tokens = {
        key: _names(best.text_tokenizer.tokenizer, ids) for key, ids in inputs.items() if key.endswith("input_ids")
    }
    read, written = tokens["input_ids"], tokens.get("decoder_input_ids")
    sides = {"self": (read, read), "encoder": (read, read), "decoder": (written, written), "cross": (written, read)}
    parts = [
        {"name": part, "from": sides[part][0], "to": sides[part][1], "layers": len(layers)}
        | {"heads": len(layers[0].weights), "weights": _packed(torch.stack([each.weights for each in layers]))}
        for part, layers in attention_maps(best.runner, inputs).items()
    ]
    return {"title": title, "parts": parts, "cut_at": cut_at}


def vectors(bench: ModelCache, client: str | None, text: str, second: str, place: Sequence[int]) -> dict[str, Any]:
    """The queries and keys of one (part, layer, head)."""
    parts = list(attention_maps(bench.model_of(client)[0].runner, _inputs(bench.best, text, second)[0]).values())
    try:
        layer: Attention = parts[place[0]][place[1]]
        if layer.queries is None or layer.keys is None:
            raise FedloomError("This model's attention is not a plain product of queries and keys.")
        queries, keys = layer.queries[place[2]], layer.keys[place[2]]
    except IndexError:
        raise FedloomError("The model has no such layer or head. Choose another.") from None
    return {"width": queries.shape[1], "queries": _packed(queries), "keys": _packed(keys)}


def _inputs(best: TrainedModel, text: str, second: str) -> tuple[dict[str, list[int]], int | None]:
    """And the length that they were cut to, if they were.

    `second` is the other half of a pair, a continuation, or what a decoder reads: by default, its own output.
    """
    if not text.strip():
        raise FedloomError("There is no text. Type one.")
    tokenizer, settings, kind = best.text_tokenizer.tokenizer, best.runner.model.config, best.task.head.kind
    text, second = as_corpus([text, second], "text", has_pair=False).texts
    most, texts = min(_MOST_TOKENS, best.text_tokenizer.max_length), [text, second] if second else [text]
    if kind == "causal":
        texts = ["\n".join(texts)]
    elif kind == "seq2seq":
        texts = [f"{best.config.prefix.rstrip()} {text}".lstrip()]
        second = second or best.predict(Corpus([text], [None]))[0]["output"]
    made = tokenizer(*texts, truncation=True, max_length=most)
    inputs, is_cut = {"input_ids": best.text_tokenizer.filled(made["input_ids"])}, False
    if any(made.get("token_type_ids", ())) and getattr(settings, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = made["token_type_ids"]
    if kind == "seq2seq":
        written = [settings.decoder_start_token_id, *tokenizer(second, verbose=False)["input_ids"][:-1]]
        inputs["decoder_input_ids"], is_cut = written[:most], len(written) > most
    return inputs, most if is_cut or len(tokenizer(*texts, verbose=False)["input_ids"]) > most else None


def _names(tokenizer: Any, ids: list[int]) -> list[str]:
    pieces = tokenizer.convert_ids_to_tokens(ids)
    return [tokenizer.decode([each]).strip().strip("\ufffd") or piece for each, piece in zip(ids, pieces, strict=True)]


def _packed(values: torch.Tensor) -> str:
    return packed(values.float().cpu().numpy())
