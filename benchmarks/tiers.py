"""Time a gradient by each tier: a hand-written forward pass, the generic one, and the reference path.

    python benchmarks/tiers.py DATA_DIR [WORKLOAD ...]

Every tier gets the same model, rows and batch, in fp32 with the model's dropout. The tiers take turns, and each one's
shortest CPU time on one thread counts, so a busy machine changes the ratios little.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from fedloom.algorithms.local_training import LocalTrainer
from fedloom.models.fast.family import FamilyForward
from fedloom.models.fast.generic import GenericForward
from fedloom.models.fast.selection import FAMILIES
from fedloom.models.process_settings import tune_process
from fedloom.simulation.inputs import gather_inputs
from fedloom.simulation.simulation import build_simulation

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = {"data": "sst2/train.tsv", "rows": 32}
HAIKU = {"data": "haiku/haiku.csv", "task": "lm", "rows": 8}
EMAILS = {"data": "aeslc/train.jsonl", "text": "body", "target": "subject", "rows": 4}
WORKLOADS = {
    "bert-first": SENTENCES | {"model": MINILM, "pooling": "first"},
    "bert-mean": SENTENCES | {"model": MINILM, "pooling": "mean"},
    "bert-tag": {"data": "bc5cdr/train.conll", "model": MINILM, "rows": 32},
    "modernbert": SENTENCES | {"model": "answerdotai/ModernBERT-base", "rows": 16},
    "gpt2": HAIKU | {"model": DISTILGPT2, "rows": 12},
    "gpt2-completion": EMAILS | {"model": DISTILGPT2, "task": "lm", "max_length": 64},
    "llama": HAIKU | {"model": SMOLLM},
    "llama-completion": EMAILS | {"model": SMOLLM, "task": "lm", "max_length": 64},
    "t5": EMAILS | {"model": "google-t5/t5-small"},
    "bart": EMAILS | {"model": "facebook/bart-base"},
}
COMMON = {"tune": "full", "threads": 1, "device": "cpu", "precision": "fp32", "clients": 1, "val": 0, "test": 0}
TIERS = ("hand-written", "generic", "reference")


def time_tiers(folder, workload, repeats):
    """Return each tier's shortest time, of those that can run this workload."""
    options = COMMON | WORKLOADS[workload]
    options["limit"] = options.pop("rows")
    config, dataset = gather_inputs(folder / options.pop("data"), None, options).load_dataset()
    simulation = build_simulation(config, dataset)
    fast = simulation.runner
    model = fast.model
    reference = build_simulation(config.model_copy(update={"reference": True}), dataset).runner

    forwards = {}
    family = FAMILIES[simulation.task.head.kind].get(model.config.model_type)
    if family:
        forwards["hand-written"] = FamilyForward(family(model), model, fast.trainable, fast.machine.kernel)
    if not model.config.is_encoder_decoder:
        forwards["generic"] = GenericForward(model, fast.trainable, fast.machine.kernel)

    rows = np.arange(len(simulation.examples.tokens))
    seconds = {tier: [] for tier in [*forwards, "reference"]}
    for repeat in range(repeats + 1):  # the first is slower, since it takes new memory
        for tier, times in seconds.items():
            if tier == "reference" and repeat > 1:  # it is far from the others, and the slowest
                continue
            runner = reference
            if tier in forwards:
                runner = fast
                fast.forward = forwards[tier]
            trainer = LocalTrainer(runner, simulation.examples, simulation.task.loss)
            start = time.process_time()
            with runner.training(seed=repeat):
                trainer.gradient(rows)
            times.append(time.process_time() - start)
    return {tier: min(times[1:]) for tier, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    tune_process()
    print("| Workload | Hand-written | Generic | Reference path |\n|---|---|---|---|")
    for workload in arguments.workloads:
        seconds = time_tiers(arguments.folder, workload, arguments.repeats)
        first = next(iter(seconds.values()))
        cells = [f"{seconds[tier]:.2f} s ({seconds[tier] / first:.2f}×)" if tier in seconds else "" for tier in TIERS]
        print(f"| {workload} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
