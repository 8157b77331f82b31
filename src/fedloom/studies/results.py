"""Collect the results of a table's jobs into means and standard deviations over the seeds."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean, stdev
from typing import Any

from fedloom.reporting.format import SCORE_TITLES
from fedloom.studies.grid import format_label
from fedloom.studies.metrics import METRICS, JobResult
from fedloom.studies.queue import JobQueue, RowTrials, Trial
from fedloom.studies.spec import TableSpec
from fedloom.studies.tables import ResultRow, ResultTable


def collect_table(queue: JobQueue, spec: TableSpec, rows: list[RowTrials]) -> ResultTable:
    """Return a table of the results so far, as study.json holds it."""
    result_rows = [_collect_row(queue, spec, row) for row in rows]
    return {
        "title": spec.title,
        "axes": list(dict.fromkeys(axis for row in result_rows for axis in row["labels"])),
        "figures": list(dict.fromkeys(figure for row in result_rows for figure in row["figures"])),
        "rows": result_rows,
    }


def _collect_row(queue: JobQueue, spec: TableSpec, row_trials: RowTrials) -> ResultRow:
    winner = queue.winner(row_trials)
    trials = row_trials.trials[winner or 0]
    labels = dict(row_trials.row.labels)
    results: dict[str, JobResult] = {}  # by job name
    if winner is not None:
        labels |= {key: format_label(value) for key, value in row_trials.row.candidates[winner].items()}
        for trial in trials:
            result = queue.trial_result(trial)
            if result is not None:
                results[trial.job.name] = result

    runs = {} if spec.count else results  # a PSI benchmark trains no run
    return {
        "labels": labels,
        "score": next((result.score_name for result in runs.values()), None),
        "figures": _figure_statistics(spec, list(results.values())),
        "curve": _mean_curve(list(runs.values())),
        "curve_score": next((result.val_score_name for result in runs.values()), None),
        "runs": list(runs),
        "notes": _notes(queue, spec, trials, list(results.values())),
    }


def _figure_statistics(spec: TableSpec, results: list[JobResult]) -> dict[str, dict[str, Any]]:
    values: dict[str, list[float | None]] = defaultdict(list)  # by figure, one for each seed
    for result in results:
        figure_groups = [result.record] if spec.count else [METRICS[metric](result) for metric in spec.report]
        for figures in figure_groups:
            for figure, value in figures.items():
                values[figure].append(value)
    return {figure: _statistics(seed_values) for figure, seed_values in values.items()}


def _statistics(values: list[float | None]) -> dict[str, Any]:
    measured = [value for value in values if value is not None]
    return {
        "mean": fmean(measured) if measured else None,
        "sd": stdev(measured) if len(measured) > 1 else None,
        "values": values,
    }


def _mean_curve(results: list[JobResult]) -> list[tuple[int, float]]:
    """Return the mean validation score of each round in which every seed was validated."""
    scores_by_round: dict[int, list[float]] = defaultdict(list)
    for result in results:
        for record in result.summary["rounds"]:
            if record["val"]:
                scores_by_round[record["round"]].append(record["val"][result.val_score_name])
    return [(round, fmean(scores)) for round, scores in scores_by_round.items() if len(scores) == len(results)]


def _notes(queue: JobQueue, spec: TableSpec, trials: list[Trial], results: list[JobResult]) -> list[str]:
    """Return what is amiss with a row's trials, such as "failed" or "1 of 3 diverged"."""
    failed_count = sum(trial.job.name in queue.failed for trial in trials)
    counts: Counter[str] = Counter()
    counts["not run"] = len(trials) - len(results) - failed_count
    counts["failed"] = failed_count
    counts["diverged"] = sum(result.summary.get("status") == "diverged" for result in results)
    if not spec.count:
        counts.update(caveat for result in results for caveat in _caveats(result, spec))
    if "gap" in spec.report:
        statuses = [result.pooled.get("status") for result in results]
        counts["without a baseline"] = sum(not status for status in statuses)
        counts["with a baseline that diverged"] = statuses.count("diverged")

    notes = []
    for note, count in counts.items():
        if count == len(trials):
            notes.append(note)
        elif count:
            notes.append(f"{count} of {len(trials)} {note}")
    return notes


def _caveats(result: JobResult, spec: TableSpec) -> Iterator[str]:
    """Yield each reason why a run's figures are not those that its labels promise."""
    summary = result.summary
    round_count = len(summary["rounds"])  # with round 0, which is before any training
    if round_count != result.record.get("rounds", round_count):
        yield "trained further since"
    if summary["status"] == "diverged":
        return
    if not summary["best_round"]:
        yield "best before any round" if round_count > 1 else "without rounds"
    if not summary["test"]:
        yield "without test rows"
        return
    for metric in spec.report:
        if metric in SCORE_TITLES and metric not in summary["test"]:
            yield f"without {SCORE_TITLES[metric]}"
