"""The entry point of a worker that `--workers` starts."""

import os

from fedloom.models.process_settings import tune_process
from fedloom.processes import settings_from_parent

if __name__ == "__main__":
    tune_process()
    settings = settings_from_parent()

    from fedloom.reporting.logs import logging_to_terminal
    from fedloom.training.workers.worker import work_for_parent

    with logging_to_terminal():
        work_for_parent(**settings)
    os._exit(0)  # an orderly exit of torch takes a second, and there is nothing to save
