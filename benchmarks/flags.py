"""How often planted faults are flagged, and how often sound clients are, on 1,000 rows of AG News and ten clients.

    python benchmarks/flags.py DATA_DIR

Each fault of a case goes to two clients of its own, drawn by the seed.
"""

from collections import Counter
from itertools import product

import trials

from fedloom import seeds

SKEW = "dirichlet:0.1"
CASES = ["labels+text", "scale+drop", "reverse", SKEW]


def outcomes(args, algorithm, case, seed):
    """For each client: its fault, and whether it was flagged."""
    names = [f"client-{number + 1:02}" for number in seeds.generator(seed, "planted").permutation(10)]
    planted = {} if case == SKEW else dict(zip(names, (f for f in case.split("+") for _ in range(2)), strict=False))
    options = {"fault": [f"{name}:{fault}" for name, fault in planted.items()]} if planted else {"partition": SKEW}
    options |= {"limit": 1000, "algorithm": algorithm, "seed": seed}
    data = args.data / "ag_news" / "train_text_label.csv"
    run = trials.trial_as_first_release(args.runs, f"flags {algorithm} {case} {seed}", data, **options)
    # Skew makes clients different, and rightly so. With no skew, a flag of either kind counts.
    kinds = ("harmful", "different") if planted else ("harmful",)
    return [
        (planted.get(each["name"], "none"), any(flag["kind"] in kinds for flag in each["flags"]))
        for each in run["clients"]
    ]


def main():
    parser = trials.parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    parser.add_argument("--algorithms", nargs="+", default=["fedavg", "fedsgd"])
    parser.add_argument("--cases", nargs="+", default=CASES)
    args = parser.parse_args()
    counts = {case: Counter() for case in product(args.algorithms, args.cases)}
    for seed, case in product(args.seeds, counts):
        counts[case].update(outcomes(args, *case, seed))
    print("| Algorithm | Case | Fault | Clients flagged |")
    for (algorithm, case), found in counts.items():
        for fault in sorted({fault for fault, _ in found}):
            flagged, missed = found[fault, True], found[fault, False]
            print(f"| {algorithm} | {case} | {fault} | {flagged} of {flagged + missed} |")


if __name__ == "__main__":
    main()
