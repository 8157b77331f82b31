"""Check that a refactor leaves seeded runs unchanged: `python benchmarks/same_bytes.py OTHER_SRC`.

OTHER_SRC is the src/ folder of another checkout. Each case is trained on a tiny model by that source and by this one.
The two run folders must hold the same tensor files, results and rounds, byte for byte, apart from times.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
USUAL = {"clients": 3, "rounds": 2, "lr": 1e-3, "batch_size": 8, "quiet": True}
MACHINE = {"threads": 1, "device": "cpu", "precision": "fp32", "kernel": "blas"}
TASKS = {"classify": "label", "tag": "spans", "seq2seq": "target", "lm": "text"}  # the form of each task's rows
METHODS = {
    "fedavg": {"algorithm": "fedavg"},
    "fedsgd": {"algorithm": "fedsgd"},
    "fedprox": {"algorithm": "fedprox"},
    "scaffold": {"algorithm": "scaffold"},
    "secure": {"algorithm": "fedsgd", "secure": True},
}
OTHERS = {
    "multi-label, personal heads": ("labels", {"personalize": "head"}),
    "chat, LoRA": ("chat", {"tune": "lora"}),
    "completion, reference path": ("completion", {"reference": True}),
    "secure FedAvg, duplicates": ("label", {"algorithm": "fedavg", "secure": True, "dedup": "reweight"}),
    "top-k, FedYogi": ("label", {"compress": "topk:0.1", "server_optimizer": "yogi", "fraction": 0.7}),
    "int8, median, FedAvgM": ("label", {"compress": "int8", "aggregate": "median", "server_optimizer": "sgd"}),
    "faults, skew": ("label", {"fault": ["1:reverse", "2:labels", "3:drop"], "partition": "dirichlet:1"}),
    "logit adjustment": ("label", {"logit_adjust": 1, "weighting": "uniform", "server_optimizer": "adamw"}),
    "frozen layers, baselines": ("label", {"tune": "last:1", "baselines": True, "baseline_clients": 1}),
    "fused FedSGD": ("label", {"algorithm": "fedsgd", "skip_diagnostics": True}),
}


def write_cases(folder):
    """Write the data and the tiny models, and return each case's options."""
    sys.path.insert(0, str(ROOT / "tests"))
    import samples

    cases = {
        f"{task}, {method}": (form, options) for task, form in TASKS.items() for method, options in METHODS.items()
    }
    inputs = {}
    for form in samples.FORMS:
        (folder / form).mkdir()
        model = samples.make_model(samples.MODELS[form], folder / form)
        inputs[form] = {"data": str(samples.write(form, folder)), "model": str(model)} | samples.OPTIONS.get(form, {})
    return {name: inputs[form] | USUAL | MACHINE | options for name, (form, options) in (cases | OTHERS).items()}


def digests(run):
    """Return a digest of each file of a run that must not change."""
    files = [*run.rglob("*.safetensors"), run / "results.json"]
    found = {str(file.relative_to(run)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    rounds = [json.loads(line) | {"train_seconds": None} for line in (run / "events.jsonl").read_text().splitlines()]
    found["events.jsonl"] = hashlib.sha256(json.dumps(rounds).encode()).hexdigest()
    return found


def train_with(source, cases, folder):
    """Train every case with the fedloom in `source`, and return the digests of each."""
    program = (
        "import json, sys, fedloom\n"
        "assert fedloom.__file__.startswith(sys.argv[1]), fedloom.__file__\n"
        "for number, options in enumerate(json.load(sys.stdin)):\n"
        "    fedloom.train(out=f'{sys.argv[2]}/{number}', **options)\n"
    )
    subprocess.run(
        [sys.executable, "-c", program, str(source), str(folder)],
        input=json.dumps(list(cases.values())).encode(),
        env=os.environ | {"PYTHONPATH": str(source)},
        check=True,
    )
    return {name: digests(folder / str(number)) for number, name in enumerate(cases)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_source", type=Path)
    other_source = parser.parse_args().other_source.resolve()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        cases = write_cases(folder)
        theirs = train_with(other_source, cases, folder / "theirs")
        ours = train_with(ROOT / "src", cases, folder / "ours")
    same = 0
    for name in cases:
        changed = sorted(file for file in ours[name] | theirs[name] if ours[name].get(file) != theirs[name].get(file))
        if changed:
            print(f"{name}: {', '.join(changed)} changed")
        else:
            same += 1
    print(f"{same} of {len(cases)} runs are the same.")
    sys.exit(same != len(cases))


if __name__ == "__main__":
    main()
