"""Recalls saved memories into a session after each prompt."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from refold.events.secrets.masking import Secrets
from refold.events.store.home import Home
from refold.events.types import Event, Warned
from refold.runtime.features.memory.recall import recall
from refold.runtime.features.memory.storage import MemoryStorage
from refold.runtime.features.memory.store import Memories
from refold.runtime.session.feature import Feature
from refold.runtime.session.session import Session


class MemoryFeature(Feature):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._warned: set[Warned] = set()

    @property
    def memories(self) -> Memories:
        project = self._session.project
        return Memories(project.root, environment=project.environment)

    def prompt_events(self, prompt: str) -> Iterable[Event]:
        return recall(self.memories, self._session.state.conversation, prompt, self._warned)

    @staticmethod
    def owns(home: Home, path: Path) -> bool:
        return path.parent == home.memories.parent and MemoryStorage(home).owns(path)

    @staticmethod
    def purge(home: Home, secrets: Secrets, files: Sequence[Path]) -> None:
        if files:
            MemoryStorage(home).mask(secrets)
