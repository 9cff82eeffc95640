"""Completes /commands, their arguments and @files."""

import asyncio
import heapq
import os
import re
import threading
from itertools import islice
from pathlib import Path

from refold.cli.output import plain
from refold.cli.present import formatting
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.screen import Completion, Option
from refold.cli.terminal.slash.registry import BY_NAME, COMMANDS, callable_skills
from refold.cli.terminal.styled_text import label

_MOST_FILES, _MOST_SHOWN = 50_000, 50
_COMMAND = re.compile(r"/([\w:.-]*)(?: +(\S*))?")
_MENTION = re.compile(r"(?<![!-~])@([^\s@]{0,200})\Z")  # Chinese has no space before it.


class Completer:
    def __init__(self, app: TerminalApp) -> None:
        self._app = app
        self._files: list[str] = []

    def complete(self, typed: str) -> list[Completion]:
        if command := _COMMAND.fullmatch(typed):
            name, argument = command.groups()
            return self._commands(name) if argument is None else self._values(name, argument)
        if mention := _MENTION.search(typed[-202:]):
            is_glued = typed[: -len(mention[0])][-1:].strip() != ""
            return [
                Completion(
                    Option(plain(formatting.name(path))), len(mention[0]), _mention(path, is_glued)
                )
                for path in self._paths(mention[1])
            ]
        return []

    def _commands(self, start: str) -> list[Completion]:
        fitting = [c for c in COMMANDS if any(n.startswith(start) for n in (c.name, *c.aliases))]
        fitting.sort(key=lambda command: start not in (command.name, *command.aliases))
        return [
            Completion(Option(f"/{c.name}", c.summary), len(start), c.name, sends=True)
            for c in fitting
        ] + [
            Completion(Option(label(f"/{name}"), label(skill.description)), len(start), name, True)
            for name, skill in callable_skills(self._app).items()
            if name.startswith(start)
        ]

    def _values(self, name: str, start: str) -> list[Completion]:
        values = BY_NAME[name].values(self._app) if name in BY_NAME else ()
        fitting = [value for value in values if value.startswith(start)]
        if start in fitting:
            return []  # It is already complete, so Enter should send it.
        return [Completion(Option(plain(value)), len(start), value) for value in fitting]

    def _paths(self, typed: str) -> list[str]:
        workspace = self._app.session.workspace
        if typed.startswith(("/", "~", "../")):
            return _outside_paths(workspace, typed)
        if self._app.files_may_have_changed:
            self._app.files_may_have_changed = False
            self._list_files(workspace)
        if typed in self._files:
            return []  # It is already complete, so Enter should send it.
        wanted = typed.casefold()
        found = (path for path in self._files if wanted in path.casefold())

        def rank(path: str) -> tuple[bool, int, int]:
            return (
                not os.path.basename(path).casefold().startswith(wanted),
                path.count("/"),
                len(path),
            )

        return heapq.nsmallest(_MOST_SHOWN, islice(found, 5000), key=rank)

    def _list_files(self, workspace: Path) -> None:
        loop = asyncio.get_running_loop()

        def walk() -> None:
            from refold.sandbox.browse import Bounds

            paths = Bounds((str(workspace),), (str(self._app.session.home.folder),)).walk(
                workspace, ""
            )
            top = len(os.path.join(workspace, ""))
            self._files = [str(path)[top:] for path in islice(paths, _MOST_FILES)]
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._app.screen.suggest)

        threading.Thread(target=walk, daemon=True).start()


def _outside_paths(workspace: Path, typed: str) -> list[str]:
    """Complete a path outside the project, one folder at a time, as a shell does."""
    folder, start = os.path.split(typed)
    try:
        with os.scandir(workspace / os.path.expanduser(folder)) as entries:
            fitting = [e for e in islice(entries, _MOST_FILES) if e.name.startswith(start)]
            names = sorted(entry.name + "/" * entry.is_dir() for entry in fitting)
    except (OSError, ValueError):
        return []
    return [] if start in names else [os.path.join(folder, name) for name in names[:_MOST_SHOWN]]


def _mention(path: str, is_glued: bool) -> str:
    escaped = path.replace(" ", "\\ ")
    before = " " if is_glued else ""
    after = "" if path.endswith("/") else " "
    return f"{before}@{escaped}{after}"
