"""The worker process that `join` starts. It writes its run's folder, or its error, to a file for the supervisor."""

import os
import sys
from pathlib import Path

from fedloom.errors import FedloomError
from fedloom.models.process_settings import tune_process
from fedloom.processes import settings_from_parent
from fedloom.runs.files import write_json

if __name__ == "__main__":
    tune_process()
    settings = settings_from_parent()
    outcome_path = Path(settings.pop("outcome"))

    from fedloom.reporting.logs import logging_to_terminal
    from fedloom.sites.site.worker import run_site

    try:
        with logging_to_terminal():
            run_path = run_site(**settings)
            write_json(outcome_path, {"run": str(run_path)})
    except FedloomError as error:
        write_json(outcome_path, {"error": str(error)})
    sys.stderr.flush()
    os._exit(0)  # an orderly exit of torch takes a second, and there is nothing to save
