"""Train t5-small on targets of very different lengths, and count the blank and the looping summaries.

    python benchmarks/summaries.py DATA_DIR

Half of the rows are mails with their subjects (AESLC). The others are abstracts (SciTLDR), each with its one-sentence
summary or, for every fourth, with its own last two thirds. A summary loops if it has four words in a row three times.
Both releases train the same weights, so fedloom 0.1's model is forked from the new run, at the lowest validation loss.
"""

import json
import random
from collections import Counter

import trials

import fedloom
from fedloom.tasks.seq2seq import rouge

ROWS = {"train": 200, "test": 60}
RUN = {"model": "google-t5/t5-small", "clients": 5, "max_length": 128, "max_new_tokens": 64, "test": 0, "threads": 1}


def mixed_rows(folder, split):
    draw = random.Random(0)
    half = ROWS[split] // 2
    mails = draw.sample((folder / "aeslc" / f"{split}.jsonl").read_text().splitlines(), half)
    papers = draw.sample((folder / "scitldr" / f"{split}.jsonl").read_text().splitlines(), half)
    rows = [{"source": mail["body"], "target": mail["subject"]} for mail in map(json.loads, mails)]
    for number, paper in enumerate(map(json.loads, papers)):
        sentences = [sentence.strip() for sentence in paper["source"]]
        target = paper["target"][0]
        if number % 4 == 0:
            target = " ".join(sentences[len(sentences) // 3 :])
        rows.append({"source": " ".join(sentences), "target": target})
    return rows


def loops(text):
    words = text.lower().split()
    counts = Counter(tuple(words[start : start + 4]) for start in range(len(words) - 3))
    return max(counts.values(), default=0) >= 3


def score(title, run, rows):
    outputs = [each["output"] for each in run.predict([row["source"] for row in rows])]
    rouge1 = rouge([row["target"] for row in rows], outputs)["rouge1"]
    error = rouge1.std(ddof=1) / len(rows) ** 0.5
    counts = f"{outputs.count('')} blank and {sum(map(loops, outputs))} looping of {len(rows)}"
    print(f"{title}: ROUGE-1 {100 * rouge1.mean():.1f} ± {100 * error:.1f}, {counts}", flush=True)


def main():
    args = trials.parser(__doc__).parse_args()
    args.runs.mkdir(parents=True, exist_ok=True)
    data = args.runs / "summaries.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in mixed_rows(args.data, "train")))
    test_rows = mixed_rows(args.data, "test")

    def trained(name, **options):
        out = args.runs / f"summaries-{name}"
        if not out.exists():
            fedloom.train(data, out=out, **RUN | options)
        return fedloom.Run(out)

    run = trained("new", rounds=2, batch_size=12)
    summary = run.summary()
    score(f"The defaults (round {summary['best_round']}, {summary['decoding']})", run, test_rows)
    by_loss = min(summary["rounds"], key=lambda record: record["val"]["loss"])["round"]
    old = {"defaults": "0.1", "rounds": 0, "val": 0}
    score(f"0.1 (round {by_loss})", trained("old", fork=run.path, fork_round=by_loss, **old), test_rows)
    score("Untrained", trained("untrained", **old), test_rows)


if __name__ == "__main__":
    main()
