"""Build a client from a site's rows for a job. If anything goes wrong, the server learns only the kind of problem."""

from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import Tensor

from fedloom import seeds
from fedloom.client.client import Client
from fedloom.client.private_client import PrivateClient
from fedloom.config import Config, validate
from fedloom.config.candidates import READS_ANY_SCRIPT
from fedloom.corpus import Form
from fedloom.data.dataset import FederatedDataset
from fedloom.data.load import Rows
from fedloom.data.partition.row_keys import row_keys
from fedloom.errors import quoted_list
from fedloom.models import hub
from fedloom.models.digests import describe_difference, digest_for_copies
from fedloom.privacy.channel import Refusal
from fedloom.protocol.messages import SiteInfo
from fedloom.reporting.progress import Progress
from fedloom.runs.client_state import StateStore
from fedloom.runs.journal import Journal
from fedloom.simulation.readability import UnreadableTextError
from fedloom.simulation.simulation import Simulation, build_simulation
from fedloom.sites.job import Job
from fedloom.sites.pki.kit import JOURNAL, STATE, Kit
from fedloom.sites.site import job_checks
from fedloom.sites.site.enforcer import PolicyEnforcer
from fedloom.sites.site.job_checks import refuse_on_error
from fedloom.sites.site.model_copy import ModelCopy
from fedloom.sites.site.policy import Policy
from fedloom.sites.site.site_data import read_site_rows, split_site_rows
from fedloom.training.privacy_checks import check_separator

_DUPLICATE_COUNTS = "counts.safetensors"


@dataclass(frozen=True)
class SiteSession:
    """A site's model, data and client for one job."""

    job: Job
    config: Config
    simulation: Simulation
    enforcer: PolicyEnforcer
    initial_weights: Tensor
    state_folder: Path
    model_copy: ModelCopy  # for low-rank rounds


@dataclass
class Site:
    """A site that has joined a federation. It checks each job, and keeps a session for the current one."""

    kit: Kit
    policy: Policy
    options: dict[str, Any]  # those that the site gave `join`
    progress: Progress
    _session: SiteSession | None = field(default=None, init=False)

    @property
    def name(self) -> str:
        """The site's name in the federation."""
        return self.kit.info.name

    @cached_property
    def rows(self) -> Rows:
        """The rows as the site's own options read them, which is what its dry run showed."""
        return read_site_rows(validate(Config, self.options), self.name)

    def info_for(self, job: Job) -> SiteInfo:
        """Return what the server needs to complete the job. Raise `Refusal` if the site will not take it."""
        config, dataset = self._accept(job)
        job_checks.check_total_epsilon(config, self.policy, self.kit)
        label_names = [] if config.labels else dataset.label_names
        if label_names and not self.policy.label_names:
            raise Refusal("its policy keeps back `label_names`, so the job must declare --labels")
        return SiteInfo(
            form=dataset.form,
            has_pairs=dataset.corpus.pairs is not None,
            labels=label_names,
            gives_head_sums=self.policy.gives_head_sums(config.secure),
            min_sites=self.policy.min_sites,
            versions={library: version(library) for library in ("torch", "transformers")},
        )

    def session_for(self, job: Job) -> SiteSession:
        """Return the session for a complete job, opening it if it is new. Raise `Refusal` if the site will not."""
        if self._session is None or self._session.job != job:
            self._session = None  # so that two models are never in memory
            self._session = self._open_session(job)
        return self._session

    def _open_session(self, job: Job) -> SiteSession:
        config, dataset = self._accept(job)
        if dataset.form != job.form or dataset.label_names != config.labels:
            raise Refusal("its rows are not of the job's kind")
        state_folder = self.kit.path / STATE / job.run
        job_checks.check_run_unchanged(job, dataset.files[0], state_folder)
        self.progress.say(f"Run {job.run}: {config.task} with {config.model}, among {quoted_list(job.keys)}.")

        no_model = "it could not load the model, which must be in its cache or in the folder of its --model"
        with refuse_on_error(no_model, self.progress):
            if hub.cached_commit(hub.Source(config.model, config.revision)) is None:
                # A site downloads nothing. Its own commit may hold the same model, which the fingerprint shows.
                config = config.model_copy(update={"revision": None})
            try:
                simulation = build_simulation(config, dataset)
            except UnreadableTextError as error:
                self.progress.say(f"Error: {error}")
                raise Refusal(f"the model cannot read its text, as {READS_ANY_SCRIPT[dataset.task]} may") from None
        difference = describe_difference(digest_for_copies(simulation.runner, config), job.fingerprint or "")
        if difference:
            raise Refusal(f"its copy of the model is not the server's: {difference}")
        for note in simulation.notes:  # such as how many texts are cut, which the server is not told
            self.progress.say(note)

        client = self._build_client(config, dataset, simulation, state_folder)
        enforcer = PolicyEnforcer(client, self.policy, Journal(self.kit.path / JOURNAL))
        pretrained = simulation.runner.weights
        model_copy = ModelCopy(client.client, config, pretrained, state_folder, self.progress)
        return SiteSession(job, config, simulation, enforcer, pretrained, state_folder, model_copy)

    def _build_client(
        self, config: Config, dataset: FederatedDataset, simulation: Simulation, state_folder: Path
    ) -> PrivateClient:
        examples = simulation.client_examples(self.name)
        client = Client(self.name, examples, simulation.task, simulation.runner, StateStore(state_folder))
        dedup_keys = row_keys(dataset.corpus, dataset.form) if config.dedup != "none" else []
        journal = Journal(state_folder / JOURNAL)
        return PrivateClient(client, config, self.kit.keyring(), journal, dedup_keys, state_folder / _DUPLICATE_COUNTS)

    def _accept(self, job: Job) -> tuple[Config, FederatedDataset]:
        """Check a job, and return its options merged with the site's, and the site's rows split for it."""
        job_config = job_checks.parse_job_options(job, self.options, self.progress)
        job_checks.check_peer_keys(job, job_config, self.kit)
        config = self._merge_options(job, job_config)
        rows = self._rows_for(config, job.form)

        job_config = job_config.model_copy(update={"task": rows.task})
        job_checks.check_no_conflicts(job_config)
        self.policy.check_job(job_config, len(job.keys), is_complete=job.form is not None)

        dataset = self._split(config, rows)
        return config.model_copy(update={"task": rows.task}), dataset

    def _merge_options(self, job: Job, job_config: Config) -> Config:
        """Return the job's options, overridden by the site's own. The task is the job's."""
        overrides = {key: value for key, value in self.options.items() if key != "task"}
        if "split_column" in overrides:  # the column decides which rows are held out, and not the job's shares
            for split in ("val", "test"):
                if getattr(job_config, split):
                    overrides[split] = None
        overrides["unannotated"] = []
        if job.form is not None:  # each entry is SITE:TYPES, and needs the complete job's labels
            entries = job_config.unannotated
            overrides["unannotated"] = [entry for entry in entries if entry.rpartition(":")[0].strip() == self.name]
        with refuse_on_error("the job's options do not go with its own", self.progress):
            return validate(Config, job.options_with_release | overrides)

    def _rows_for(self, config: Config, job_form: Form | None) -> Rows:
        """Return the rows for a job, which may ask for fewer rows or for their text alone, but for no other column."""
        joined_rows = self.rows
        task = config.task or joined_rows.task
        # A site that named no task also lets its text alone train a language model.
        allowed_tasks = (joined_rows.task, self.options.get("task", "lm"))
        if task not in allowed_tasks:
            raise Refusal(f"it has joined for the task {joined_rows.task}, which its own --task can change")

        # If any site has several labels in a row, all read theirs so, as the files of a simulation are read.
        form: Form | None = None
        if job_form == "labels" and joined_rows.form == "label":
            form = "labels"
        if task == joined_rows.task and form is None and config.limit == self.options.get("limit"):
            return joined_rows

        with refuse_on_error("it could not read its rows as the job asks", self.progress):
            rows = read_site_rows(config.model_copy(update={"task": task}), self.name, form)
        for role in ("text", "pair", "label", "target"):
            if rows.columns[role] not in (None, joined_rows.columns[role]):
                raise Refusal("the job would read other columns than it has joined with")
        return rows

    def _split(self, config: Config, rows: Rows) -> FederatedDataset:
        split_config = config
        if rows.task != self.rows.task:  # the job reads the text alone, so there is no label to rename
            split_config = config.model_copy(update={"label_map": [], "tag_map": []})
        if self.policy.epsilon:
            # The sizes of the splits are sent exactly. Under seeds of its own choice, a server could test a guessed
            # text, so the seed comes from the site's private key.
            secret_seed = seeds.derive(0, "split", bytes(self.kit.keyring().secret).hex())
            split_config = split_config.model_copy(update={"seed": secret_seed})
        with refuse_on_error("its labels or splits do not fit the job's", self.progress):
            dataset = split_site_rows(split_config, rows, self.name)
            check_separator(config, dataset)
        return dataset
