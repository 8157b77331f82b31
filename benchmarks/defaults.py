"""Compare settings on validation data, which is how fedloom's defaults are chosen. No test row is read.

    python benchmarks/defaults.py DATA_DIR sst2,trec6 "algorithm=fedavg lr=1e-4" "algorithm=fedavg lr=2e-4"

Each setting is a list of options. DATA_DIR has a folder for each dataset, with the files named below.
"""

import argparse
import tempfile
from pathlib import Path

import fedloom
from fedloom.models.process_settings import tune_process
from fedloom.reporting.format import headline

DATASETS = {
    "sst2": {"data": "train.tsv", "limit": 2000, "val": "dev.tsv"},
    "trec6": {"data": "train.tsv", "limit": 2700, "val": 0.25},
    "ag_news": {"data": "train_text_label.csv", "limit": 1400, "val": 0.35},
    "banking77": {"data": "train.csv", "val": 0.1},
    "bc5cdr": {"data": "train.conll", "limit": 1400, "val": 0.25, "clients": 5},
}


def trial(folder, dataset, setting):
    options = {
        key: folder / dataset / value if isinstance(value, str) else value for key, value in DATASETS[dataset].items()
    }
    options |= dict(pair.split("=") for pair in setting.split())
    with tempfile.TemporaryDirectory() as out:
        return fedloom.train(**options, test=0, out=out, quiet=True).summary()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("datasets", help=f"some of {','.join(DATASETS)}")
    parser.add_argument("settings", nargs="+")
    args = parser.parse_args()
    for setting in args.settings:
        for dataset in args.datasets.split(","):
            run = trial(args.folder, dataset, setting)
            checks = [record["val"] for record in run["rounds"] if record["val"]]
            best = run["rounds"][run["best_round"]]["val"]
            print(
                f"{dataset} | {setting} | {run['algorithm']} |",
                f"{headline(best)} | loss {best['loss']:.3f} |",
                " ".join(headline(check).split()[-1] for check in checks),
                f"| {sum(record['train_seconds'] for record in run['rounds']):.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    tune_process()  # as the command does
    main()
