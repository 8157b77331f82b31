"""Time the load of a cached model, with the usual hub and with the hub's address at a closed loopback port.

python benchmarks/loading.py [--model NAME] [--repeats N]
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys

# Each load is a new process, since the hub's client reads its address when it is imported.
LOAD = """
import sys, time
from fedloom.models.load import Head, load_model, load_tokenizer
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel  # slow, so not timed
started = time.perf_counter()
load_tokenizer(sys.argv[1], None)
load_model(sys.argv[1], Head("sequence", ("no", "yes")))
print(time.perf_counter() - started)
"""


def seconds_to_load(model: str, variables: dict[str, str]) -> float:
    environment = os.environ | {"HF_HUB_OFFLINE": "0"} | variables
    done = subprocess.run([sys.executable, "-c", LOAD, model], env=environment, stdout=subprocess.PIPE, check=True)
    return float(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    seconds_to_load(args.model, {})  # fills the cache
    usual = []
    closed = []
    with socket.socket() as port:  # bound and never listening, so it refuses every connection
        port.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{port.getsockname()[1]}"
        for _ in range(args.repeats):
            usual.append(seconds_to_load(args.model, {}))
            closed.append(seconds_to_load(args.model, {"HF_ENDPOINT": endpoint}))
    for title, times in (("Usual hub", usual), ("Closed port", closed)):
        print(f"{title}: median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f} s")
    print(f"Difference: {statistics.median(closed) - statistics.median(usual):+.2f} s")


if __name__ == "__main__":
    main()
