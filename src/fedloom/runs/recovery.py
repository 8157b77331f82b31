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

    state: dict[str, Any]  # the server state after that round
    events: int  # the lines that events.jsonl had after that round


def find_resume_point(
    folder: RunFolder, *, needs_optimizer: bool, needs_client_state: bool, keeps_model: bool
) -> ResumePoint | None:
    """Return the last round whose files are all intact, or None if the run must start from round 0.

    It writes nothing. It logs a warning if it passes over a damaged round, and raises if no round is left.
    With `keeps_model` the run has ended with an intact model, which training a round again could change.
    """
    event_count = len(folder.event_lines())
    rounds = folder.saved_rounds()
    first_damage = None
    # A crash can leave one line without its checkpoint. More than one means that a checkpoint was lost.
    max_unsaved_rounds = 0 if keeps_model else 1
    last_recorded_round = event_count - 1
    last_saved_round = max(rounds, default=-1)
    if last_recorded_round - last_saved_round > max_unsaved_rounds:
        lost_path = folder.weights_path(last_recorded_round)
        first_damage = damaged(lost_path, "the round was recorded, but has no checkpoint")

    for round in reversed(rounds):
        try:
            point = _verify_round(folder, round, event_count, needs_optimizer, needs_client_state)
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
    if event_count <= 1 and rounds == [0]:  # no training is lost
        logger.warning("%s Starting again from round 0.", first_damage.finding)
        return None
    raise first_damage.with_remedy(f"No earlier checkpoint can replace it. {folder.restore_or_retrain()}")


def _verify_round(
    folder: RunFolder, round: int, event_count: int, needs_optimizer: bool, needs_client_state: bool
) -> ResumePoint:
    """Return this round's resume point, or raise `DamagedFileError` if a file that it would read is not intact."""
    header = checkpoints.verify(folder.weights_path(round))
    state = header["standing"]
    if event_count < header["events"]:
        raise damaged(folder.events_path, f"it has {event_count} of {header['events']} lines")
    if state["best_round"] != round:
        checkpoints.verify(folder.weights_path(state["best_round"]))
    if needs_optimizer:
        checkpoints.verify(folder.optimizer_path(round))
    if needs_client_state:
        for name, participation_count in state["turns"].items():
            client_folder = folder.client_folder(name)
            if client_folder.exists():  # a real site, or a worker on another machine, keeps the state there
                StateStore(client_folder).verify(participation_count)
    return ResumePoint(state, header["events"])
