"""Find the last round that a run can resume from."""

import logging
from dataclasses import dataclass
from typing import Any

from fedloom.errors import DamagedFileError
from fedloom.runs import checkpoints
from fedloom.runs.client_state import StateStore
from fedloom.runs.files import damaged
from fedloom.runs.folder import RunFolder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumePoint:
    """A round whose files are all intact."""

    state: dict[str, Any]
    events: int  # the lines that events.jsonl had after that round


def find_resume_point(
    folder: RunFolder, *, needs_optimizer: bool, needs_client_state: bool, keeps_model: bool
) -> ResumePoint | None:
    """Return the last round whose files are all intact, or None if the run must start from round 0.

    It writes nothing. It logs a warning if it passes over a damaged round, and raises if no round is left.
    With `keeps_model` the run has ended with an intact model, which training a round again could change.
    """
    lines = len(folder.event_lines())
    rounds = folder.saved_rounds()
    first_damage = None
    # A crash can leave one line without its checkpoint. More than one means that a checkpoint was lost.
    most_unsaved = 0 if keeps_model else 1
    if lines - 1 - most_unsaved > max(rounds, default=-1):
        first_damage = damaged(folder.weights_path(lines - 1), "the round was recorded, but has no checkpoint")
    for round in reversed(rounds):
        try:
            point = _verified(folder, round, lines, needs_optimizer, needs_client_state)
        except DamagedFileError as damage:
            first_damage = first_damage or damage
            continue
        if first_damage and keeps_model:
            break
        if first_damage:
            logger.warning("%s Going back to the checkpoint of round %d.", first_damage.finding, round)
        return point
    if first_damage is None:
        return None
    if keeps_model:
        raise first_damage.with_remedy(
            f"The run's model is intact, and is left as it is. {folder.restore_or_retrain()}"
        )
    if lines <= 1 and rounds == [0]:  # no training is lost
        logger.warning("%s Starting again from round 0.", first_damage.finding)
        return None
    raise first_damage.with_remedy(f"No earlier checkpoint can replace it. {folder.restore_or_retrain()}")


def _verified(
    folder: RunFolder, round: int, lines: int, needs_optimizer: bool, needs_client_state: bool
) -> ResumePoint:
    """Verify each file that a resume from this round would read."""
    header = checkpoints.verify(folder.weights_path(round))
    state = header["standing"]
    if lines < header["events"]:
        raise damaged(folder.events_path, f"it has {lines} of {header['events']} lines")
    if state["best_round"] != round:
        checkpoints.verify(folder.weights_path(state["best_round"]))
    if needs_optimizer:
        checkpoints.verify(folder.optimizer_path(round))
    if needs_client_state:
        for name, turns in state["turns"].items():
            client_folder = folder.client_folder(name)
            if client_folder.exists():  # a real site, or a worker on another machine, keeps the state there
                StateStore(client_folder).verify(turns)
    return ResumePoint(state, header["events"])
