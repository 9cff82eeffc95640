"""Subagents in the terminal: `/team`, and what each is doing."""

from typing import TYPE_CHECKING

from rich.text import Text

from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.cli.terminal.styled_text import ACCENT, cropped, safe
from refold.events import types as ev
from refold.events.team import Team

if TYPE_CHECKING:
    from refold.cli.terminal.app import TerminalApp


async def order(app: "TerminalApp", argument: str) -> None:
    app.say(f"/team {argument}")


class Board:
    def __init__(self) -> None:
        self._doing: dict[str, str] = {}

    def note(self, event: ev.TaskStarted | ev.TaskStepped) -> None:
        self._doing[event.task] = formatting.doing(event)

    def rows(self, team: Team, width: int) -> list[Text]:
        """A line for each subagent at work, and one for the rest."""
        rows = [
            Text.assemble(
                ("  ▸ ", ACCENT),
                safe(f"{name} ({started.role}) "),
                safe(one_line(self._doing.get(name, "")), "dim"),
            )
            for name, started in team.started.items()
            if name not in team.finished and started.seq > team.planned.seq
        ]
        tasks = team.planned.tasks
        ended = sum(task.id in team.finished for task in tasks)
        rows.append(Text(f"  {ended} of {formatting.counted(len(tasks), 'task')} ended", "dim"))
        return [cropped(row, width) for row in rows]
