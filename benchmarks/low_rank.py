"""Compare low-rank rounds with dense ones and with pooled training, on ten clients.

    python benchmarks/low_rank.py DATA_DIR sst2 wnut17                       # test scores
    python benchmarks/low_rank.py DATA_DIR trec6 --tune compress=lowrank:1   # validation scores; no test row is read

A classifier's or a tagger's clients are split by `shards:10`, and the others' at random. No run stops early.
The runs skip the diagnostics, which is faster and gives the same gradients.
"""

import trials

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SKEWED = {"model": MINILM, "partition": "shards:10", "sample": 3000}
DATASETS = {  # the training file, the validation file or share, the test file or share, and other options
    "sst2": ("train.tsv", "dev.tsv", "test.tsv", SKEWED),
    "trec6": ("train.tsv", 0.2, "test.tsv", SKEWED | {"sample": 3750}),
    "banking77": ("train.csv", 0.2, "test.csv", SKEWED | {"sample": 3750}),
    "bc5cdr": ("train.conll", 0.15, "test.conll", SKEWED | {"sample": 1400}),
    "wnut17": ("train.conll", "dev.conll", "test.conll", SKEWED | {"sample": 2500}),
    "aeslc": ("train.jsonl", 0.06, "test.jsonl", {"sample": 1000, "max_length": 64, "max_new_tokens": 24}),
    "haiku": ("haiku.csv", 0.1, 0.4, {"sample": 1000}),
}
SHARED = {"clients": 10, "patience": 0, "threads": 1, "skip_diagnostics": True}
SCORES = ("f1", "accuracy", "rouge1", "perplexity")
COMPARED = ["default", "dense", "pooled"]


def run(args, dataset, name, **options):
    folder = args.data / dataset
    train, val, test, usual = DATASETS[dataset]
    splits = {"val": val, "test": test}
    splits = {split: folder / source if isinstance(source, str) else source for split, source in splits.items()}
    options = splits | usual | SHARED | options
    return trials.trial(args.runs, f"low rank {dataset} {name}", folder / train, **options)


def describe(scores):
    names = [name for name in SCORES if name in scores]
    if "f1" in names:
        names = ["f1"]
    return ", ".join(f"{scores[name] * (1 if name == 'perplexity' else 100):.1f}" for name in names)


def megabytes(summary):
    """What one client sends."""
    return sum(each["bytes_up"] for each in summary["rounds"]) / len(summary["clients"]) / 1e6


def tune(args, dataset):
    test = DATASETS[dataset][2]
    for setting in args.tune:
        options = trials.options_of(setting)
        if isinstance(test, str):
            options["test"] = 0
        summary = run(args, dataset, f"tune {setting}", **options)
        checks = [f"{describe(each['val'])} ({each['val']['loss']:.3f})" for each in summary["rounds"] if each["val"]]
        rounds = len(summary["rounds"]) - 1
        print(f"| {dataset} | {setting} | {rounds} | {megabytes(summary):.0f} MB | {' '.join(checks)} |", flush=True)


def compare(args, dataset):
    has_pooled = "pooled" in args.only
    for name in args.only:
        if name == "dense":
            summary = run(args, dataset, "dense", compress="none")
        elif has_pooled:  # one run gives both
            summary = run(args, dataset, "pooled", baselines=True, baseline_clients=0)
        else:
            summary = run(args, dataset, "default")

        if name == "pooled":
            baselines = summary["baselines"]
            cells = [describe(baselines["pooled"])]
            if "untouched" in baselines:
                cells.append(f"untouched {describe(baselines['untouched'])}")
        else:
            rounds = f"{summary['algorithm']}, {len(summary['rounds']) - 1} rounds"
            cells = [describe(summary["test"]), rounds, f"{megabytes(summary):.0f} MB"]
        print(f"| {dataset} | {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = trials.parser(__doc__)
    parser.add_argument("datasets", nargs="+", choices=DATASETS)
    parser.add_argument("--only", nargs="+", default=COMPARED, choices=COMPARED)
    parser.add_argument("--tune", nargs="+", metavar="SETTING")
    args = parser.parse_args()
    for dataset in args.datasets:
        if args.tune:
            tune(args, dataset)
        else:
            compare(args, dataset)


if __name__ == "__main__":
    from fedloom.models.process_settings import tune_process

    tune_process()  # as the command does
    main()
