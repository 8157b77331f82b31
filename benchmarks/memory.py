"""Measure the peak resident memory of fedloom with many labels, many predictions and one huge field.

    python benchmarks/memory.py [labels] [predict] [field]

Each command is a process of its own. The models are tiny and made on the spot, so the figures show what the data costs
above the imports. The exit status is 1 if a target is missed.
"""

import argparse
import csv
import multiprocessing
import random
import sys
import tempfile
from pathlib import Path

from reading import WORDS, measure

FIELD = 30_000_000  # bytes
RUN = ["--rounds", "2", "--threads", "1", "--device", "cpu", "--precision", "fp32", "--kernel", "blas", "--quiet"]


def make_models(folder):
    """Save a BERT with a WordPiece tokenizer, and a GPT-2 with a BPE one, each of two narrow layers."""
    import tokenizers
    import transformers

    transformers.logging.disable_progress_bar()
    texts = [text for text, _ in rows_of(2000, 500)]
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 1000}
    wordpiece = tokenizers.BertWordPieceTokenizer()
    wordpiece.train_from_iterator(texts, vocab_size=1000, show_progress=False)
    transformers.BertTokenizer(wordpiece.get_vocab()).save_pretrained(folder / "bert")
    transformers.BertModel(transformers.BertConfig(**shape, intermediate_size=64)).save_pretrained(folder / "bert")
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, vocab_size=1000, special_tokens=["<end>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder / "gpt2")
    settings = transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(settings).save_pretrained(folder / "gpt2")


def rows_of(count, labels):
    """Yield rows of 5 to 15 words, their label's number and their own, so that no two are alike."""
    draw = random.Random(0)
    for row in range(count):
        words = draw.choices(WORDS, k=draw.randint(5, 15))
        yield f"{' '.join(words)} {row % labels} {row}", f"code{row % labels}"


def write(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        writer.writerows(rows)
    return path


def peak_of(title, *arguments):
    cpu, _, peak = measure(*arguments)
    print(f"{title:60} {peak:6,.0f} MB {cpu:6.0f} s of CPU", flush=True)
    return peak


def many_labels(folder):
    """5,000 labels with 10 clients, in under 1.5 GB."""
    data = write(folder / "labels.csv", rows_of(50_000, 5000))
    run = folder / "labels"
    train = ["train", data, "--model", folder / "bert", "--clients", "10", "--out", run, *RUN]
    peaks = [peak_of("train: 5,000 labels, 10 clients, 50,000 rows", *train)]
    print(f"Its results.json has {(run / 'results.json').stat().st_size / 1e6:.1f} MB.")
    peaks.append(peak_of("evaluate: those 50,000 rows", "evaluate", run, data, "--quiet"))
    return max(peaks) < 1500


def many_predictions(folder):
    """Ten times the rows, in the same memory within 20%."""
    data = write(folder / "predict.csv", rows_of(5000, 500))
    run = folder / "predict"
    measure("train", data, "--model", folder / "bert", "--out", run, *RUN)
    peaks = []
    for count in (20_000, 200_000):
        write(data, rows_of(count, 500))
        predict = ["predict", run, "--file", data, "--out", folder / f"{count}.csv"]
        peaks.append(peak_of(f"predict --out: 500 labels, {count:,} rows", *predict))
    return peaks[1] < 1.2 * peaks[0]


def huge_field(folder):
    """One field of 30 MB among 200 short rows, in under 1 GB."""
    prose = " ".join(random.Random(0).choices(WORDS, k=200_000))
    peaks = []
    for name, sample in {"words": prose, "one word": prose.replace(" ", "")}.items():
        field = (sample * (FIELD // len(sample) + 1))[:FIELD]
        data = write(folder / "field.csv", [*rows_of(200, 4), (field, "code0")])
        run = folder / name
        bert = ["--model", folder / "bert"]
        commands = {
            "train": ["train", data, *bert, "--out", run, *RUN],
            "predict --out": ["predict", run, "--file", data, "--out", folder / f"{name}.csv"],
            "inspect": ["inspect", data, *bert],
            "inspect --task lm": ["inspect", data, "--task", "lm", "--text", "text", "--model", folder / "gpt2"],
        }
        peaks += [peak_of(f"{title}: a field of 30 MB, {name}", *command) for title, command in commands.items()]
    return max(peaks) < 1000


def main():
    cases = {"labels": many_labels, "predict": many_predictions, "field": huge_field}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(cases))
    names = parser.parse_args().cases
    if not set(names) <= set(cases):
        parser.error(f"the cases are {', '.join(cases)}")
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak starts from its parent's size, so this process must not import torch.
        maker = multiprocessing.Process(target=make_models, args=[Path(folder)])
        maker.start()
        maker.join()
        missed = [name for name in names if not cases[name](Path(folder))]
    if missed:
        sys.exit("\n".join(f"Missed: {cases[name].__doc__}" for name in missed))


if __name__ == "__main__":
    main()
