"""Track which jobs a study needs, and which of them are done or have failed."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from fedloom.analysis.summary import summarize
from fedloom.studies.folder import StudyFolder
from fedloom.studies.grid import GridRow, expand_table, format_label
from fedloom.studies.jobs import JobFactory, StudyJob, can_pool_separately, psi_benchmark_job
from fedloom.studies.metrics import ANALYSES, JobResult
from fedloom.studies.spec import Settings, StudySpec, TableSpec


@dataclass(frozen=True)
class Trial:
    """One seed of a row, with one candidate of its search."""

    job: StudyJob
    pooled_baseline: StudyJob | None = None


@dataclass(frozen=True)
class RowTrials:
    """A row of a table, with all the trials that it may need."""

    row: GridRow
    trials: list[list[Trial]]  # by candidate, then by seed

    @property
    def first_seed_jobs(self) -> list[StudyJob]:
        """Return each candidate's job at the first seed. A search compares these."""
        return [by_seed[0].job for by_seed in self.trials]


class JobQueue:
    """The jobs of a study. A search tries each candidate at the first seed, and only its winner at the others."""

    def __init__(self, spec: StudySpec, overrides: Settings, job_factory: JobFactory, folder: StudyFolder) -> None:
        self.spec = spec
        self.folder = folder
        self.tables: list[list[RowTrials]] = []
        self.analyses: dict[str, set[str]] = defaultdict(set)  # by job name, what is to be measured after the run
        self.search_jobs: set[str] = set()  # the names of the jobs that a search compares
        self.failed: dict[str, str] = {}  # errors by job name. A failure of an earlier command is tried again.
        self._job_factory = job_factory
        self._results: dict[str, JobResult] = {}
        for table in spec.table:
            self.tables.append([self._add_row(table, row) for row in expand_table(spec, table, overrides)])

    def jobs(self, *, provisional: bool = False) -> list[StudyJob]:
        """Return the jobs that are known to be needed, seed by seed, with the PSI benchmarks last.

        With `provisional`, the first candidate stands in for the winner of a search that has none yet.
        """
        rows = [row for table in self.tables for row in table]
        jobs: dict[str, StudyJob] = {}
        for seed_index in range(len(self.spec.seeds)):
            for row in rows:
                for job in self._row_jobs(row, seed_index, provisional):
                    jobs.setdefault(job.name, job)
        return sorted(jobs.values(), key=lambda job: job.is_psi_benchmark)

    def pending(self, *, provisional: bool = False) -> list[StudyJob]:
        """Return the jobs that have neither finished nor failed."""
        jobs = self.jobs(provisional=provisional)
        return [job for job in jobs if job.name not in self.failed and not self.result(job)]

    def result(self, job: StudyJob) -> JobResult | None:
        """Return a job's result, or None unless it is done."""
        if job.name not in self._results:
            record = self.folder.record(job.name)
            if record is None or not self._is_complete(job, record):
                return None
            summary = {} if job.is_psi_benchmark else summarize(self.folder.run(job.name))
            self._results[job.name] = JobResult(summary, record)
        return self._results[job.name]

    def trial_result(self, trial: Trial) -> JobResult | None:
        """Return the result of a trial's job, with that of its pooled baseline if it is done too."""
        result = self.result(trial.job)
        if result is None or trial.job.is_psi_benchmark:
            return result
        if trial.pooled_baseline is None:
            baselines = result.summary.get("baselines", {})
            return replace(result, pooled={"test": baselines.get("pooled"), "status": baselines.get("pooled_status")})
        baseline_result = self.result(trial.pooled_baseline)
        if baseline_result is None:
            return result
        return replace(result, pooled=baseline_result.summary)

    def winner(self, row: RowTrials) -> int | None:
        """Return the index of the candidate with the best validation score, or None until all have been tried."""
        if len(row.trials) == 1:
            return 0
        scores = {}
        for index, job in enumerate(row.first_seed_jobs):
            result = self.result(job)
            if result is not None:
                scores[index] = _selection_score(result.summary)
            elif job.name not in self.failed:
                return None
        return max(scores, key=lambda index: scores[index], default=None)

    def _add_row(self, table: TableSpec, row: GridRow) -> RowTrials:
        if table.count:
            return RowTrials(row, [[Trial(psi_benchmark_job(str(row), row.settings))]])
        trials = []
        for candidate in row.candidates:
            by_seed = [self._make_trial(table, row, candidate | {"seed": seed}) for seed in self.spec.seeds]
            for trial in by_seed:
                self.analyses[trial.job.name] |= ANALYSES.intersection(table.report)
            if len(row.candidates) > 1:
                self.search_jobs.add(by_seed[0].job.name)
            trials.append(by_seed)
        return RowTrials(row, trials)

    def _make_trial(self, table: TableSpec, row: GridRow, trial_options: Settings) -> Trial:
        option_labels = [f"{key} {format_label(value)}" for key, value in trial_options.items()]
        title = ", ".join([str(row), *option_labels])
        settings = row.settings | trial_options
        factory = self._job_factory
        if "gap" not in table.report:
            return Trial(factory.training_job(title, settings))
        if can_pool_separately(settings):
            return Trial(factory.training_job(title, settings), factory.pooled_baseline_job(title, settings))
        return Trial(factory.training_job(title, {"baseline_clients": 0} | settings | {"baselines": True}))

    def _row_jobs(self, row: RowTrials, seed_index: int, provisional: bool) -> Iterator[StudyJob]:
        if seed_index == 0:
            yield from row.first_seed_jobs
        winner = self.winner(row)
        if winner is None and not provisional:
            return
        by_seed = row.trials[winner or 0]
        if seed_index < len(by_seed):  # a PSI benchmark has one trial, whatever the seeds
            trial = by_seed[seed_index]
            yield trial.job
            if trial.pooled_baseline:
                yield trial.pooled_baseline

    def _is_complete(self, job: StudyJob, record: dict[str, Any]) -> bool:
        """Return whether a job ended well, and has all the analyses that the study now asks for."""
        analyses = self.analyses[job.name]
        if "error" in record or not analyses <= record.keys():
            return False
        if analyses and record["analyze"] != self.spec.analyze:
            return False
        return job.is_psi_benchmark or self.folder.run(job.name).manifest_path.exists()


def _selection_score(summary: dict[str, Any]) -> tuple[float, float]:
    """Rank a run as it ranks its own rounds: by its `best_by`, and then by the loss. No test score is read."""
    if not summary["converged"]:
        return -math.inf, 0
    metric = summary["converged"]["score"]
    val_scores = summary["rounds"][summary["best_round"]]["val"]
    if metric == "loss":
        return -val_scores["loss"], -val_scores["loss"]
    return val_scores[metric], -val_scores["loss"]
