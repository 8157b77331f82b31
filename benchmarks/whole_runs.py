"""Time whole default runs, from the start of the process to its end, beside the released fedloom 0.1.

    python benchmarks/whole_runs.py DATA_DIR [sst2-10 sst2-100 haiku]

Both versions get the same model and rows, and otherwise their own defaults. The released one comes from this
repository's history. Run this on an idle machine, and compare only within one run.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY = Path(__file__).parent.parent
RELEASED_COMMIT = "eee5a4b"
SST2 = "--model sentence-transformers/all-MiniLM-L6-v2 --limit 4000 --partition dirichlet:0.5"
HAIKU = "--task lm --model distilbert/distilgpt2 --limit 300"
TEST_HAIKU = 100
WORKLOADS = {  # the training file, the options and the score
    "sst2-10": ("sst2/train.tsv", f"{SST2} --clients 10", "accuracy"),
    "sst2-100": ("sst2/train.tsv", f"{SST2} --clients 100", "accuracy"),
    "haiku": ("haiku/haiku.csv", HAIKU, "perplexity"),
}


def unpack_release(folder):
    """Write the released source into the folder, and return the path to import it from."""
    archive = subprocess.run(
        ["git", "archive", RELEASED_COMMIT, "src"], cwd=REPOSITORY, check=True, capture_output=True
    )
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return Path(folder, "src")


def write_test_haiku(data, path):
    """Write the file's last haiku, since the two versions would each hold out other rows."""
    with (data / "haiku/haiku.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows[-TEST_HAIKU:])
    return path


def run(source, arguments):
    """Return the seconds and the summary of one run of the fedloom at `source`."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fedloom", "train", *arguments, "--out", Path(folder, "run"), "--json"]
        started = time.perf_counter()
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, capture_output=True, check=False)
        seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr.decode())
    return seconds, json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--only", choices=["released", "current"], help="time one version alone")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        sources = {"released": unpack_release(folder), "current": REPOSITORY / "src"}
        if args.only:
            sources = {args.only: sources[args.only]}
        test_haiku = write_test_haiku(args.data, Path(folder, "test.csv"))
        for name in args.workloads:
            data, options, score = WORKLOADS[name]
            test = test_haiku if name == "haiku" else args.data / "sst2/test.tsv"
            arguments = [args.data / data, "--test", test, *options.split()]
            times = {}
            for version, source in sources.items():
                times[version], summary = run(source, arguments)
                figures = f"{times[version]:.1f} s, {len(summary['rounds']) - 1} rounds"
                figures += f", {summary['peak_memory_mb']:,.0f} MB, {score} {summary['test'][score]:.4g}"
                print(f"{name}, {version}: {figures}", flush=True)
            if not args.only:
                print(f"{name}: {times['released'] / times['current']:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
