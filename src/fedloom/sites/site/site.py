"""A site makes a client of its rows for a job. Of whatever goes wrong, the server learns only the kind."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel
from torch import Tensor

from fedloom import seeds
from fedloom.client.client import Client
from fedloom.client.private_client import PrivateClient
from fedloom.config import Config, conflicts, flag, validate
from fedloom.config.plan import Release
from fedloom.corpus import Form
from fedloom.data.dataset import FederatedDataset
from fedloom.data.dataset import fingerprint as rows_fingerprint
from fedloom.data.load import Rows
from fedloom.data.partition.row_keys import row_keys
from fedloom.errors import FedloomError, quoted_list
from fedloom.models import hub
from fedloom.models.build import fingerprint
from fedloom.privacy.channel import Refusal
from fedloom.privacy.dp.accountant import DEFAULT_DELTA, PrivacyAccountant, smallest_noise_multiplier
from fedloom.protocol.messages import SiteInfo
from fedloom.reporting.progress import Progress
from fedloom.runs.client_state import StateStore
from fedloom.runs.files import make_private_folder, wrap_io_errors, write_json
from fedloom.runs.journal import Journal
from fedloom.simulation.simulation import Simulation, build_simulation
from fedloom.sites.job import SHARED_OPTIONS, Job
from fedloom.sites.pki.kit import JOURNAL, Kit, read
from fedloom.sites.site.enforcer import PolicyEnforcer
from fedloom.sites.site.policy import Policy
from fedloom.sites.site.site_data import read_site_rows, split_site_rows
from fedloom.training.privacy_checks import check_separator

_JOB = "job.json"


class RunRecord(BaseModel):
    """What a run began with at this site."""

    format: Literal[1] = 1
    job: Job
    rows: str  # their digest


def read_run_record(state: Path) -> RunRecord:
    return read(RunRecord, state / _JOB, "is damaged. Restore it from a copy, or have the server start a new run")


@dataclass(frozen=True)
class SiteSession:
    """A site's part in one job."""

    job: Job
    config: Config
    simulation: Simulation
    gate: PolicyEnforcer
    start: Tensor  # the weights before any training
    state: Path


@dataclass
class Site:
    kit: Kit
    policy: Policy
    options: dict[str, Any]  # its own
    progress: Progress
    _seat: SiteSession | None = field(default=None, init=False)

    @property
    def name(self) -> str:
        return self.kit.card.name

    @cached_property
    def rows(self) -> Rows:
        """As the site's own options read them, which is what its dry run showed."""
        return read_site_rows(validate(Config, self.options))

    def _rows_for(self, config: Config, form: Form | None) -> Rows:
        """A job may ask for less than that: fewer rows, or their text alone. It never gets another column.

        Where any site has several labels in a row, all read theirs so, as the files of a simulation are read.
        """
        own, task = self.rows, config.task or self.rows.task
        if task not in (own.task, self.options.get("task", "lm")):
            raise Refusal(f"it has joined for the task {own.task}, which its own --task can change")
        form = "labels" if (form, own.form) == ("labels", "label") else None
        if (task, form, config.limit) == (own.task, None, self.options.get("limit")):
            return own
        with self._refusing("it could not read its rows as the job asks"):
            rows = read_site_rows(config.model_copy(update={"task": task}), form)
        if any(rows.columns[role] not in (None, own.columns[role]) for role in ("text", "pair", "label", "target")):
            raise Refusal("the job would read other columns than it has joined with")
        return rows

    def survey(self, job: Job) -> SiteInfo:
        config, dataset = self._deal(job)
        self._check_total(config)
        if dataset.label_names and not config.labels and not self.policy.label_names:
            raise Refusal("its policy keeps back `label_names`, so the job must declare --labels")
        labels = [] if config.labels else dataset.label_names
        versions = {name: version(name) for name in ("torch", "transformers")}
        has_pairs, gives_head_sums = dataset.corpus.pairs is not None, self.policy.gives_head_sums(config.secure)
        return SiteInfo(dataset.form, has_pairs, labels, gives_head_sums, self.policy.min_sites, versions)

    def seat(self, job: Job) -> SiteSession:
        if not self._seat or self._seat.job != job:
            self._seat = None  # so that two models are never held
            self._seat = self._sit(job)
        return self._seat

    def _sit(self, job: Job) -> SiteSession:
        config, dataset = self._deal(job)
        if dataset.form != job.form or dataset.label_names != config.labels:
            raise Refusal("its rows are not of the job's kind")
        state = self.kit.path / "state" / job.run
        self._remember(job, dataset.files[0], state)
        self.progress.say(f"Run {job.run}: {config.task} with {config.model}, among {quoted_list(job.keys)}.")
        with self._refusing("it could not load the model, which must be in its cache or in the folder of its --model"):
            if hub.cached_commit(hub.Source(config.model, config.revision)) is None:
                # A site downloads nothing. Its own commit may hold the same model, which the fingerprint shows.
                config = config.model_copy(update={"revision": None})
            simulation = build_simulation(config, dataset)
        if fingerprint(simulation.runner) != job.fingerprint:
            raise Refusal("its copy of the model is not the server's")
        examples, runner = simulation.holding(dataset.clients[self.name]), simulation.runner
        client = Client(self.name, examples, simulation.task, runner, StateStore(state))
        keys = row_keys(dataset.corpus, dataset.form) if config.dedup != "none" else []
        guard = PrivateClient(
            client, config, self.kit.keyring(), Journal(state / JOURNAL), keys, state / "counts.safetensors"
        )
        gate = PolicyEnforcer(guard, self.policy, Journal(self.kit.path / JOURNAL))
        return SiteSession(job, config, simulation, gate, runner.weights, state)

    def _deal(self, job: Job) -> tuple[Config, FederatedDataset]:
        asked, own = self._asked(job), {key: value for key, value in self.options.items() if key != "task"}
        if "split_column" in own:
            own |= {split: None for split in ("val", "test") if getattr(asked, split)}
        gaps = [entry for entry in asked.unannotated if job.form and entry.rpartition(":")[0].strip() == self.name]
        with self._refusing("the job's options do not go with its own"):
            config = validate(Config, job.options | own | {"unannotated": gaps})
        rows = self._rows_for(config, job.form)
        asked = asked.model_copy(update={"task": rows.task})
        try:
            conflicts.check(asked)
        except FedloomError as error:
            raise Refusal(f"the job's options are unsound: {str(error).rstrip('.')}") from None
        self.policy.check_job(asked, len(job.keys), is_settled=job.form is not None)
        # The sizes of the splits are sent exactly. Under seeds of its own choice, a server could test a guessed text.
        secret = (
            {"seed": seeds.derive(0, "split", bytes(self.kit.keyring().secret).hex())} if self.policy.epsilon else {}
        )
        with self._refusing("its labels or splits do not fit the job's"):
            check_separator(config, dataset := split_site_rows(config.model_copy(update=secret), rows, self.name))
        return config.model_copy(update={"task": rows.task}), dataset

    def _check_total(self, config: Config) -> None:
        """Before a run has spent anything. One Gaussian release of the run's ε stands in for all that it will make."""
        if self.policy.epsilon and config.epsilon:
            noise = smallest_noise_multiplier(
                lambda noise: [Release(noise)], config.epsilon, config.delta or DEFAULT_DELTA
            )
            account = PrivacyAccountant(Journal(self.kit.path / JOURNAL), self.policy.epsilon, self.policy.delta)
            if not account.affords(Release(noise)):
                raise Refusal(f"the run's ε would take it past its total for all runs of ε = {account.budget:g}")

    def _asked(self, job: Job) -> Config:
        if not job.options.keys() <= set(SHARED_OPTIONS):
            raise Refusal("the job holds something other than the options that a server may set")
        with self._refusing("the job's options are not valid"):
            asked = validate(Config, job.options)
        if isinstance(asked.val, str) or isinstance(asked.test, str):
            raise Refusal("the job names a file")
        for key in ("group_column", "split_column"):
            if getattr(asked, key) and key not in self.options:
                raise Refusal(f"the job has a {flag(key)}, and it has named none of its own")
        pinned = {name: member.key for name, member in self.kit.card.sites.items()}
        strangers = [name for name, key in job.keys.items() if pinned.get(name) != key]
        if strangers and (asked.secure or asked.dedup != "none"):
            raise Refusal(f"its kit.json does not pin the server's key for {quoted_list(strangers)}")
        return asked

    def _remember(self, job: Job, rows: Rows, state: Path) -> None:
        """A run goes on only with the job and the rows that it began with. Their digest never leaves."""
        record = RunRecord(job=job, rows=rows_fingerprint(rows))
        with wrap_io_errors(state):
            if not (state / _JOB).exists():
                make_private_folder(state)
                write_json(state / _JOB, record.model_dump())
        stored = read_run_record(state)
        if stored.job.model_dump() != job.model_dump():
            raise Refusal("the job is not the one that the run began with")
        if stored.rows != record.rows:
            raise Refusal("its rows have changed since the run began")

    @contextmanager
    def _refusing(self, reason: str) -> Iterator[None]:
        try:
            yield
        except FedloomError as error:
            self.progress.say(f"Error: {error}")
            raise Refusal(reason) from None
