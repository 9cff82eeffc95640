"""What the rest of refold needs to know of a recorded command, without loading the recorder."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from refold.events.types import Cause


class Author(NamedTuple):
    """Who made a change, as a checkpoint names them."""

    cause: Cause
    call_id: str | None = None
    job: int | None = None


USER = Author("outside")


class CannotSave(Exception):
    """The content at `path` would be lost for good."""

    def __init__(self, path: str, reason: str) -> None:
        self.path, self.reason = path, reason


@dataclass
class RecordedCommand:
    owner: int  # The number of the event that started it.
    may_lose: bool | None = None  # Whether it may destroy what cannot be saved, once decided.
    ask: Callable[[CannotSave], bool] | None = None  # Decides that. It is called in a thread.
    refused: list[CannotSave] = field(default_factory=list)
    _asking: threading.Lock = field(default_factory=threading.Lock)

    def allows(self, loss: CannotSave) -> bool:
        """Say whether a write may go ahead without a backup. The user is asked at most once."""
        with self._asking:
            if self.may_lose is None and (ask := self.ask):
                self.may_lose = ask(loss)
        if not self.may_lose:
            self.refused.append(loss)
        return bool(self.may_lose)
