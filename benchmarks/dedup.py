"""Time `fedloom dedup`, from CSV files to the written counts, and report the bytes that the relay carries.

    python benchmarks/dedup.py [--peer COMMAND] [--rows N] [--only pair ten rows parties]

pair     two parties of --rows rows, taking turns with the peer if there is one
ten      ten such parties
rows     ten parties, from 1/256 to a quarter of --rows
parties  2 to 50 parties, of 1/32 of --rows

30% of each party's rows are in one other party's file too. Every count is checked against a plain one.
COMMAND is run with `--rows N`, finds the intersection of such a pair, and prints as its last line a JSON object with
`seconds` and `cpu_seconds`. Neither side's seconds cover the start of its first interpreter; `whole` is ours with it.
For more parties the peer is timed on one pair, and that is multiplied by the number of pairs.
"""

import argparse
import json
import math
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from fedloom.studies.psi_benchmark import write_parties

PARTS = ["pair", "ten", "rows", "parties"]


def ours(parties, rows):
    with tempfile.TemporaryDirectory() as folder:
        files, numbers = write_parties(Path(folder), parties, rows)
        command = [sys.executable, "-m", "fedloom", "dedup", *files, "--out", Path(folder, "out"), "--json", "--quiet"]
        before, start = os.times(), time.perf_counter()
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        whole, after = time.perf_counter() - start, os.times()
    found = json.loads(printed)
    if [party["counts"] for party in found["parties"]] != np.bincount(numbers.ravel())[numbers].tolist():
        sys.exit(f"The counts of {parties} parties of {rows:,} rows are wrong.")
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    print(
        f"fedloom {parties:2} parties of {rows:9,} rows: {found['seconds']:7.2f} s, whole {whole:7.2f} s, "
        f"{cpu:7.2f} s of CPU, {found['bytes'] / 1e6:8,.1f} MB",
        flush=True,
    )
    return found["seconds"]


def theirs(command, rows):
    done = subprocess.run([*shlex.split(command), "--rows", str(rows)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"The peer failed: {done.stderr}")
    found = json.loads(done.stdout.splitlines()[-1])
    print(
        f"peer     2 parties of {rows:9,} rows: {found['seconds']:7.2f} s, {found['cpu_seconds']:7.2f} s of CPU",
        flush=True,
    )
    return found["seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", metavar="COMMAND")
    parser.add_argument("--rows", type=int, default=2**19)
    parser.add_argument("--repeats", type=int, default=3, help="of the pair")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    args = parser.parse_args()
    if "pair" in args.only:
        times = [(ours(2, args.rows), args.peer and theirs(args.peer, args.rows)) for _ in range(args.repeats)]
        if args.peer:
            own, peer = map(statistics.median, zip(*times, strict=True))
            print(f"By the medians, fedloom is {peer / own:.2f} times as fast as the peer.", flush=True)
    sizes = {
        "ten": [(10, args.rows)],
        "rows": [(10, args.rows // share) for share in (256, 64, 16, 4)],
        "parties": [(parties, args.rows // 32) for parties in (2, 5, 10, 20, 50)],
    }
    for part in args.only:
        for parties, rows in sizes.get(part, ()):
            own, pairs = ours(parties, max(rows, 1)), math.comb(parties, 2)
            if args.peer:
                whole = pairs * theirs(args.peer, max(rows, 1))
                print(
                    f"At that pace {pairs} pairs take the peer {whole:.1f} s: {whole / own:.2f} times ours.", flush=True
                )


if __name__ == "__main__":
    main()
