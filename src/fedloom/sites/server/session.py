"""The server's sitting with its sites: it listens, waits for them, logs their comings and goings, and hands over."""

import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fedloom.config import Config
from fedloom.errors import quoted_list
from fedloom.protocol.messages import DeliverModel, Description
from fedloom.reporting.progress import Progress
from fedloom.runs.files import PRIVATE_FOLDER, wrap_io_errors
from fedloom.runs.folder import RunFolder
from fedloom.runs.journal import Journal, now
from fedloom.server.accumulators import Gather
from fedloom.server.federation import ClientGroup, Federation
from fedloom.server.roles import Roster
from fedloom.simulation.simulation import Simulation
from fedloom.sites.job import Job
from fedloom.sites.pki.kit import Kit
from fedloom.sites.server.runtime import SitesRuntime
from fedloom.sites.server.validation import ReplyValidator
from fedloom.sites.transport.flare import listening
from fedloom.sites.transport.server import Presence, RpcServer

_DEADLINE, _GRACE = 3600.0, 60.0  # seconds
_SENTENCES = {
    "connected": "{site} is connected.",
    "disconnected": "{site} is not connected: {why}.",
    "ignored": "Ignored{source}: {why}.",
    "waiting": "Waiting, since {why}.",
    "delivered": "{site} has the model of round {round}.",
}


@dataclass
class Log:
    """It keeps what happens until the run has a folder."""

    progress: Progress
    journal: Journal | None = None
    _kept: list[dict[str, Any]] = field(default_factory=list)
    _done: set[str] = field(default_factory=set)

    def tell(self, kind: str, site: str = "", why: str = "", **details: int) -> None:
        if kind == "delivered":
            self._done.add(site)
        if kind in _SENTENCES and (kind == "delivered" or site not in self._done):
            source = f" from {site}" if site else ""
            self.progress.say(_SENTENCES[kind].format(site=site, why=why, source=source, **details))
        self._kept.append({"kind": kind, "time": now(), "site": site, "why": why, **details})
        while self.journal and self._kept:
            self.journal.add(**self._kept.pop(0))

    def keep_in(self, folder: RunFolder) -> None:
        self.journal, earlier, self._kept = Journal(folder.sites_path), self._kept, []
        self.tell("started")
        for entry in earlier:
            self.journal.add(**entry)


@dataclass(frozen=True)
class ServerSession:
    runtime: SitesRuntime
    log: Log

    def wait_for(self, names: Collection[str], quorum: int, grace: float = 0) -> list[str]:
        """Those that are connected, once a quorum is. The rest have `grace` seconds more."""
        said, until = None, 0.0
        while missing := sorted(set(names).difference(self.runtime.glance())):
            if len(names) - len(missing) >= quorum and time.monotonic() >= (until := until or time.monotonic() + grace):
                break
            if missing != said:
                self.log.progress.say(f"Waiting for {quoted_list(said := missing)}.")
        return [name for name in names if name not in missing]

    def federation(self, config: Config, simulation: Simulation, roster: Roster, folder: RunFolder) -> Federation:
        """Under --dp the sites score nothing, and only the server's own files are scored."""
        nothing = {split: simulation.dataset.rows_of(split) for split in ("val", "test") if config.dp != "none"}
        members = ClientGroup(self.runtime, roster.members())
        federation = simulation.federation(members, nothing | simulation.dataset.server, folder)
        federation.may_miss, federation.fewest = self.runtime.may_miss, self.runtime.job.fewest
        return federation

    def deliver(self, conclusion: DeliverModel, names: Collection[str] = ()) -> None:
        runtime, names = self.runtime, names or self.runtime.job.keys
        receipts = Gather(lambda name: self.log.tell("delivered", name, round=conclusion.round))
        for site in runtime.board.sites.values():  # one that is slow is still worth the wait
            site.is_overdue = False
        for name, failure in runtime.exchange(dict.fromkeys(names, conclusion), receipts).items():
            self.log.progress.say(f"The final model has not reached {name}: {failure.reason}.")


@contextmanager
def open_session(kit: Kit, config: Config, job: Job, progress: Progress) -> Iterator[ServerSession]:
    board, log, spool = RpcServer(kit.card), Log(progress), kit.path / ".spool"
    for name in job.keys:  # one that has been removed since its run began never connects
        board.sites.setdefault(name, Presence())
    for sentence in kit.cautions():
        progress.say(sentence)
    with kit.held(), listening(kit, board.answer, board.hung_up):
        with wrap_io_errors(spool):
            shutil.rmtree(spool, ignore_errors=True)
            spool.mkdir(PRIVATE_FOLDER)
        progress.say(f"Listening for sites at {kit.address}.")
        grace = _GRACE if config.grace is None else config.grace
        try:
            yield ServerSession(SitesRuntime(board, job, spool, log.tell, config.deadline or _DEADLINE, grace), log)
        finally:
            shutil.rmtree(spool, ignore_errors=True)


def may_miss(config: Config, job: Job) -> int:
    sites = len(job.keys)
    return max(sites - max(config.quorum or sites // 2 + 1, job.fewest), 0)


def reply_validator(simulation: Simulation, described: Collection[Description] = ()) -> ReplyValidator:
    most_rows = max((each.rows["train"] for each in described), default=0)
    return ReplyValidator(simulation.task, simulation.runner.layout, len(simulation.dataset.label_names), most_rows)
