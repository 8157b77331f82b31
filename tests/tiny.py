"""Tiny models, tokenizers and data, made on the spot."""

import csv
import json
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import fedloom
from fedloom.models.flat_params import zeros
from fedloom.protocol.messages import Train
from fedloom.runs.folder import RunFolder
from fedloom.server.dp_budget import calibrate_noise
from fedloom.server.loop import RoundLoop
from fedloom.server.state import ServerState
from fedloom.server.updates import RunningMean
from fedloom.simulation.inputs import gather_inputs
from fedloom.simulation.simulation import build_simulation

TOPICS = {label: [f"{label}{n}" for n in range(6)] for label in ("fruit", "sport", "tool")}
FILLER = [f"word{n}" for n in range(150)]
SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 64}


def make_model(kind, folder):
    words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *(word for topic in TOPICS.values() for word in topic), *FILLER]
    words += [f"unused{n}" for n in range(30)]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]", cls_token="[CLS]", sep_token="[SEP]"
    ).save_pretrained(folder)
    shape = {"dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 64} if kind == "distilbert" else SHAPE
    settings = transformers.AutoConfig.for_model(
        kind, vocab_size=len(words), max_position_embeddings=66, pad_token_id=1, initializer_range=0.1, **shape
    )
    torch.manual_seed(1)
    transformers.AutoModel.from_config(settings).save_pretrained(folder)
    return folder


def make_rows(count, seed=0):
    """(text, label) pairs of very different lengths, whose topic words give the label away."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        label, length = draw.choice(list(TOPICS)), draw.choice([1, 2, 3, 5, 8, 20])
        words = draw.choices(TOPICS[label], k=length + 1) + draw.choices(FILLER, k=length)
        draw.shuffle(words)
        rows.append((" ".join(words), label))
    return rows


def write_csv(path, rows, header=("text", "label")):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def saved_weights(run):
    return load_file(Path(run) / "model" / "model.safetensors")


def model_bytes(run):
    return (Path(run) / "model" / "model.safetensors").read_bytes()


def contents(folder):
    """All that a run folder holds, apart from times and sizes in memory."""
    varying = ("run.json", "events.jsonl", ".lock")
    files = {
        str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name not in varying
    }
    events = [json.loads(line) | {"train_seconds": None} for line in (folder / "events.jsonl").read_text().splitlines()]
    return files, events, fedloom.Run(folder).summary()["status"]


def relative_error(found, expected):
    assert expected.norm() > 0
    return float((found.double() - expected.double()).norm() / expected.double().norm())


class Bench:
    """A federation in memory, for tests that reach between the server and its clients."""

    def __init__(self, data, **options):
        self.config, self.dataset = gather_inputs(data, None, options).load_dataset()
        self._folder = tempfile.TemporaryDirectory()
        self.simulation = build_simulation(self.config, self.dataset)
        self.runner, self.layout = self.simulation.runner, self.simulation.runner.layout
        self.federation = self.simulation.build_federation(self.config, RunFolder(Path(self._folder.name)))[0]
        self.clients = self.federation.clients.runtime.clients
        described = self.federation.clients.described.values()
        self.plan, _ = self.simulation.plan_rounds(self.config, described)
        self.plan = calibrate_noise(self.plan, described, self.layout)
        self.start = self.runner.weights.clone()
        self.records = []

    def route_through(self, wrap):
        """Put `wrap(runtime)` between the server and the clients."""
        parties = self.federation.clients
        wrapped = replace(parties, runtime=wrap(parties.runtime))
        self.federation.clients = wrapped
        self.federation.evaluators = {
            split: wrapped if p is parties else p for split, p in self.federation.evaluators.items()
        }

    def first_update(self):
        """The mean of the clients' updates in round 1, written out in full."""
        weights, updates = self.start.clone(), RunningMean(self.layout, zeros(self.layout.trained, self.runner.device))
        requests = dict.fromkeys(self.clients, Train(1, 0, self.plan, weights))
        assert self.federation.clients.runtime.exchange(requests, updates) == {}
        assert torch.equal(weights, self.start)
        mean = updates.finish()
        return mean.values + mean.shrink * weights[: self.layout.trained]

    def run(self):
        """The weights after the last round."""
        weights = self.start.clone()
        loop = RoundLoop(self.federation, self.plan, weights)
        self.ending = loop.run(ServerState(), lambda _, result: self.records.append(result.record))
        return weights
