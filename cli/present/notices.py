"""What any interface must tell the user as it happens, apart from the work itself."""

from collections.abc import Iterator

from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.cli.present.fixes import Interface, spell
from refold.events import types as ev
from refold.events.errors import Command
from refold.events.files import fate_of, some_paths
from refold.events.state import State
from refold.runtime.loop.decide import attempts_allowed, retry_wait_s


class Notices:
    def __init__(self, interface: Interface = "shell") -> None:
        self._interface = interface
        self._refused_hosts: set[str] = set()
        self._finishing_rollback = False
        self._hook: ev.HookStarted | None = None

    def about(self, event: ev.Event, state: State) -> Iterator[tuple[str, str]]:
        """Lines, each with its style."""
        if isinstance(event, ev.SessionResumed | ev.RollbackStarted):
            self._finishing_rollback = isinstance(event, ev.SessionResumed)
        turn = state.conversation.turn
        match event:
            case ev.ModelFailed() if turn and event.kind != "interrupted":
                reason = one_line(event.message, 300)
                if event.kind == "overflow":
                    yield reason, "yellow"
                elif (wait_s := retry_wait_s(turn)) is not None:
                    attempt = f"attempt {len(turn.failures) + 1} of {attempts_allowed(turn)}"
                    yield f"{reason}; {attempt} in {wait_s:.1f} s", "yellow"
            case ev.ConnectionMade(allowed=False) if event.host not in self._refused_hosts:
                self._refused_hosts.add(event.host)
                allow = spell(self._interface, Command("--allow-host", event.host))
                yield f"Refused a connection. {allow} allows it.", "yellow"
            case ev.HookStarted():
                self._hook = event
            case ev.HookFinished() if news := formatting.hook_news(self._hook, event):
                yield news, "yellow"
            case ev.TaskFinished():
                style = "green" if event.outcome in ("done", "applied") else "yellow"
                yield f"[{event.task}] {event.outcome}: {one_line(event.report, 160)}", style
            case ev.Warned():
                yield event.text, "yellow"
            case ev.JobEnded():
                yield f"Ended: {formatting.describe(event)}", "dim"
            case ev.SessionResumed() if event.torn:
                yield (
                    f"The log's last line was torn. Its {event.torn.size} bytes were set aside "
                    f"as blob {event.torn.blob[:12]}; every whole event is kept.",
                    "yellow",
                )
            case ev.Checkpoint():
                if gaps := formatting.unprotected(event):
                    yield f"Undo will not cover {gaps}", "yellow"
                for path, copy in event.lost.items():
                    yield f"{formatting.name(path)}: {fate_of(copy)}", "red"
            case ev.CompactionStarted():
                yield f"Compacting {state.conversation.tokens:,} tokens of context…", "dim"
            case ev.Compacted():
                yield f"Compacted to about {state.conversation.tokens:,} tokens.", "dim"
            case ev.RolledBack() if self._finishing_rollback:
                yield "Finished a rollback that had been cut off.", "yellow"
                if event.unwritten:
                    yield f"Changed since, so left: {some_paths(event.unwritten)}", "yellow"
            case ev.ContextAdded() if event.memories:
                yield "Recalled " + event.text.partition("\n")[2], "dim"
            case ev.ContextAdded() if event.forgotten:
                yield f"Told the model that memory {event.forgotten} is forgotten.", "dim"
            case ev.ContextAdded(topic="workspace"):
                yield event.text, "yellow"
