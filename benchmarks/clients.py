"""What many clients cost, and what the diagnostics add to a round. Run it on an idle machine.

python benchmarks/clients.py DATA_DIR
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import transformers
import trials

import fedloom
from fedloom.algorithms.diagnostics import UpdateSketcher
from fedloom.config.task_defaults import TASK_DEFAULTS
from fedloom.models.process_settings import tune_process
from fedloom.runs.writer import RunWriter
from fedloom.server.updates import RunningMean

METHODS = ["--algorithm fedavg", "--algorithm scaffold", "--algorithm fedsgd --compress topk --aggregate clip"]


def tiny_model(folder):
    """Two layers of width 16, under the default model's vocabulary: half a million weights."""
    transformers.AutoTokenizer.from_pretrained(TASK_DEFAULTS["label"].model).save_pretrained(folder)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertModel(transformers.BertConfig(**shape)).save_pretrained(folder)
    return folder


def scaling(data, scratch, methods):
    model = tiny_model(scratch / "model")
    for number, method in enumerate(methods):
        found = []
        for clients in (100, 1000):
            flags = f"--clients {clients} --limit {10 * clients} --rounds 3 --epochs 1 --head-init random {method}"
            command = [sys.executable, "-m", "fedloom", "train", data / "ag_news" / "train_text_label.csv", "--json"]
            command += [*flags.split(), "--model", model, "--quiet", "--out", scratch / f"{number}-{clients}"]
            started = time.perf_counter()
            run = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            rounds = sum(each["train_seconds"] for each in run["rounds"])
            found.append((time.perf_counter() - started, rounds, run["peak_memory_mb"]))
        cells = (f"{few:,.1f} → {many:,.1f} ({many / few:.2f}×)" for few, many in zip(*found, strict=True))
        print("| {} | whole run {} s | rounds {} s | {} MB |".format(method, *cells), flush=True)


def diagnostics(data, scratch):
    spent = []

    def timed(owner, name):
        plain = getattr(owner, name)

        def call(*arguments):
            started = time.perf_counter()
            result = plain(*arguments)
            spent.append(time.perf_counter() - started)
            return result

        return patch.object(owner, name, call)

    with timed(UpdateSketcher, "sketch"), timed(RunningMean, "diagnostics"), timed(RunWriter, "write_tensors"):
        options = {"algorithm": "fedavg", "rounds": 1, "head_init": "random", "val": 0, "test": 0, "quiet": True}
        run = fedloom.train(data / "sst2" / "train.tsv", out=scratch / "run", **options)
    whole = run.summary()["rounds"][1]["train_seconds"]
    print(f"Diagnostics: {sum(spent):.2f} s of a round of {whole:.1f} s ({sum(spent) / whole:.2%}).")


if __name__ == "__main__":
    tune_process()  # as the command does
    parser = trials.parser(__doc__)
    parser.add_argument("--methods", nargs="*", default=METHODS, help="the flags of each")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scaling(args.data, Path(folder), args.methods)
        diagnostics(args.data, Path(folder))
