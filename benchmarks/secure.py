"""Measure the secure default.

python benchmarks/secure.py DATA_DIR flags trec6 bc5cdr      # how often a client with wrong labels is flagged
python benchmarks/secure.py DATA_DIR hospitals trec6 bc5cdr  # three real sites against their simulation
python benchmarks/secure.py DATA_DIR time trec6              # secure rounds against plain ones. Run it idle

`hospitals --released COMMAND...` also simulates the run with another install, such as that of the last release.
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean, median

import trials
from sites import NAMES, Federation

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SKEW = "dirichlet:0.1"
# The files' suffix, what separates their rows, the score, and the rows of each site and of the validation file.
DATASETS = {
    "trec6": ("tsv", "\n", "accuracy", [300, 60, 60, 200]),
    "bc5cdr": ("conll", "\n\n", "f1", [900, 300, 300, 200]),
}
TEST_ROWS = 1000


def flags(args, dataset):
    suffix = DATASETS[dataset][0]
    shared = {"model": MINILM, "secure": True, "clients": 5, "sample": 500, "rounds": 15, "val": args.val, "test": 0}
    counts = Counter()
    for seed in args.seeds:
        faulty = f"client-{seed % 5 + 1}"
        cases = {"labels": {"fault": f"{faulty}:labels"}}
        if seed in args.seeds[: args.skew_seeds]:
            cases["skew"] = {"partition": SKEW}
        for case, options in cases.items():
            data = args.data / dataset / f"train.{suffix}"
            name = f"secure flags {dataset} {case} {seed} val={args.val}"
            for client in trials.trial(args.runs, name, data, seed=seed, threads=1, **shared | options)["clients"]:
                group = SKEW
                if case == "labels":
                    group = "wrong labels" if client["name"] == faulty else "sound, beside it"
                counts[group, any(flag["kind"] == "harmful" for flag in client["flags"])] += 1
    for group in ("wrong labels", "sound, beside it", SKEW):
        print(f"| {dataset} | {group} | {counts[group, True]} of {counts[group, True] + counts[group, False]} |")


def write_files(args, dataset, folder):
    """Write the sites' files and the server's, and return the flags that name the server's."""
    suffix, between, _, sizes = DATASETS[dataset]

    def shuffled(name):
        rows = (args.data / dataset / f"{name}.{suffix}").read_text(encoding="utf-8").strip().split(between)
        header = [rows.pop(0)] if suffix == "tsv" else []
        random.Random(0).shuffle(rows)
        return header, rows

    header, rows = shuffled("train")
    for name, size in zip([*NAMES, "val"], sizes, strict=True):
        (folder / f"{name}.data").write_text(between.join([*header, *rows[:size], ""]), encoding="utf-8")
        rows = rows[size:]
    header, rows = shuffled("test")
    (folder / "test.data").write_text(between.join([*header, *rows[:TEST_ROWS], ""]), encoding="utf-8")
    return "--val val.data --test test.data"


def hospitals(args, dataset):
    score = DATASETS[dataset][2]

    def show(name, run):
        print(f"| {dataset} | {name} | {run['model']} | {run['test'][score]:.1%} |", flush=True)
        return run["test"][score]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        servers_files = write_files(args, dataset, folder)
        federation = Federation(folder, [sys.executable, "-m", "fedloom"])
        simulated = federation.train(f"{servers_files} {args.flags}")
        show("simulation", simulated)
        config = Path(simulated["run"], "config.toml")
        scores = [show("sites", federation.serve(f"--config {config}")[0]) for _ in range(args.repeats)]
        print(f"| {dataset} | sites, the mean of {args.repeats} | | {fmean(scores):.1%} |", flush=True)
        if args.released:
            federation.command = args.released
            show("released simulation", federation.train(f"{servers_files} {args.flags}"))


def time(args, dataset):
    """Serve the same rounds with and without masks, in turns, so that a change in the machine's speed hits both."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_files(args, dataset, folder)
        federation = Federation(folder, [sys.executable, "-m", "fedloom"])
        federation.set_policy('secure = false\nhead_sums = "always"')
        seconds = {"--secure": [], "--no-secure": []}
        for _ in range(args.repeats):
            for flag, found in seconds.items():
                run, _ = federation.serve(f"{flag} --model {MINILM} --val 0 --test 0 {args.flags}")
                found += [each["train_seconds"] for each in run["rounds"][2:]]
    secure, plain = map(median, seconds.values())
    print(f"| {dataset} | secure {secure:.3f} s | plain {plain:.3f} s | {secure / plain - 1:+.1%} |")


def main():
    parts = {each.__name__: each for each in (flags, hospitals, time)}
    parser = trials.parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("datasets", nargs="+", choices=DATASETS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10), help="for flags")
    parser.add_argument("--val", type=float, default=0.0, help="for flags. With it, the head is solved less often")
    parser.add_argument("--skew-seeds", type=int, default=10, help="how many of those also have a run with skew")
    parser.add_argument("--repeats", type=int, default=1, help="of each run on sites")
    parser.add_argument("--flags", default="", help="more flags of the runs, for hospitals and time")
    parser.add_argument("--released", nargs="+", metavar="COMMAND")
    args = parser.parse_args()
    args.data = args.data.absolute()
    for dataset in args.datasets:
        parts[args.part](args, dataset)


if __name__ == "__main__":
    from fedloom.models.process_settings import tune_process

    tune_process()  # as the command does
    main()
