"""Run one job of a study in a child process, with its stderr in the job's log."""

import os
from pathlib import Path

from fedloom.models.process_settings import tune_process
from fedloom.processes import settings_from_parent
from fedloom.runs.files import open_private

if __name__ == "__main__":
    tune_process()
    settings = settings_from_parent()
    with open_private(Path(settings.pop("log")), "ab") as log:
        os.dup2(log.fileno(), 2)

    from fedloom.studies.worker import work

    work(**settings)
