"""Decide when full weights are worth saving, given that a crash only costs the time to compute them again."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

MIN_SECONDS = 300.0  # between two saves
_MAX_SHARE_OF_TIME = 0.01


class TimeBudget:
    """Allows a save every few minutes, or less often if saving would take over a hundredth of the time."""

    def __init__(self) -> None:
        self._last_save = time.monotonic()
        self._save_seconds = 0.0

    def is_due(self) -> bool:
        """Return whether it is time to save."""
        interval = max(MIN_SECONDS, self._save_seconds / _MAX_SHARE_OF_TIME)
        return time.monotonic() - self._last_save >= interval

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Time a save."""
        started = time.monotonic()
        yield
        self._last_save = time.monotonic()
        self._save_seconds = self._last_save - started
