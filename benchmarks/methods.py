"""The methods for non-IID clients, side by side, with ten clients of all-MiniLM-L6-v2.

python benchmarks/methods.py DATA_DIR guards     # robust aggregation and compression, on AG News from a random head
python benchmarks/methods.py DATA_DIR personal   # personal models, where clients differ and where they do not
python benchmarks/methods.py DATA_DIR curves     # accuracy against rounds and bytes; it draws docs/results/methods.svg
"""

from itertools import accumulate
from pathlib import Path

import trials

ATTACK = "fault=3,7:reverse=10"
GUARDS = ["", f"{ATTACK} aggregate=trimmed", "compress=topk:0.03"]
PERSONAL = [f"partition={partition} personalize=head" for partition in ("dirichlet:0.5", "iid")]
LOCAL = "algorithm=fedavg rounds=5"
CURVES = {
    "FedSGD (the default here)": "eval_every=5",
    "FedSGD, top 3%": "eval_every=5 compress=topk:0.03",
    "FedAvg": LOCAL,
    "FedAvg, random head": f"{LOCAL} head_init=random",
    "FedAvg, logits adjusted": f"{LOCAL} logit_adjust=1",
    "FedProx": "algorithm=fedprox rounds=5 mu=1",
    "SCAFFOLD": "algorithm=scaffold rounds=5",
    "FedAvgM": f"{LOCAL} server_optimizer=sgd",
    "FedAdam": f"{LOCAL} server_optimizer=adam",
    "FedYogi": f"{LOCAL} server_optimizer=yogi",
    "FedAdagrad": f"{LOCAL} server_optimizer=adagrad",
}


def guards(args):
    folder = args.data / "ag_news"
    shared = {"limit": 2000, "val": 0, "test": folder / "test_text_label.csv", "head_init": "random"}
    print("| Setting | Test accuracy in the last round | Sent by the clients |")
    for setting in args.settings or GUARDS:
        options = shared | trials.options_of(setting)
        run = trials.trial_as_first_release(args.runs, f"guards {setting}", folder / "train_text_label.csv", **options)
        sent = sum(each["bytes_up"] for each in run["rounds"])
        print(f"| {setting} | {run['test']['accuracy']:.1%} ({run['status']}) | {sent / 1e9:.2f} GB |", flush=True)


def personal(args):
    print("| Setting | Mean: shared | personal | Worst: shared | personal |")
    for setting in args.settings or PERSONAL:
        options = {"limit": 3000, "val": 0.15, "test": 0.3} | trials.options_of(setting)
        found = trials.trial_as_first_release(
            args.runs, f"personal {setting}", args.data / "sst2" / "train.tsv", **options
        )["personal"]
        scores = (found[key][model]["accuracy"] for key in ("mean", "worst") for model in ("global", "personal"))
        print(f"| {setting} | {' | '.join(f'{score:.1%}' for score in scores)} |", flush=True)


def curves(args):
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fedloom", "font.size": 9})
    figure, (by_round, by_bytes) = pyplot.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    shared = {"limit": 1000, "val": args.data / "sst2" / "dev.tsv", "test": 0, "partition": "shards:10"}
    for (name, setting), marker in zip(CURVES.items(), "osD^v<>PXph", strict=True):
        options = shared | trials.options_of(setting)
        rounds = trials.trial_as_first_release(
            args.runs, f"curves {setting}", args.data / "sst2" / "train.tsv", **options
        )["rounds"]
        sent = accumulate(each["bytes_up"] / 1e6 for each in rounds)
        points = [(e["round"], up, 100 * e["val"]["accuracy"]) for e, up in zip(rounds, sent, strict=True) if e["val"]]
        numbers, megabytes, scores = zip(*points, strict=True)
        by_round.plot(numbers, scores, marker=marker, markersize=4, label=name)
        by_bytes.plot(megabytes[1:], scores[1:], marker=marker, markersize=4)
        print(f"| {name} | {' '.join(f'{score:.1f}' for score in scores)} | {megabytes[-1]:,.0f} MB |", flush=True)
    by_round.set(xlabel="Round", ylabel="Validation accuracy (%)")
    by_round.set_xscale("symlog", linthresh=5, linscale=1.5)
    by_round.set_xticks(ticks := [0, 1, 2, 3, 4, 5, 10, 20, 30], map(str, ticks))
    by_bytes.set(xlabel="Sent by the clients (MB)", xscale="log")
    for axes in (by_round, by_bytes):
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(args.picture, metadata={"Date": None, "Creator": None})


def main():
    parser, parts = trials.parser(__doc__), {"guards": guards, "personal": personal, "curves": curves}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--settings", nargs="+", help="others, for guards or personal")
    parser.add_argument("--picture", type=Path, default=Path(__file__).parents[1] / "docs" / "results/methods.svg")
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
