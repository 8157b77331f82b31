"""What label skew costs ten clients of all-MiniLM-L6-v2, on at most 6,000 training rows of each dataset.

python benchmarks/skew.py DATA_DIR                                   # test scores, beside pooled training
python benchmarks/skew.py DATA_DIR --tune "algorithm=fedavg" "lr=1e-4"   # validation scores; no test row is read
"""

import pandas
import trials

DATASETS = {
    "sst2": ("train.tsv", "test.tsv"),
    "banking77": ("train.csv", "test.csv"),
    "trec6": ("train.tsv", "test.tsv"),
    "ag_news": ("train_text_label.csv", "test_text_label.csv"),
}
PAPERS = {"algorithm": "fedavg", "head_init": "random"}


def frames(folder, dataset):
    """Training and validation rows, drawn at random: up to 6,000, and 900 to 1,500 others."""
    file = folder / dataset / DATASETS[dataset][0]
    reading = {"sep": "\t", "quoting": 3} if file.suffix == ".tsv" else {}
    rows = pandas.read_csv(file, keep_default_na=False, **reading).iloc[:, :2].sample(frac=1, random_state=0)
    count = min(len(rows) - 900, 6000)
    return rows[:count], rows[count : count + 1500]


def percent(scores):
    return f"{100 * scores['accuracy']:.1f}"


def tune(args, dataset, partition, data, val):
    for setting in args.tune:
        options = {"val": val, "test": 0, "partition": partition} | trials.options_of(setting)
        if "baselines" in options:  # they are scored on the test rows, for which the validation rows stand in
            options |= {"test": val, "baseline_clients": 0}
        run = trials.trial_as_first_release(args.runs, f"tune {dataset} {partition} {setting}", data, **options)
        checks = [f"{percent(each['val'])} ({each['val']['loss']:.3f})" for each in run["rounds"] if each["val"]]
        checks += [f"| pooled {percent(run['baselines']['pooled'])}"] if "baselines" in run else []
        print(f"| {dataset} | {partition} | {setting} | {len(run['rounds']) - 1} | {' '.join(checks)} |", flush=True)


def compare(args, dataset, partition, data, val):
    def trial(name, partition, **options):
        options |= {"val": val, "test": args.data / dataset / DATASETS[dataset][1], "partition": partition}
        return trials.trial_as_first_release(args.runs, f"skew {dataset} {partition} {name}", data, **options)

    # Neither pooled training nor round 0 depends on the partition.
    first = trial("default", args.partitions[0], baselines=True, baseline_clients=0)
    run, start = trial("default", partition), trial("start", "iid", rounds=0)
    cells = [dataset, partition, f"{run['algorithm']}, {len(run['rounds']) - 1}"]
    cells += map(percent, (start["test"], run["test"], first["baselines"]["pooled"]))
    cells += [percent(trial("papers", partition, **PAPERS)["test"])]
    cells += [f"{percent(run['rounds'][0]['val'])} → {percent(run['rounds'][-1]['val'])}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = trials.parser(__doc__)
    parser.add_argument("--datasets", nargs="+", default=list(DATASETS), choices=DATASETS)
    parser.add_argument("--partitions", nargs="+", default=["shards:10", "dirichlet:0.1"])
    parser.add_argument("--tune", nargs="+", metavar="SETTING")
    args = parser.parse_args()
    if not args.tune:
        print("| Data | Partition | Rounds | Round 0 | Default | Pooled | FedAvg, random head | Validation |")
    for dataset in args.datasets:
        for partition in args.partitions:
            (tune if args.tune else compare)(args, dataset, partition, *frames(args.data, dataset))


if __name__ == "__main__":
    main()
