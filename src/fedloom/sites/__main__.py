"""The job process that `join` starts."""

import os
import sys
from pathlib import Path

from fedloom.errors import FedloomError
from fedloom.processes import settings_from_parent
from fedloom.runs.files import write_json

if __name__ == "__main__":
    settings = settings_from_parent()
    outcome = Path(settings.pop("outcome"))

    from fedloom.reporting.logs import logging_to_terminal
    from fedloom.sites.site.worker import run_site

    try:
        with logging_to_terminal():
            write_json(outcome, {"run": str(run_site(**settings))})
    except FedloomError as error:
        write_json(outcome, {"error": str(error)})
    sys.stderr.flush()
    os._exit(0)  # an orderly exit of torch takes a second, and there is nothing to save
