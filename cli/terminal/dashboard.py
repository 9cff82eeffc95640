"""Draws the rows around the input box: the work in progress above it, and the footer below."""

import time

from rich.text import Text

from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.completion import Completer
from refold.cli.terminal.screen import Completion, View
from refold.cli.terminal.styled_text import ACCENT, cropped, painted, safe

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MODES = {"plan": ACCENT, "ask": "green", "auto": "dim", "full": "red"}
_QUEUED_ROWS = 4


class Dashboard(View):
    def __init__(self, app: TerminalApp) -> None:
        self._app = app
        self._completer = Completer(app)

    @property
    def is_working(self) -> bool:
        return self._app.working_since is not None

    @property
    def has_queued(self) -> bool:
        return bool(self._app.session.state.conversation.queued)

    def stop(self) -> None:
        self._app.stop()

    def completions(self, typed: str) -> list[Completion]:
        return self._completer.complete(typed)

    def live(self) -> list[str]:
        app, width = self._app, self._app.screen.width
        if app.working_since is None:
            return []
        took_s = time.monotonic() - app.working_since
        spinner = (f"{_SPINNER[int(took_s * 8) % len(_SPINNER)]} ", ACCENT)
        rest = (f" · {formatting.duration(took_s)} · Esc to stop", "dim")
        status = Text.assemble(spinner, safe(app.transcript.activity), rest)
        rows = [*app.transcript.live(width), Text(), status]
        for queued in app.session.state.conversation.queued[-_QUEUED_ROWS:]:
            when = "after this turn" if queued.follow_up else "next"
            rows.append(Text.assemble((f"  ↳ {when}: ", "dim"), safe(one_line(queued.text, width))))
        return painted(cropped(row, width) for row in rows)

    def footer(self) -> str:
        app = self._app
        state, model, access = app.session.state, app.session.models.model, app.session.access
        spent = state.spent
        share = state.conversation.tokens / max(state.window, 1)
        jobs = app.session.jobs
        unconfined = access.sandbox == "danger-full-access"
        cost = "cost unknown" if spent.unpriced else formatting.cost(spent)
        if state.budget.cost is not None:
            cost += f" of ${state.budget.cost:.2f}"
        cached = (
            f"{spent.usage.cache_read / spent.usage.input:.0%} cached" if spent.usage.input else ""
        )
        # Each part has a priority. A narrow terminal drops the lowest first.
        parts = [
            (6, safe(model.id, "dim")),
            (2, Text(f"effort {model.effort}", "dim")),
            (8, Text(f"permissions {access.permission}", _MODES[access.permission])),
            (7, Text("no sandbox" if unconfined else "", "red")),
            (3, Text(formatting.counted(len(jobs), "job") if jobs else "", ACCENT)),
            (5, Text(f"{share:.0%} context", "yellow" if share > 0.75 else "dim")),
            (1, Text(cached, "dim")),
            (4, Text(cost, "dim")),
            (0, safe(one_line(state.name, 40), "dim")),
        ]
        for lowest in range(len(parts)):
            shown = [text for priority, text in parts if priority >= lowest and text.plain]
            row = Text("  ") + Text.assemble((" · ", "dim")).join(shown)
            if row.cell_len < app.screen.width:
                break
        return painted([row])[0]
