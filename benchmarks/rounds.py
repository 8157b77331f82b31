"""Time a warm FedAvg round of fedloom beside peers and the machine's matrix-product peak.

    python benchmarks/rounds.py sst2/train.tsv --peer "flower=./peers flower" --peer "pfl=./peers pfl"

Every client trains in every round: one epoch in batches of 64, AdamW, all of DistilBERT in fp32, no evaluation.
Client k holds the k-th run of rows in the file. Run this on an idle machine, and compare only within one run.

A peer's command is called with `--clients K --rows N --batch-size B --rounds R`. The last line that it prints must be
JSON whose `round_seconds` lists each round's time.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import transformers

from fedloom.config import ReadOptions
from fedloom.data.load import read_rows

MODEL = "distilbert/distilbert-base-uncased"
BATCH_SIZE = 64
WORKLOAD = (
    "--algorithm fedavg --partition blocks --epochs 1 --tune full --embeddings trained --head-init random "
    "--precision fp32 --val 0 --test 0"
)


def last_json(command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{shlex.join(done.args)} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def run_fedloom(data, clients, rows, rounds, *more):
    """Each round's seconds, and the peak memory in MB."""
    with tempfile.TemporaryDirectory() as out:
        sizes = ["--clients", clients, "--limit", clients * rows, "--batch-size", BATCH_SIZE, "--rounds", rounds]
        command = [sys.executable, "-m", "fedloom", "train", data, "--model", MODEL, "--device", "cpu", "--lr", 1e-5]
        run = last_json([*command, *WORKLOAD.split(), *sizes, *more, "--out", out, "--json"])
    return [record["train_seconds"] for record in run["rounds"][1:]], run["peak_memory_mb"]


def run_peer(command, clients, rows, rounds):
    sizes = ["--clients", clients, "--rows", rows, "--batch-size", BATCH_SIZE, "--rounds", rounds]
    return last_json([*shlex.split(command), *sizes])["round_seconds"]


def peak_flops():
    """The best rate of a large fp32 product, from either of PyTorch's libraries."""
    matrix, least = torch.randn(2048, 2048), float("inf")
    operands = [matrix, matrix.to_mkldnn()] if torch.backends.mkldnn.is_available() else [matrix]
    for operand in operands * 10:
        start = time.perf_counter()
        torch.nn.functional.linear(operand, operand)
        least = min(least, time.perf_counter() - start)
    return 2 * 2048**3 / least


def round_flops(data, rows):
    """The operations in the linear layers of one round on the fast path, forward and backward."""
    settings, texts = transformers.AutoConfig.from_pretrained(MODEL), read_rows(data, ReadOptions(), limit=rows).texts
    tokens = sum(map(len, transformers.AutoTokenizer.from_pretrained(MODEL)(texts)["input_ids"]))
    keys_and_values = 2 * settings.dim**2
    rest = 2 * settings.dim**2 + 2 * settings.dim * settings.hidden_dim  # in the last layer, for first tokens only
    weights_used = tokens * (settings.n_layers * (keys_and_values + rest) - rest) + rows * (rest + settings.dim**2)
    return 6 * weights_used


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="SST-2's training file")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--also", action="append", default=[], help="flags to time too, as in --also=--reference")
    parser.add_argument("--sizes", default="10x40,20x5", help="clients x rows, for speed")
    parser.add_argument("--memory", default="10,100", help="numbers of clients of 5 rows, for peak memory")
    parser.add_argument("--rounds", type=int, default=3, help="the first is cold, and the others' median counts")
    args = parser.parse_args()

    peak = peak_flops()
    print(f"Matrix-product peak: {peak / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads", flush=True)
    ways = [[], *map(shlex.split, args.also)]
    for size in filter(None, args.sizes.split(",")):
        clients, rows = map(int, size.split("x"))
        times = {
            " ".join(["fedloom", *way]): run_fedloom(args.data, clients, rows, args.rounds, *way)[0] for way in ways
        }
        for name, _, command in (peer.partition("=") for peer in args.peer):
            times[name] = run_peer(command, clients, rows, args.rounds)
        warm = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
        flops = round_flops(args.data, clients * rows)
        print(f"\n{clients} clients x {rows} rows: {flops / 1e12:.2f} TFLOP")
        for name, seconds in times.items():
            each, ratio = " ".join(f"{value:.1f}" for value in seconds), warm[name] / warm["fedloom"]
            share = f"{flops / warm[name] / peak:.0%} of the peak"
            print(f"  {name:20} {warm[name]:6.1f} s  {ratio:5.2f}x  {share}  (rounds: {each})", flush=True)
    for clients in map(int, filter(None, args.memory.split(","))):
        print(f"Peak memory, {clients} clients x 5 rows: {run_fedloom(args.data, clients, 5, 2)[1]:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
