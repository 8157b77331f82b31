"""Which jobs a study wants, and what has come of them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from fedloom.analysis.summary import summarize
from fedloom.studies.folder import StudyFolder
from fedloom.studies.grid import Row, label_of, rows_of
from fedloom.studies.jobs import Job, Namer, can_pool, count_job
from fedloom.studies.metrics import REPLAYED, Result
from fedloom.studies.spec import Settings, StudySpec, Table


@dataclass(frozen=True)
class Trial:
    """One seed of a row, with one candidate of its search."""

    job: Job
    pooled: Job | None = None

    @property
    def jobs(self) -> list[Job]:
        return [self.job, self.pooled] if self.pooled else [self.job]


@dataclass(frozen=True)
class Line:
    row: Row
    trials: list[list[Trial]]  # by candidate, then by seed


class JobQueue:
    def __init__(self, design: StudySpec, overrides: Settings, namer: Namer, folder: StudyFolder) -> None:
        self.design, self.folder, self._namer = design, folder, namer
        self.tables = [[self._line(table, row) for row in rows_of(design, table, overrides)] for table in design.table]
        self.needs: dict[str, set[str]] = defaultdict(set)
        for table, lines in zip(design.table, self.tables, strict=True):
            for trial in (trial for line in lines for trials in line.trials for trial in trials):
                self.needs[trial.job.name] |= set(table.report) & set(REPLAYED)
        lines = [line for lines in self.tables for line in lines]
        self.searched = {trials[0].job.name for line in lines if len(line.trials) > 1 for trials in line.trials}
        self.failed: dict[str, str] = {}  # since this agenda was made: an earlier failure is tried again
        self._results: dict[str, Result] = {}

    def _line(self, table: Table, row: Row) -> Line:
        if table.count:
            return Line(row, [[Trial(count_job(str(row), row.settings))]])

        def trial(candidate: Settings, seed: int) -> Trial:
            own = candidate | {"seed": seed}
            title = ", ".join([str(row), *(f"{key} {label_of(value)}" for key, value in own.items())])
            settings = row.settings | own
            if "gap" not in table.report:
                return Trial(self._namer.run(title, settings))
            if can_pool(settings):
                return Trial(self._namer.run(title, settings), self._namer.pooled(title, settings))
            return Trial(self._namer.run(title, {"baseline_clients": 0} | settings | {"baselines": True}))

        return Line(row, [[trial(candidate, seed) for seed in self.design.seeds] for candidate in row.candidates])

    def result(self, job: Job) -> Result | None:
        """None unless the job is done."""
        if job.name not in self._results:
            record, run = self.folder.record(job.name), self.folder.run(job.name)
            if record is None or "error" in record or not record.keys() >= self.needs[job.name]:
                return None
            if self.needs[job.name] and record["analyze"] != self.design.analyze:
                return None
            if not job.is_count and not run.manifest_path.exists():
                return None
            self._results[job.name] = Result({} if job.is_count else summarize(run), record)
        return self._results[job.name]

    def outcome(self, trial: Trial) -> Result | None:
        """With its pooled baseline, if that is done."""
        if not (result := self.result(trial.job)) or trial.job.is_count:
            return result
        if not trial.pooled:
            own = result.summary.get("baselines", {})
            return replace(result, pooled={"test": own.get("pooled"), "status": own.get("pooled_status")})
        return replace(result, pooled=pooled.summary if (pooled := self.result(trial.pooled)) else {})

    def winner(self, line: Line) -> int | None:
        """The candidate whose first seed has the best validation score. None until all have been tried."""
        if len(line.trials) == 1:
            return 0
        firsts = [trials[0].job for trials in line.trials]
        results = {at: result for at, job in enumerate(firsts) if (result := self.result(job))}
        if not results or any(at not in results and job.name not in self.failed for at, job in enumerate(firsts)):
            return None
        return max(results, key=lambda at: _merit(results[at].summary))

    def jobs(self, *, guessing: bool = False) -> list[Job]:
        """Seed by seed. `guessing` takes the first candidate where a search has no winner yet."""
        found: dict[str, Job] = {}
        for place in range(len(self.design.seeds)):
            for job in (job for lines in self.tables for line in lines for job in self._of(line, place, guessing)):
                found.setdefault(job.name, job)
        return sorted(found.values(), key=lambda job: job.is_count)

    def _of(self, line: Line, place: int, guessing: bool) -> Iterator[Job]:
        if not place:
            yield from (trials[0].job for trials in line.trials)
        if (winner := self.winner(line)) is not None or guessing:
            for trial in line.trials[winner or 0][place : place + 1]:
                yield from trial.jobs

    def pending(self, *, guessing: bool = False) -> list[Job]:
        return [job for job in self.jobs(guessing=guessing) if job.name not in self.failed and not self.result(job)]


def _merit(summary: dict[str, Any]) -> tuple[float, float]:
    """As a run chooses its round: by its `best_by`, and then by the loss. No test score is read."""
    if not summary["converged"]:
        return -float("inf"), 0
    name, val = summary["converged"]["score"], summary["rounds"][summary["best_round"]]["val"]
    return -val["loss"] if name == "loss" else val[name], -val["loss"]
