"""Start a run on real sites: agree on the task, the labels and the model, and then run the rounds of a simulation."""

import secrets
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from fedloom.algorithms.planning import check_plugins
from fedloom.config import Config, flag
from fedloom.config.client_names import find_clients
from fedloom.config.task_defaults import with_task_defaults
from fedloom.corpus import Form
from fedloom.data.dataset import FORMS, load_server_dataset
from fedloom.data.labels.tag_map import check_clients, parse_unannotated
from fedloom.data.labels.vocabulary import NAMES_IN, label_list
from fedloom.data.schema.infer_task import TASKS
from fedloom.errors import FedloomError, quoted_list
from fedloom.models.build import fingerprint
from fedloom.privacy.secagg import masks
from fedloom.protocol.base import Request
from fedloom.protocol.messages import Describe, GetSiteInfo, SiteInfo
from fedloom.reporting.progress import Progress
from fedloom.runs.config_file import with_absolute_paths
from fedloom.runs.files import wrap_io_errors, write_json
from fedloom.runs.folder import ENDED, RunFolder
from fedloom.runs.locations import Location, new_folder
from fedloom.runs.writer import check_vacant, locked
from fedloom.server.accumulators import Gather
from fedloom.server.federation import ClientGroup, Federation
from fedloom.server.roles import Roster, enrol_clients
from fedloom.simulation.inputs import Inputs, describe_reading, gather_inputs
from fedloom.simulation.simulation import build_simulation
from fedloom.sites.job import SIMULATION_OPTIONS, SITE_READ_OPTIONS, Job, shared_options
from fedloom.sites.pki.kit import Kit, read
from fedloom.sites.server.resume import resume_served
from fedloom.sites.server.session import ServerSession, may_miss, open_session, reply_validator
from fedloom.training.manifest import manifest_of
from fedloom.training.prepare import prepare_run
from fedloom.training.resume import ResumeOptions
from fedloom.training.trainer import Trainer

_LAST_RUN = "last-run.json"
_HEAD_SUMS = "Without --secure, a site sends the sums of a solved head only if it has changed its policy to allow it."
_PATIENCE = ("quorum", "deadline", "grace")  # these may change when a run goes on


class _LastRun(BaseModel):
    format: Literal[1] = 1
    run: str


def serve_run(kit: Kit, file: Location | None, out: Location | None, quiet: bool, options: Mapping[str, Any]) -> Path:
    """Start a run on the kit's sites, or resume the one that the same call left unfinished. Return its folder."""
    sources, progress = gather_inputs(None, file, options), Progress(quiet)
    config, notes = _for_sites(with_absolute_paths(sources.config, Path.cwd()), options.get("head_init") == "solved")
    asked = config.model_dump(include=sources.config.model_fields_set - set(SIMULATION_OPTIONS))
    if unfinished := _unfinished(kit, out, asked):
        frames = ResumeOptions(val=sources.objects.get("val"), test=sources.objects.get("test"))
        resume_served(RunFolder(unfinished), frames, progress)
        return unfinished
    if out is not None:
        check_vacant(RunFolder(Path(out)))
    names = _invited(kit, config)
    for sentence in notes:
        progress.say(sentence)
    job = Job(run=f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}", options=shared_options(config), keys={})
    with open_session(kit, config, job, progress) as session:
        present = session.wait_for(names, config.quorum or len(names), session.runtime.grace)
        session.runtime.job = job.model_copy(update={"keys": {name: kit.card.sites[name].key for name in present}})
        if absent := [name for name in names if name not in present]:
            progress.say(note := f"The run begins without {quoted_list(absent)}.")
            notes, session.runtime.board.notice = [*notes, note], "A run is going on among other sites."
        folder = RunFolder(Path(out) if out is not None else new_folder("sites"))
        _carry_out(session, kit, replace(sources, config=config), asked, notes, folder)
    return folder.path


def _carry_out(
    session: ServerSession, kit: Kit, sources: Inputs, asked: dict[str, Any], earlier: list[str], folder: RunFolder
) -> None:
    runtime, progress = session.runtime, session.log.progress
    findings: dict[str, SiteInfo] = _from_all(session, GetSiteInfo())
    config, form, notes = _agree(sources.config, findings)
    simulation = build_simulation(config, dataset := load_server_dataset(config, form, sources.servers()))
    has_pairs = any(each.has_pairs for each in findings.values())
    if dataset.server_files and has_pairs != (dataset.corpus.pairs is not None):
        raise FedloomError("Only the sites' rows or the server's have a second text. Give --pair to all, or to none.")
    config = config.model_copy(update={"revision": simulation.revision})
    check_clients("--unannotated", parse_unannotated(config.unannotated, config.labels), findings)

    def connect(config: Config) -> tuple[Federation, Roster]:
        """Complete the job, and have the sites describe their rows."""
        completed = {
            "options": shared_options(config),
            "fingerprint": fingerprint(simulation.runner),
            "form": form,
            "fewest": max(each.min_sites for each in findings.values()),
        }
        runtime.job = runtime.job.model_copy(update=completed)
        runtime.validator = reply_validator(simulation)
        described = _from_all(session, Describe())
        runtime.validator = reply_validator(simulation, described.values())
        runtime.may_miss = may_miss(config, runtime.job)
        roster = enrol_clients(config.model_copy(update={"exclude": []}), ClientGroup(runtime, described))
        return session.federation(config, simulation, roster, folder), roster

    run = prepare_run(config, simulation, connect)
    roster = run.roster
    notes += [sentence for rows in dataset.all_files for sentence in describe_reading(rows)]
    notes += run.notes()
    for sentence in notes:
        progress.say(sentence)

    resolved = run.resolved_config()
    manifest = manifest_of(resolved, simulation, roster)
    rows = sum(each["rows"] for each in manifest["clients"])
    theirs: dict[str, Any] = {"role": "train", "source": "the sites", "rows": rows, "skipped": {}, "fingerprint": ""}
    theirs |= config.model_dump(include={"text", "label", "target"})
    theirs["pair"] = (config.pair or "pair") if has_pairs else None
    served = {"kit": str(kit.path), "federation": kit.card.federation, "asked": asked, "job": runtime.job.model_dump()}
    served |= {key: asdict(roster)[key] for key in ("described", "counted")}
    manifest |= {"sources": [theirs, *manifest["sources"]], "served": served}
    with locked(folder) as writer:
        with wrap_io_errors(kit.path):
            write_json(kit.path / _LAST_RUN, _LastRun(run=str(folder.path.absolute())).model_dump())
        writer.create(resolved, manifest | {"given": sorted(asked), "notes": earlier + notes}, None)
        session.log.keep_in(folder)
        progress.say(f"Writing to {folder.path}.")
        Trainer(run, writer, progress, session.deliver).run()


def _for_sites(config: Config, must_solve: bool) -> tuple[Config, list[str]]:
    """The configuration without what only a simulation can do, and what to say before the sites are waited for."""
    usual = {key: field.default for key, field in Config.model_fields.items()}
    idle, own = (
        [key for key in keys if getattr(config, key) != usual[key]] for keys in (SIMULATION_OPTIONS, SITE_READ_OPTIONS)
    )
    notes = [f"These are for a simulation, and are left out: {', '.join(map(flag, idle))}."] * bool(idle)
    notes += [
        f"These are for the server's own files; each site gives `join` its own: {', '.join(map(flag, own))}."
    ] * bool(own)
    changes = {key: usual[key] for key in idle}
    if config.tune == "full" and not config.embeddings:
        changes["embeddings"] = "frozen"
        notes.append("The word embeddings are frozen, since their updates name a site's words. See --embeddings.")
    if not config.secure and config.solves_head and config.task not in ("seq2seq", "lm"):
        if must_solve or (config.head_init and config.only_solves_head):
            notes.append(f"{_HEAD_SUMS} If a site keeps them back, add --secure, or use --head-init random.")
        else:  # a simulation's config.toml says `solved` whether or not that was asked for
            notes.append(f"{_HEAD_SUMS} The head is then trained like the other layers.")
            changes["head_init"] = None
    return config.model_copy(update=changes), notes


def _invited(kit: Kit, config: Config) -> list[str]:
    check_plugins(config)
    excluded = find_clients("--exclude", config.exclude, kit.card.sites)
    names = [name for name in kit.card.sites if name not in excluded]
    if (config.quorum or 1) > len(names):
        raise FedloomError(
            f"The run needs {config.quorum or 1} of its sites, and has {len(names)}. See --quorum and --exclude."
        )
    if config.secure and min(len(names), config.quorum or len(names)) < masks.FEWEST:
        raise FedloomError(
            f"--secure hides an update among at least {masks.FEWEST} sites. Add sites, or raise --quorum."
        )
    return names


def _unfinished(kit: Kit, out: Location | None, asked: dict[str, Any]) -> Path | None:
    """The run to go on with: the one in --out, or else the kit's last, if it was started with the same options."""
    if out is None and not (kit.path / _LAST_RUN).exists():
        return None
    fault = "is damaged. Give --out the run to go on with, or a new folder"
    folder = RunFolder(Path(read(_LastRun, kit.path / _LAST_RUN, fault).run if out is None else out))
    served = (manifest := folder.manifest() if folder.manifest_path.exists() else {}).get("served")
    if not served or served["federation"] != kit.card.federation:
        return None
    changed = [
        key for key in asked | served["asked"] if asked.get(key) != served["asked"].get(key) and key not in _PATIENCE
    ]
    if out is None and (manifest["status"] in ENDED or changed):
        return None
    if changed and asked.keys() - set(_PATIENCE):
        raise FedloomError(
            f"{folder.path} holds a run with another {flag(changed[0])}. Give no options to go on with it, "
            "or give --out another folder."
        )
    with locked(folder) as writer:
        writer.update(served=served | {"kit": str(kit.path)})
        writer.write_config(folder.config().model_copy(update={key: asked[key] for key in _PATIENCE if key in asked}))
    return folder.path


def _from_all(session: ServerSession, request: Request) -> dict[str, Any]:
    answers = Gather()
    if failures := session.runtime.exchange(dict.fromkeys(session.runtime.job.keys, request), answers):
        causes = (f"{name!r} answered with {failure.reason}" for name, failure in failures.items())
        raise FedloomError(
            f"Not every site can take part: {'; '.join(causes)}. Change the options, have the site put it right, "
            "or --exclude it."
        )
    return answers.replies


def _agree(config: Config, findings: Mapping[str, SiteInfo]) -> tuple[Config, Form, list[str]]:
    """The configuration with the task's defaults and the labels, the form of the rows, and what to say of them."""
    forms: dict[str, Any] = {name: each.form for name, each in findings.items()}
    if set(forms.values()) == {"label", "labels"}:
        forms = dict.fromkeys(forms, "labels")
    kinds = {name: FORMS[form] + ", with a second text" * findings[name].has_pairs for name, form in forms.items()}
    usual = Counter(kinds.values()).most_common(1)[0][0]
    if odd := next((name for name, kind in kinds.items() if kind != usual), None):
        others = [name for name, kind in kinds.items() if kind == usual]
        raise FedloomError(
            f"The rows of {odd!r} hold {kinds[odd]}, and those of {quoted_list(others)} {usual}. Give `serve` a --task, "
            "or have the site give `join` its columns."
        )
    form, lists, notes = next(iter(forms.values())), [each.labels for each in findings.values()], []
    labels = config.labels or label_list(Counter(label for own in lists for label in own), lists)
    if form in NAMES_IN and len(labels) < (2 if form in ("label", "words") else 1):
        raise FedloomError(
            f"The sites have too few labels between them ({quoted_list(labels) or 'none'}). Give --labels."
        )
    if labels and not config.labels:
        notes.append(f"The sites agree on the labels {quoted_list(labels, 20)}.")
    keeping = [name for name, each in findings.items() if not each.gives_head_sums]
    if keeping and not config.head_init and form in NAMES_IN and config.solves_head:
        config = config.model_copy(update={"head_init": "random"})
        notes.append(
            f"The head is trained and not solved, since the policy of {quoted_list(keeping)} keeps its sums back."
        )
    for name, each in findings.items():
        unlike = [
            f"{key} {each.versions.get(key)}"
            for key in ("torch", "transformers")
            if each.versions.get(key) != version(key)
        ]
        notes += [f"{name!r} has {' and '.join(unlike)}, unlike the server, so its rounding may differ."] * bool(unlike)
    return with_task_defaults(config, TASKS[form], form, labels).model_copy(update={"labels": labels}), form, notes
