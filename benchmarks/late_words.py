"""Classify texts whose deciding words come after token 256, with the default windows and with one.

    python benchmarks/late_words.py

Each text is about 260 to 330 tokens of neutral sentences, and then one sentence of praise or complaint.
"""

import csv
import random
import tempfile
from pathlib import Path

import fedloom

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROWS = {"train": 80, "test": 40}
NEUTRAL = [
    "The order was placed on {day}.",
    "A parcel left the depot on {day}.",
    "We called the office again on {day}.",
    "The invoice is dated last {day}.",
    "Our manager is away until {day}.",
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
VERDICTS = {
    "positive": ["The service was excellent.", "We are very happy with it.", "It works wonderfully."],
    "negative": ["The service was terrible.", "We are very angry about it.", "It is completely broken."],
}


def write_rows(folder, split):
    draw = random.Random(split)
    path = folder / f"{split}.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for row in range(ROWS[split]):
            label = list(VERDICTS)[row % 2]
            sentences = [draw.choice(NEUTRAL).format(day=draw.choice(DAYS)) for _ in range(draw.randint(37, 44))]
            writer.writerow([" ".join([*sentences, draw.choice(VERDICTS[label])]), label])
    return path


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train, test = (write_rows(folder, split) for split in ROWS)
        for windows in (None, 1):
            options = {"model": MODEL, "tune": "head", "clients": 2, "val": 0, "windows": windows}
            run = fedloom.train(train, test=test, out=folder / f"run-{windows}", quiet=True, **options)
            print(f"| {windows or 'Default'} | {run.summary()['test']['accuracy']:.1%} |", flush=True)


if __name__ == "__main__":
    main()
