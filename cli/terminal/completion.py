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
from refold.cli.terminal import fuzzy
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.screen import Completion, Option
from refold.cli.terminal.slash.registry import BY_NAME, COMMANDS, callable_skills
from refold.cli.terminal.styled_text import label

_MOST_FILES, _FILES_AT_ONCE, _MOST_SHOWN = 200_000, 2000, 50
_COMMAND = re.compile(r"/([\w:.-]*)(?: +(\S*))?")
_MENTION = re.compile(r"(?<![!-~])@([^\s@]{0,200})\Z")  # Chinese has no space before it.


class Completer:
    def __init__(self, app: TerminalApp) -> None:
        self._app = app
        self._files: list[str] = []
        self._query: str | None = None
        self._found: list[str] = []  # The best matches of `_query`.
        self._searching: asyncio.Task[None] | None = None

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
        query = typed.removeprefix("./")
        if query != self._query:
            self._query = query
            if self._searching:
                self._searching.cancel()
            # Until a long list has been searched, offer what is known to match.
            known = dict.fromkeys((*self._found, *self._files[:_FILES_AT_ONCE]))
            self._found = [rank[-1] for rank in fuzzy.best(known, query, _MOST_SHOWN)]
            if len(self._files) > _FILES_AT_ONCE:
                self._searching = asyncio.create_task(self._search(query))
        if query in self._found and not query.endswith("/"):
            return []  # It is already complete, so Enter should send it.
        return [path for path in self._found if path != query]

    async def _search(self, query: str) -> None:
        """Search all files in slices, so that typing does not wait."""
        files = self._files
        ranks: list[fuzzy.Rank] = []
        for start in range(0, len(files), _FILES_AT_ONCE):
            await asyncio.sleep(0)
            ranks += fuzzy.best(files[start : start + _FILES_AT_ONCE], query, _MOST_SHOWN)
        self._found = [rank[-1] for rank in heapq.nsmallest(_MOST_SHOWN, ranks)]
        self._app.screen.suggest()

    def _list_files(self, workspace: Path) -> None:
        loop, home = asyncio.get_running_loop(), self._app.session.home.folder

        def use(paths: list[str]) -> None:
            self._files, self._found, self._query = paths, [], None
            self._app.screen.suggest()

        def walk() -> None:
            from refold.sandbox.browse import Bounds
            from refold.sandbox.git.ignores import Ignores

            root = str(workspace)
            names = Bounds((root,), (str(home),)).names(root, "", Ignores(root), lambda: None)
            paths = _with_folders(list(islice(names, _MOST_FILES)))
            if not loop.is_closed():
                loop.call_soon_threadsafe(use, paths)

        threading.Thread(target=walk, daemon=True).start()


def _with_folders(files: list[str]) -> list[str]:
    folders: set[str] = set()
    for path in files:
        while (path := path.rpartition("/")[0]) and f"{path}/" not in folders:
            folders.add(f"{path}/")
    return [*files, *folders]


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
