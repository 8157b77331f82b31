"""Writing a study's results into its folder. It is done after every job, so the report follows the study."""

import re
import time
from typing import Any

from fedloom.reporting.spreadsheets import write_csv
from fedloom.runs.files import atomic_write, wrap_io_errors, write_json
from fedloom.studies.folder import FORMAT
from fedloom.studies.paths import ShortPaths
from fedloom.studies.plots import draw, drawable
from fedloom.studies.queue import JobQueue
from fedloom.studies.tables import Tabled, as_markdown, markdown, method, spreadsheet, tabulate

_BETWEEN_DRAWINGS = 30  # seconds; a plot can take as long as a short run


class Reporter:
    def __init__(self, agenda: JobQueue, title: str) -> None:
        self._agenda, self._title = agenda, title
        self._paths = ShortPaths(line.row for lines in agenda.tables for line in lines)
        self._drawn: dict[int, Tabled] = {}
        self._next_drawing = time.monotonic() + _BETWEEN_DRAWINGS

    def write(self, *, is_last: bool = False) -> dict[str, Any]:
        if draws := is_last or time.monotonic() > self._next_drawing:
            self._next_drawing = time.monotonic() + _BETWEEN_DRAWINGS
        agenda, design, folder = self._agenda, self._agenda.design, self._agenda.folder
        jobs = agenda.jobs(guessing=True)
        failed = [job for job in jobs if job.name in agenda.failed]
        found: dict[str, Any] = {"study": str(folder.path), "title": self._title, "about": design.about}
        found |= {"seeds": design.seeds, "jobs": len(jobs), "done": sum(bool(agenda.result(job)) for job in jobs)}
        found["failed"] = [{"name": job.name, "title": job.title, "error": agenda.failed[job.name]} for job in failed]
        with wrap_io_errors(folder.path):
            found["tables"] = [self._table(at, draws) for at in range(len(design.table))]
            current = {each[kind] for each in found["tables"] for kind in ("csv", "plot")}
            for path in folder.path.iterdir() if is_last else ():
                if re.fullmatch(r"table-\d+\.(csv|svg)", path.name) and path.name not in current:
                    path.unlink()  # an earlier study's
            write_json(folder.manifest_path, {"format": FORMAT} | found)
            with atomic_write(folder.report_path) as partial:
                partial.write_text(_page(found, self._paths), encoding="utf-8")
        return found

    def _table(self, at: int, draws: bool) -> Tabled:
        agenda, stem = self._agenda, f"table-{at + 1}"
        table = tabulate(agenda, agenda.design.table[at], agenda.tables[at])
        shown = _without_paths(table, self._paths)
        write_csv(agenda.folder.path / f"{stem}.csv", spreadsheet(shown))
        if draws and drawable(table) and self._drawn.get(at) != table:
            with atomic_write(agenda.folder.path / f"{stem}.svg") as partial:
                draw(shown, agenda.design.table[at], partial)
            self._drawn[at] = table
        return table | {"csv": f"{stem}.csv", "plot": f"{stem}.svg" if at in self._drawn else None}


def _without_paths(table: Tabled, paths: ShortPaths) -> Tabled:
    rows = []
    for row in table["rows"]:
        labels = {axis: paths.shorten(label) for axis, label in row["labels"].items()}
        rows.append(row | {"labels": labels})
    return table | {"rows": rows}


def _page(study: dict[str, Any], paths: ShortPaths) -> str:
    """Return the report in Markdown. It leaves out why a job failed, since an error may name a path or quote data."""
    parts = [f"# {as_markdown(study['title'])}", as_markdown(study["about"]), method(study["seeds"])]
    for table in study["tables"]:
        parts += [
            f"## {as_markdown(table['title'])}" * bool(table["title"]),
            markdown(_without_paths(table, paths)).rstrip(),
        ]
        parts += [f"![The table as a plot]({table['plot']})"] * bool(table["plot"])
    if study["failed"]:
        lines = [f"- {as_markdown(paths.shorten(job['title']))}" for job in study["failed"]]
        parts += ["## Failed", "\n".join(lines), "The causes are in `study.json`, under `failed`."]
    return "\n\n".join(filter(None, parts)) + "\n"
