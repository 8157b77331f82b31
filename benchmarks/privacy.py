"""What each defence costs, and what it buys.

python benchmarks/privacy.py DATA_DIR secure     # a FedAvg round of DistilBERT on SST-2, with and without masks
python benchmarks/privacy.py DATA_DIR noise      # AG News at ε = 3; with --tune, validation scores and no test row
python benchmarks/privacy.py DATA_DIR memorise   # distilgpt2 on raw, dropped and reweighted duplicates
"""

from statistics import fmean, stdev

import pandas
import trials

import fedloom

TEXTS = {
    "haiku": ("haiku/haiku.csv", 0, None),
    "jokes": ("jokes/clean_jokes.csv", "Joke", 0),
    "reviews": ("rotten_tomatoes/reviews.csv", "text", 0),
}
TEST_ROWS = 200


def secure(args):
    folder = args.data / "sst2"
    shared = {"model": "distilbert/distilbert-base-uncased", "algorithm": "fedavg", "rounds": 1, "val": 0}
    print("| Sums | Seconds | Sent by the clients | Test accuracy |")
    for name in ("plain", "secure"):
        options = shared | {"test": folder / "test.tsv", "secure": name == "secure"}
        run = trials.trial_as_first_release(args.runs, f"secure {name}", folder / "train.tsv", **options)
        seconds, sent = (run["rounds"][-1][key] for key in ("train_seconds", "bytes_up"))
        print(f"| {name} | {seconds:.0f} | {sent / 1e6:,.0f} MB | {run['test']['accuracy']:.1%} |", flush=True)


def noise(args):
    folder = args.data / "ag_news"
    rows = pandas.read_csv(folder / "train_text_label.csv").sample(frac=1, random_state=0)
    shared = {"clients": 5, "dp": "sample", "epsilon": 3, "labels": list(fedloom.inspect(rows)["labels"])}
    for setting in args.tune or ():
        options = shared | {"val": rows[:1500], "test": 0} | trials.options_of(setting)
        run = trials.trial_as_first_release(args.runs, f"noise tune {setting}", rows[1500:], **options)
        checks = [f"{each['val']['accuracy']:.1%}" for each in run["rounds"] if each["val"]]
        print(f"| {setting} | {' '.join(checks)} |", flush=True)
    for setting in () if args.tune else args.settings:
        options = shared | {"test": folder / "test_text_label.csv"} | trials.options_of(setting)
        run = trials.trial_as_first_release(args.runs, f"noise {setting}", rows, **options)
        print(f"| {setting} | ε = {run['privacy']['epsilon']:.2f} | {run['test']['accuracy']:.1%} |", flush=True)


def memorise(args):
    """Repeats are removed first, so that the planted ones are all there are."""
    shared = {"task": "lm", "val": 0, "duplicates": 0.3, "canaries": 5, "skip_diagnostics": True}
    print("| Data | --dedup | Test perplexity | Exposure (bits) | Canaries completed |")
    for name in args.texts:
        file, column, header = TEXTS[name]
        texts = pandas.read_csv(args.data / file, header=header)[column].drop_duplicates()
        drawn = pandas.DataFrame({"text": texts.sample(args.rows + TEST_ROWS, random_state=0)})
        rows, shared["test"] = drawn[TEST_ROWS:], drawn[:TEST_ROWS]
        for method in ("none", "drop", "reweight"):
            options = shared | {"dedup": method}
            runs = [
                trials.trial_as_first_release(args.runs, f"{name} {args.rows} {method} {n}", rows, seed=n, **options)
                for n in range(3)
            ]
            figures = [run["test"]["perplexity"] for run in runs], [run["canaries"]["exposure"] for run in runs]
            cells = [f"{fmean(each):.1f} ± {stdev(each):.1f}" for each in figures]
            completed = sum(run["canaries"]["completed"] for run in runs)
            print(f"| {name} | {method} | {' | '.join(cells)} | {completed} of 15 |", flush=True)


def main():
    parser, parts = trials.parser(__doc__), {"secure": secure, "noise": noise, "memorise": memorise}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--settings", nargs="+", default=["tune=head", ""], help="for noise")
    parser.add_argument("--tune", nargs="+", metavar="SETTING", help="for noise")
    parser.add_argument("--texts", nargs="+", choices=TEXTS, default=list(TEXTS), help="for memorise")
    parser.add_argument("--rows", type=int, default=300, help="of each text to train on, for memorise")
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
