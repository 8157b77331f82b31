"""Run the demo."""

from fedloom.api.run import Run
from fedloom.api.train import train
from fedloom.simulation.demo_data import write_demo_data


def run_demo(out: str | None, quiet: bool) -> Run:
    """Train a small classifier across five simulated clients, on data that needs no download.

    Args:
        out: A new folder for the run, or None for one that fedloom names.
        quiet: Print no progress.

    Returns:
        The run, once it has ended.
    """
    return train(write_demo_data(), out=out, quiet=quiet, clients=5, rounds=2, max_length=32)
