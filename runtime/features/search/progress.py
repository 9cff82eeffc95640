"""Report the progress of long work, and let the caller stop it."""

import time
from collections.abc import Callable

_FIRST_S, _EVERY_S = 1, 1.5


class Progress:
    """Calls `report` now and then, after the first second. `check` can raise to stop the work."""

    def __init__(
        self,
        report: Callable[[str], None] = lambda activity: None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self._report, self._check = report, check
        self._due = time.monotonic() + _FIRST_S

    def __call__(self, activity: str) -> None:
        self._check()
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _EVERY_S
            self._report(activity)
