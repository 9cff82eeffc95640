"""The rows around the draft: what is going on above it, and the footer below."""

import time
from typing import TYPE_CHECKING

from rich.text import Text

from refold.cli.interactive.completion import Completer
from refold.cli.interactive.ink import ACCENT, cropped, painted, safe
from refold.cli.interactive.screen import Completion, View
from refold.cli.terminal import one_line
from refold.cli.wording import words

if TYPE_CHECKING:
    from refold.cli.interactive.desk import Desk

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MODES = {"plan": ACCENT, "ask": "green", "auto": "dim", "full": "red"}
_QUEUED_ROWS = 4


class Dashboard(View):
    def __init__(self, desk: "Desk") -> None:
        self._desk = desk
        self.completer = Completer(desk)

    @property
    def is_working(self) -> bool:
        return self._desk.working_since is not None

    @property
    def has_queued(self) -> bool:
        return bool(self._desk.session.state.conversation.queued)

    def stop(self) -> None:
        self._desk.stop()

    def completions(self, typed: str) -> list[Completion]:
        return self.completer.complete(typed)

    def live(self) -> list[str]:
        desk, width = self._desk, self._desk.screen.width
        if desk.working_since is None:
            return []
        took_s = time.monotonic() - desk.working_since
        spinner = (f"{_SPINNER[int(took_s * 8) % len(_SPINNER)]} ", ACCENT)
        rest = (f" · {words.duration(took_s)} · Esc to stop", "dim")
        status = Text.assemble(spinner, safe(desk.transcript.activity), rest)
        rows = [*desk.transcript.live(width), Text(), status]
        for queued in desk.session.state.conversation.queued[-_QUEUED_ROWS:]:
            when = "after this turn" if queued.follow_up else "next"
            rows.append(Text.assemble((f"  ↳ {when}: ", "dim"), safe(one_line(queued.text, width))))
        return painted(cropped(row, width) for row in rows)

    def footer(self) -> str:
        desk = self._desk
        state, model, access = desk.session.state, desk.session.models.model, desk.session.access
        spent = state.spent
        share = state.conversation.tokens / max(state.window, 1)
        jobs = desk.session.jobs
        unconfined = access.sandbox == "danger-full-access"
        cost = "cost unknown" if spent.unpriced else words.cost(spent)
        if state.budget.cost is not None:
            cost += f" of ${state.budget.cost:.2f}"
        cached = (
            f"{spent.usage.cache_read / spent.usage.input:.0%} cached" if spent.usage.input else ""
        )
        # Each with its rank: on a narrow terminal the lowest go first.
        parts = [
            (6, safe(model.id, "dim")),
            (2, Text(model.effort, "dim")),
            (8, Text(access.permission, _MODES[access.permission])),
            (7, Text("no sandbox" if unconfined else "", "red")),
            (3, Text(words.counted(len(jobs), "job") if jobs else "", ACCENT)),
            (5, Text(f"{share:.0%} context", "yellow" if share > 0.75 else "dim")),
            (1, Text(cached, "dim")),
            (4, Text(cost, "dim")),
            (0, safe(one_line(state.name, 40), "dim")),
        ]
        for lowest in range(len(parts)):
            shown = [text for rank, text in parts if rank >= lowest and text.plain]
            row = Text("  ") + Text.assemble((" · ", "dim")).join(shown)
            if row.cell_len < desk.screen.width:
                break
        return painted([row])[0]
