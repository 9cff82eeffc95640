"""Draws the rows around the input box: the work in progress above it, and the footer below."""

import time
from pathlib import Path

from rich.text import Text

from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.completion import Completer
from refold.cli.terminal.screen import Completion, View
from refold.cli.terminal.slash import reading
from refold.cli.terminal.styled_text import ACCENT, cropped, painted, safe
from refold.sandbox.git.repository import head_of

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MODES = {"plan": ACCENT, "ask": "green", "auto": "dim", "full": "red"}
_QUEUED_ROWS = 4
_LONG_S = 10


class Dashboard(View):
    def __init__(self, app: TerminalApp) -> None:
        self._app = app
        self._completer = Completer(app)
        self._branch = ""
        self._branch_read: tuple[Path, int] | None = None

    @property
    def is_working(self) -> bool:
        return self._app.working_since is not None

    @property
    def has_queued(self) -> bool:
        return self._app.is_open and bool(self._app.session.state.conversation.queued)

    def stop(self) -> None:
        self._app.stop()

    async def open_transcript(self) -> None:
        with self._app.reporting_errors(is_fatal=False):
            await reading.transcript(self._app, "")

    def completions(self, typed: str) -> list[Completion]:
        return self._completer.complete(typed) if self._app.is_open else []

    def live(self) -> list[str]:
        app, width = self._app, self._app.screen.width
        if app.working_since is None:
            return []
        took_s = time.monotonic() - app.working_since
        spinner = (f"{_SPINNER[int(took_s * 8) % len(_SPINNER)]} ", ACCENT)
        rest = (f" · {formatting.duration(took_s)} · Esc to stop", "dim")
        status = Text.assemble(spinner, safe(app.transcript.activity), rest)
        if app.is_open and app.session.context.jobs.foreground and took_s > _LONG_S:
            status.append(" · /background to move on", "dim")
        if not app.is_open:
            return painted([Text(), cropped(status, width)])
        rows = [*app.transcript.live(width), Text(), status]
        for queued in app.session.state.conversation.queued[-_QUEUED_ROWS:]:
            when = "after this turn" if queued.follow_up else "next"
            rows.append(Text.assemble((f"  ↳ {when}: ", "dim"), safe(one_line(queued.text, width))))
        return painted(cropped(row, width) for row in rows)

    def title(self) -> str:
        return f"refold · {self._place(self._app.workspace.name)}"

    def footer(self) -> list[str]:
        app, width = self._app, self._app.screen.width
        if not app.is_open:
            return []
        state, model, access = app.session.state, app.session.models.model, app.session.access
        spent, jobs = state.spent, app.session.jobs
        share = state.conversation.tokens / max(state.window, 1)
        cost = "cost unknown" if spent.unpriced else formatting.cost(spent)
        if state.budget.cost is not None:
            cost += f" of ${state.budget.cost:.2f}"
        usage = spent.usage
        place = self._place(formatting.folder(app.session.workspace))
        if len(place) > (room := max(width // 2, width - 70)):
            place = f"…{place[-room:]}"
        where = [
            (4, Text(place, "blue")),
            (1, safe(one_line(state.name, 30), "dim")),
            (3, Text(f"{share:.0%} context", "yellow" if share > 0.75 else "dim")),
            (0, Text(f"{usage.cache_read / usage.input:.0%} cached" if usage.input else "", "dim")),
            (2, Text(cost, "dim")),
        ]
        how = [
            (2, safe(model.id, "dim")),
            (0, Text(f"effort {model.effort}", "dim")),
            (4, Text(f"permissions {access.permission}", _MODES[access.permission])),
            (3, Text("no sandbox" if access.sandbox == "danger-full-access" else "", "red")),
            (1, Text(formatting.counted(len(jobs), "job") if jobs else "", ACCENT)),
        ]
        return painted([_joined(where, width), _joined(how, width)])

    def _place(self, folder: str) -> str:
        """Return the folder with its git branch. The branch is read at most once a second."""
        workspace, now = self._app.workspace, int(time.monotonic())
        if self._branch_read != (workspace, now):
            self._branch_read = workspace, now
            commit, branch = head_of(workspace)
            self._branch = formatting.name(branch) if branch else (commit or "")[:7]
        return safe(f"{folder} ({self._branch})" if self._branch else folder).plain


def _joined(parts: list[tuple[int, Text]], width: int) -> Text:
    """Join parts that each have a priority. A narrow terminal drops the lowest first."""
    for lowest in range(len(parts)):
        shown = [text for priority, text in parts if priority >= lowest and text.plain]
        row = Text("  ") + Text.assemble((" · ", "dim")).join(shown)
        if row.cell_len < width:
            break
    return row
