"""A site's job process: it answers the server's orders until it is handed the final model."""

import contextlib
import time
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from fedloom.privacy.channel import Refusal
from fedloom.protocol import serialization
from fedloom.protocol.base import NotFinite, Reply
from fedloom.protocol.messages import Ack, Declined, DeliverModel, GetSiteInfo, Mask, Train
from fedloom.reporting.logs import log_error
from fedloom.reporting.progress import Progress
from fedloom.runs.files import atomic_write, wrap_io_errors
from fedloom.runs.folder import RunFolder
from fedloom.runs.writer import check_vacant
from fedloom.runtimes.local import failure_of
from fedloom.simulation.inputs import describe_reading
from fedloom.sites.job import Job
from fedloom.sites.pki.kit import POLICY, open_kit
from fedloom.sites.site.enforcer import check_request
from fedloom.sites.site.policy import read_policy
from fedloom.sites.site.report import write_report
from fedloom.sites.site.site import Site, read_run_record
from fedloom.sites.transport.client import RpcClient, Withdrawn
from fedloom.sites.transport.flare import Header, connect, probe_tls

_CONCLUSION = "conclusion.safetensors"  # it lies in a run's state until the report is written


def run_site(kit: str, options: dict[str, Any], out: str | None, alone: bool, quiet: bool, is_restart: bool) -> Path:
    own, progress = open_kit(kit, is_server=False), Progress(quiet)
    site = Site(own, read_policy(own.path / POLICY), options, progress)
    for sentence in describe_reading(site.rows) * (not is_restart):
        progress.say(sentence)
    for conclusion in sorted(own.path.glob(f"state/*/{_CONCLUSION}")):
        progress.say(f"The report on the run {conclusion.parent.name} was not finished.")
        try:
            return _report(site, conclusion, out, alone)
        except Refusal as why:
            progress.say(f"It cannot be finished now, since {why}.")
    if out:
        check_vacant(RunFolder(Path(out)))
    said = None
    while why_not := probe_tls(own):
        if why_not != said:
            progress.say(f"Waiting for the server at {own.address} ({why_not}).")
        said = why_not
        time.sleep(0.5)
    with connect(own) as call:
        line = RpcClient(own, call, progress.say)
        while not (concluded := _carry_out(site, line, line.next_order())):
            pass
    return _report(site, concluded, out, alone)


def _carry_out(site: Site, line: RpcClient, order: Header) -> Path | None:
    """Return the file of the conclusion, if that is what the order was."""
    run, concluded = "", None
    with line.working(), contextlib.suppress(Withdrawn):
        reply: Reply
        try:
            run = (job := _job(order)).run
            request = line.request_of(order)
            check_request(site.policy, request)
            match request:
                case GetSiteInfo():
                    reply = site.survey(job)
                case DeliverModel():
                    concluded, reply = _keep(request, site.seat(job).state), Ack()
                case _:
                    reply = site.seat(job).gate.answer(request)
            if isinstance(trained := request.request if isinstance(request, Mask) else request, Train):
                site.progress.say(f"Trained in round {trained.round} of {trained.plan.rounds}.")
        except Withdrawn:
            raise
        except (Refusal, NotFinite) as error:
            site.progress.say(f"Declined a request, since {error}.")
            failure = failure_of(error)
            reply = Declined(cast(Any, failure.code.value), failure.reason)
        except Exception as error:
            log_error(error)  # its text may quote a row or a path, so it stays at the site
            reply = Declined("error", "an error, which the site's administrator can read")
        line.send(order, run, reply, is_patient=not concluded)
    return concluded


def _job(order: Header) -> Job:
    try:
        return Job.model_validate(order.get("job"))
    except ValidationError:
        raise Refusal("the job holds something other than settings") from None


def _keep(request: DeliverModel, state: Path) -> Path:
    with wrap_io_errors(state), atomic_write(state / _CONCLUSION) as partial:
        partial.write_bytes(serialization.to_bytes(request))
    return state / _CONCLUSION


def _report(site: Site, conclusion: Path, out: str | None, alone: bool) -> Path:
    seat = site.seat(read_run_record(conclusion.parent).job)
    request = serialization.from_bytes(conclusion.read_bytes())
    folder = RunFolder(Path(out) if out else site.kit.path / "runs" / f"{seat.job.run}-round-{request.round}")
    write_report(site, seat, request, folder, alone)
    conclusion.unlink()
    return folder.path
