"""Run the demo."""

from typing import Any

from fedloom.api.run import Run
from fedloom.api.train import train
from fedloom.config.candidates import MINILM
from fedloom.simulation.demo_data import write_demo_data

_FEDERATION: dict[str, Any] = {"clients": 5, "partition": "dirichlet:0.5", "fault": "3:labels"}
_QUICK: dict[str, Any] = {"model": MINILM, "rounds": 2, "max_length": 32, "windows": 1, "tune": "last:3"}


def run_demo(out: str | None, quiet: bool) -> Run:
    """Train a small classifier across five non-IID clients, one of which has wrong labels. The data needs no download.

    Args:
        out: A new folder for the run, or None for one that fedloom names.
        quiet: Print no progress.

    Returns:
        The run, once it has ended.
    """
    return train(write_demo_data(), out=out, quiet=quiet, **_FEDERATION, **_QUICK)
