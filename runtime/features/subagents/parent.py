"""The session that delegates, as its subagents see it."""

from collections.abc import Mapping
from contextlib import suppress

import anyio

from refold.events.errors import RefoldError
from refold.events.files import FileState
from refold.events.log.reader import LogReader
from refold.events.state import State
from refold.events.store.manifest import read_inventory
from refold.events.team import Team
from refold.events.views.timeline import known_files
from refold.runtime.session.session import Session


class Parent:
    """The state that the subagents of one `delegate` call share."""

    def __init__(self, session: Session, call_id: str) -> None:
        self.session, self.context, self.call_id = session, session.context, call_id
        self.requesting: set[str] = set()  # The tasks that are waiting for a reply.
        self.reworded: set[str] = set()  # Stopped tasks that resume with a different text.
        self.question_lock = anyio.Lock()  # The user is asked one question at a time.
        self.files_lock = anyio.Lock()  # Protects the parent's checkpoints.
        self._inventory: tuple[object, Mapping[str, FileState]] = None, {}

    @property
    def team(self) -> Team:
        team = self.context.journal.state.conversation.team
        assert team, "`tasks_planned` comes first"
        return team

    def subagent_of(self, task: str) -> State | None:
        """Return the state of this session's subagent for a task, if there is one.

        A fork does not inherit the subagents of the session that it was forked from.
        """
        home, started = self.context.home, self.team.started.get(task)
        if started and home.keeps(log := home.log_path(started.session)):
            with suppress(RefoldError, OSError):
                if (state := LogReader(log).state()).parent == self.context.journal.state.session:
                    return state
        return None

    async def current_files(self) -> Mapping[str, FileState]:
        """Return the workspace's files, including uncommitted work and the tasks merged so far."""
        journal, checkpoints = self.context.journal, self.context.checkpoints
        async with self.files_lock, checkpoints.locked():
            await checkpoints.before()
            if self._inventory[0] is not (logged := journal.state.files.checkpoints):
                known = known_files(journal.state)
                assert known, "`before` takes the manifest"
                self._inventory = logged, read_inventory(*known, journal.blobs).files
        return self._inventory[1]
