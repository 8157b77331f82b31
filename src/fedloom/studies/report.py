"""Write a study's results into its folder: study.json, report.md, and a CSV file and a plot for each table."""

import re
import time
from typing import Any

from fedloom.reporting.spreadsheets import write_csv
from fedloom.runs.files import atomic_write, wrap_io_errors, write_json
from fedloom.studies.folder import FORMAT
from fedloom.studies.paths import ShortPaths
from fedloom.studies.plots import plot_table, plottable_figures
from fedloom.studies.queue import JobQueue
from fedloom.studies.results import collect_table
from fedloom.studies.tables import ResultTable, csv_rows, describe_figures, escape_markdown, markdown_table

_SECONDS_BETWEEN_PLOTS = 30  # a plot can take as long as a short run


class ReportWriter:
    """Writes the report again after every job, so that it follows the study."""

    def __init__(self, queue: JobQueue, title: str) -> None:
        self._queue = queue
        self._title = title
        self._paths = ShortPaths(row_trials.row for table in queue.tables for row_trials in table)
        self._plotted: dict[int, ResultTable] = {}  # by table index, what its plot shows
        self._next_plot_time = time.monotonic() + _SECONDS_BETWEEN_PLOTS

    def write(self, *, is_last: bool = False) -> dict[str, Any]:
        """Write all the files, and return what study.json holds."""
        with_plots = is_last or time.monotonic() > self._next_plot_time
        if with_plots:
            self._next_plot_time = time.monotonic() + _SECONDS_BETWEEN_PLOTS
        queue = self._queue
        folder = queue.folder
        jobs = queue.jobs(provisional=True)
        failed = [job for job in jobs if job.name in queue.failed]
        manifest: dict[str, Any] = {
            "study": str(folder.path),
            "title": self._title,
            "about": queue.spec.about,
            "seeds": queue.spec.seeds,
            "jobs": len(jobs),
            "done": sum(queue.result(job) is not None for job in jobs),
            "failed": [{"name": job.name, "title": job.title, "error": queue.failed[job.name]} for job in failed],
        }
        with wrap_io_errors(folder.path):
            manifest["tables"] = [self._write_table(index, with_plots) for index in range(len(queue.tables))]
            if is_last:
                self._delete_stale_tables(manifest["tables"])
            write_json(folder.manifest_path, {"format": FORMAT, "defaults": folder.release()} | manifest)
            with atomic_write(folder.report_path) as temporary:
                temporary.write_text(_markdown_report(manifest, self._paths), encoding="utf-8")
        return manifest

    def _write_table(self, index: int, with_plot: bool) -> ResultTable:
        folder = self._queue.folder
        spec = self._queue.spec.table[index]
        csv_name = f"table-{index + 1}.csv"
        plot_name = f"table-{index + 1}.svg"
        table = collect_table(self._queue, spec, self._queue.tables[index])
        shortened = _with_short_paths(table, self._paths)
        write_csv(folder.path / csv_name, csv_rows(shortened))
        if with_plot and plottable_figures(table) and self._plotted.get(index) != table:
            with atomic_write(folder.path / plot_name) as temporary:
                plot_table(shortened, spec, temporary)
            self._plotted[index] = table
        return table | {"csv": csv_name, "plot": plot_name if index in self._plotted else None}

    def _delete_stale_tables(self, tables: list[ResultTable]) -> None:
        """Delete the tables that an earlier study left in the folder."""
        current_names = {table[kind] for table in tables for kind in ("csv", "plot")}
        for path in self._queue.folder.path.iterdir():
            if re.fullmatch(r"table-\d+\.(csv|svg)", path.name) and path.name not in current_names:
                path.unlink()


def _with_short_paths(table: ResultTable, paths: ShortPaths) -> ResultTable:
    rows = []
    for row in table["rows"]:
        labels = {axis: paths.shorten(label) for axis, label in row["labels"].items()}
        rows.append(row | {"labels": labels})
    return table | {"rows": rows}


def _markdown_report(manifest: dict[str, Any], paths: ShortPaths) -> str:
    """Return the report in Markdown. It leaves out why a job failed, since an error may name a path or quote data."""
    blocks = [
        f"# {escape_markdown(manifest['title'])}",
        escape_markdown(manifest["about"]),
        describe_figures(manifest["seeds"]),
    ]
    for table in manifest["tables"]:
        if table["title"]:
            blocks.append(f"## {escape_markdown(table['title'])}")
        blocks.append(markdown_table(_with_short_paths(table, paths)))
        if table["plot"]:
            blocks.append(f"![The table as a plot]({table['plot']})")
    if manifest["failed"]:
        items = [f"- {escape_markdown(paths.shorten(job['title']))}" for job in manifest["failed"]]
        blocks += ["## Failed", "\n".join(items), "The causes are in `study.json`, under `failed`."]
    return "\n\n".join(filter(None, blocks)) + "\n"
