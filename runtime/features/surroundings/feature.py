"""Looks at the date and the repository before each prompt, and notes what has changed."""

import json
import sys
from collections.abc import Mapping
from datetime import date
from pathlib import Path

from refold.events.errors import RefoldError, StorageError
from refold.runtime.concurrency import background_tasks
from refold.runtime.loop.prompt import date_line
from refold.runtime.project.instruction_reader import as_note
from refold.runtime.session.feature import Feature
from refold.runtime.session.session import Session
from refold.runtime.tools.own_script import output_of
from refold.sandbox.exec.environment import find_shell
from refold.sandbox.git.repository import folders_to_top, head_of

_LIMIT_S = 1
_MOST_PATHS = 20
# A repository's own settings can make git run any program, so this runs in the sandbox.
_STATUS = (
    "git -c core.fsmonitor=false -c core.quotePath=false -c status.relativePaths=true "
    "-c color.status=false status --short --no-branch --ignore-submodules=dirty . 2>/dev/null"
)


class SurroundingsFeature(Feature):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._notes: dict[str, str] = {}

    def notes(self) -> Mapping[str, str]:
        return self._notes

    async def before_prompt(self, prompt: str) -> bool:
        state, self._notes = self._session.state, {}
        today = date_line(date.today())
        if today not in state.instructions or "date" in state.conversation.standing_notes:
            self._notes["date"] = today
        if (
            sys.platform == "darwin"
            and find_shell(self._session.project.environment) == "/bin/bash"
        ):
            self._notes["shell"] = "The shell is bash 3.2, and the usual programs are BSD's."
        commit, branch = head_of(self._session.workspace)
        if commit or branch:
            name = branch and f"on branch {branch.removeprefix('refs/heads/')[:200]}"
            at = f"at commit {commit[:10]}" if commit else "with no commits"
            where = f"Before this prompt, git was {name or 'on no branch'}, {at}."
            where += self._limits_of_subfolder()
            # Prepare the first request while the sandbox starts and git runs.
            async with background_tasks(self._session.models.caller.get_ready):
                self._notes["git"] = as_note(f"{where} {await self._changes()}".strip())
        return True

    def _limits_of_subfolder(self) -> str:
        """Say how to write the rest of a monorepo, so that no install has to fail first."""
        context = self._session.context
        access, workspace = context.gate.access, context.workspace
        top = Path(folders_to_top(str(workspace))[-1] or "/")
        if (
            top == workspace
            or access.sandbox != "workspace-write"
            or self._session.project.root != workspace
        ):
            return ""
        if any(map(top.is_relative_to, context.sandbox.writable_paths(access))):
            return ""
        return (
            f" The repository starts at {top}. A command that must write there, as an install in "
            f"a monorepo does, needs `writable: {json.dumps([str(top)])}` and a reason."
        )

    async def _changes(self) -> str:
        """Describe the uncommitted changes. Return "" if git cannot say in time."""
        context = self._session.context
        access, folder = context.gate.access, context.workspace
        try:
            printed = await output_of(
                context, _STATUS, folder, limit_s=_LIMIT_S, most_bytes=2**20, confine=True
            )
        except StorageError:
            raise
        except RefoldError:
            return ""
        if printed is None:
            return ""
        lines = printed.decode(errors="replace").splitlines()
        shown = [
            line[:300]
            for line in lines[: 5 * _MOST_PATHS]
            if not any(
                context.sandbox.is_hidden(path.strip('"'), access)
                for path in line[3:].split(" -> ")
            )
        ]
        if not shown:
            return "The working tree was clean." if len(lines) <= 5 * _MOST_PATHS else ""
        more = len(shown[_MOST_PATHS:]) + len(lines[5 * _MOST_PATHS :])
        return "\n".join(
            ["Uncommitted changes:", *shown[:_MOST_PATHS], *[f"and {more} more"] * bool(more)]
        )
