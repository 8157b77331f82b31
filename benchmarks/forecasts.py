"""Print a run's forecasts of memory and disk beside what it took. Each case is a process of its own.

python benchmarks/forecasts.py DATA_DIR [CASE ...]
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import psutil
from clients import tiny_model

import fedloom
from fedloom.models.process_settings import tune_process
from fedloom.training.forecast import disk, resources
from fedloom.training.trainer import Trainer

SST = {"data": "sst2/dev.tsv", "sample": 150, "clients": 3, "rounds": 2, "algorithm": "fedavg"}
TINY = {"data": "sst2/dev.tsv", "model": "tiny", "clients": 10, "rounds": 2}
CASES = {
    "defaults": {"data": "sst2/dev.tsv"},
    "low-rank": {"data": "sst2/dev.tsv", "defaults": "0.2", "model": "sentence-transformers/all-MiniLM-L6-v2"},
    "fedavg": SST,
    "fedavg-baselines": SST | {"baselines": True},
    "scaffold": SST | {"algorithm": "scaffold"},
    "secure": SST | {"secure": True},
    "lora": SST | {"tune": "lora"},
    "tiny-300-rounds": TINY | {"rounds": 300, "algorithm": "fedsgd"},
    "tiny-2000-labels": TINY | {"data": "labels", "baselines": True, "baseline_clients": 1},
    "tiny-2-workers": TINY | {"workers": 2},
}


def many_labels(path, labels=2000):
    rows = (f"item {row % labels} of lot {row},label-{row % labels}\n" for row in range(3 * labels))
    path.write_text("text,label\n" + "".join(rows))
    return path


def folder_bytes(folder):
    """Return the folder's size in whole blocks."""
    return sum(math.ceil(path.stat().st_size / disk.BLOCK) for path in folder.rglob("*")) * disk.BLOCK


def measure(options):
    """Make the run in this process, and return the forecasts and what it took, in bytes."""
    out = Path(options["out"])
    found = {"disk": 0, "workers": 0}
    fsync = os.fsync
    unmeasured_run = Trainer.run

    def measured_fsync(descriptor):
        """Every file is synced before it replaces another, so the folder is largest at one of these calls."""
        found["disk"] = max(found["disk"], folder_bytes(out))
        fsync(descriptor)

    def measured_run(trainer):
        arguments = (trainer.config, trainer.plan, trainer.simulation)
        found["memory_forecast"] = resources.forecast_memory(*arguments)[0]
        found["disk_forecast"] = disk.forecast_disk(*arguments).most
        unmeasured_run(trainer)
        # A worker keeps the memory that it frees, so its size at the end is its peak.
        found["workers"] = sum(child.memory_info().rss for child in psutil.Process().children())

    with patch.object(os, "fsync", measured_fsync), patch.object(Trainer, "run", measured_run):
        run = fedloom.train(quiet=True, **{"defaults": "0.1"} | options)
    return found | {"memory": run.summary()["peak_memory_mb"] * 1e6 + found["workers"]}


def compare(data, case, scratch):
    options = CASES[case] | {"out": scratch / "run"}
    if options["data"] == "labels":
        options["data"] = many_labels(scratch / "labels.csv")
    else:
        options["data"] = data / options["data"]
    if options.get("model") == "tiny":
        options["model"] = tiny_model(scratch / "model")
    command = [sys.executable, __file__, data, "--measure", json.dumps(options, default=str)]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    cells = [f"{found[key] / 1e6:,.0f}" for key in ("memory_forecast", "memory", "disk_forecast", "disk")]
    print(f"| `{case}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tune_process()  # as the command does
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with a folder for each dataset")
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure)))
    else:
        print("| Case | Memory forecast, MB | Peak | Disk forecast, MB | Peak |\n|---|---|---|---|---|")
        for case in args.cases:
            with tempfile.TemporaryDirectory() as folder:
                compare(args.data, case, Path(folder))
