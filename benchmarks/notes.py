"""Measure how many of the entity words that a tagger finds in single sentences it finds when they are one note.

    python benchmarks/notes.py DATA_DIR bc5cdr templates unpunctuated --setting tune=head

Each case trains all-MiniLM-L6-v2 on sentences, and prints a row of the table in docs/results/long-texts.md. The note is
the test sentences joined by spaces. It is read once as one line, and once wrapped at 80 columns.
"""

import random
import shutil
import textwrap

import numpy as np
import trials

import fedloom

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BC5CDR_SENTENCES = {"train": 400, "test": 300}
TEMPLATE_SENTENCES = 300

FIRST_NAMES = "Ada Emmy Alan Grace Rosalind Niels Marie Kofi Amara Priya Chen Mateo Ingrid Tariq Yuki Olga Liam Zanele"
LAST_NAMES = "Lovelace Noether Turing Hopper Franklin Bohr Okafor Raman Kowalski Nakamura Haddad Silva Lindqvist Mbeki"
TOWNS = "Oslo,Lima,Leeds,Ouagadougou,Kyoto,Porto,Tartu,Nairobi,Dunedin,Graz,Bergen,Quito,Accra,Cape Town,San Diego"
TEMPLATES = [
    "PER lives in LOC",
    "We met PER near LOC",
    "The nurse called PER on Monday",
    "PER moved to LOC last year",
    "The clinic in LOC referred PER",
    "Yesterday PER and PER drove to LOC",
    "The letter was signed by PER",
    "Nothing else was reported",
    "A bus runs from LOC to LOC",
    "PER was admitted with a fever",
]


def template_sentence(draw):
    """A list of (word, tag), with no full stop."""
    sentence = []
    for slot in draw.choice(TEMPLATES).split():
        if slot == "PER":
            words = [draw.choice(FIRST_NAMES.split()), draw.choice(LAST_NAMES.split())][: draw.choice([1, 2, 2])]
        elif slot == "LOC":
            words = draw.choice(TOWNS.split(",")).split()
        else:
            sentence.append((slot, "O"))
            continue
        sentence.append((words[0], f"B-{slot}"))
        sentence += [(word, f"I-{slot}") for word in words[1:]]
    return sentence


def sentences_of(data, case, split):
    if case == "bc5cdr":
        blocks = (data / "bc5cdr" / f"{split}.conll").read_text(encoding="utf-8").strip().split("\n\n")
        return [[line.split("\t") for line in block.split("\n")] for block in blocks[: BC5CDR_SENTENCES[split]]]
    draw = random.Random(split)
    end = [(".", "O")] if case == "templates" else []
    return [template_sentence(draw) + end for _ in range(TEMPLATE_SENTENCES)]


def write_conll(path, sentences, per_row):
    rows = []
    for start in range(0, len(sentences), per_row):
        rows.append("".join(f"{word}\t{tag}\n" for each in sentences[start : start + per_row] for word, tag in each))
    path.write_text("\n".join(rows), encoding="utf-8")
    return path


def in_spans(run, texts):
    """Whether each character of the texts, joined by spaces, is in a span."""
    parts = []
    for prediction in run.predict(texts):
        is_found = np.zeros(len(prediction["text"]) + 1, bool)
        for span in prediction["spans"]:
            is_found[span["start"] : span["end"]] = True
        parts.append(is_found)
    return np.concatenate(parts)


def measure(arguments, case):
    folder = arguments.runs / "notes"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    sentences = {split: sentences_of(arguments.data, case, split) for split in ("train", "test")}
    train, test = (write_conll(folder / f"{split}.conll", sentences[split], arguments.per_row) for split in sentences)
    options = {"model": MODEL, "clients": 2} | trials.options_of(arguments.setting)
    run = fedloom.train(train, test=test, out=folder / "run", quiet=True, **options)

    words = [word for sentence in sentences["test"] for word in sentence]
    starts = np.cumsum([0] + [len(word) + 1 for word, _ in words[:-1]])
    entity_starts = starts[[tag != "O" for _, tag in words]]
    texts = [" ".join(word for word, _ in sentence) for sentence in sentences["test"]]
    note = " ".join(texts)
    wrapped = textwrap.fill(note, 80, break_long_words=False, break_on_hyphens=False)
    assert len(wrapped) == len(note)

    alone = in_spans(run, texts)[entity_starts]
    cells = [case, arguments.setting, f"{run.summary()['test']['f1']:.1%}", f"{alone.sum()} of {len(alone)}"]
    for text in (note, wrapped):
        kept = alone & in_spans(run, [text])[entity_starts]
        cells.append(f"{kept.sum() / alone.sum():.1%}")
    return cells


def main():
    parser = trials.parser(__doc__)
    parser.add_argument("cases", nargs="+", choices=["bc5cdr", "templates", "unpunctuated"])
    parser.add_argument("--setting", default="", help="options of the run, such as 'tune=head defaults=0.1'")
    parser.add_argument("--per-row", type=int, default=1, help="sentences in each row of the training and test files")
    arguments = parser.parse_args()
    print("| Data | Setting | Test F1 | Words found by sentence | Of those, in one note | Wrapped |")
    for case in arguments.cases:
        print(f"| {' | '.join(measure(arguments, case))} |", flush=True)


if __name__ == "__main__":
    main()
