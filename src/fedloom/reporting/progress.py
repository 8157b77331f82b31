"""Show sentences and a progress bar on standard error."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from fedloom.reporting.format import format_duration, printable

logger = logging.getLogger(__name__)

_MIN_SECONDS_SHOWN = 5


class Progress:
    """What a user sees while waiting. The bar is drawn only on a terminal, and `quiet` hides everything."""

    def __init__(self, quiet: bool) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False)
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.fields[left]}"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            disable=quiet or not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", left="")
        self._started = time.monotonic()
        self._done = 0.0
        self._total = 0.0

    def say(self, sentence: str) -> None:
        """Print a sentence, unless quiet, and log it at the level INFO."""
        logger.info("%s", sentence)
        self._console.print(printable(sentence), soft_wrap=True)

    @contextmanager
    def working(self, total: float) -> Iterator[None]:
        """Show a bar for this much work, in the unit that `advance` counts."""
        self._started = time.monotonic()
        self._done = 0.0
        self._total = total
        self._bar.reset(self._task, total=total)
        if self._bar.disable:
            yield
            return
        with self._bar:
            yield

    def describe(self, step: str) -> None:
        """Name the current step beside the bar."""
        self._bar.update(self._task, description=printable(step))

    def advance(self, work: float) -> None:
        """Move the bar on by this much work."""
        self._done += work
        self._bar.update(self._task, completed=min(self._done, self._total), left=self.time_left())

    def reach(self, done: float) -> None:
        """Move the bar on to this much work in all, to count what other processes have done."""
        self.advance(max(done - self._done, 0))

    def time_left(self) -> str:
        """Return an estimate in words, or an empty string if there is none or the work is nearly done."""
        if not 0 < self._done < self._total:
            return ""
        seconds = (time.monotonic() - self._started) * (self._total / self._done - 1)
        return f"about {format_duration(seconds)} left" if seconds >= _MIN_SECONDS_SHOWN else ""
