"""Read files for the model's context, if they may be read, and record any problems."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from refold.events.errors import UsageError
from refold.events.files import encode_path, shown_path
from refold.runtime.config.config_files import read_file
from refold.runtime.project.trust import Trust
from refold.sandbox.files.globs import expand_braces

MAX_ENTRIES = 2000  # The most entries that are examined in one folder of skills, rules or roles.
_MAX_DEPTH = 5
_MAX_PATTERNS = 1000


class InstructionReader:
    def __init__(self, trust: Trust, is_hidden: Callable[[Path], bool]) -> None:
        self.trust, self._is_hidden = trust, is_hidden
        self.folders = trust.folders
        self.problems: dict[str, None] = {}
        self.outside: dict[str, None] = {}  # The files outside the project that it imports.
        self.rule_folders: dict[Path, list[tuple[Path, tuple[str, ...]]]] = {}  # A cache.

    def read(self, path: Path, *, is_users: bool) -> str | None:
        """Return a file's text with LF line endings, or None if it is missing or not allowed."""
        real = Path(os.path.realpath(path))
        if not os.path.isfile(real):
            return None
        try:
            self._check_readable(path, real, is_users)
            file = read_file(path)
            return as_note(file.text) if file else None
        except UsageError as error:
            self.skip(str(error))
            return None

    def skip(self, why: str) -> None:
        self.problems[f"skipped: {why}"] = None

    def note(self, warning: str) -> None:
        self.problems[warning] = None

    def markdown_files(self, top: Path) -> Iterator[Path]:
        """Yield the Markdown files in a folder and its subfolders. Links are followed."""
        waiting = [top]
        for count, path in enumerate(waiting):
            if count > MAX_ENTRIES:
                self.skip(f"all but the first {MAX_ENTRIES:,} entries of {top}")
                return
            if path.suffix == ".md":
                yield path
            elif len(path.parts) - len(top.parts) < _MAX_DEPTH:
                with suppress(OSError):
                    waiting += [path / n for n in sorted(os.listdir(path)) if n[0] != "."]

    def rules(self, top: Path, *, is_users: bool) -> list[tuple[Path, tuple[str, ...]]]:
        """Return the rule files in a folder, each with the patterns of the paths that it is for."""
        if top not in self.rule_folders:
            self.rule_folders[top] = [
                (path, _scope_of(self.read(path, is_users=is_users) or ""))
                for path in self.markdown_files(top)
            ]
        return self.rule_folders[top]

    def name_of(self, path: Path) -> str:
        """Return the path as a command in the workspace would write it."""
        workspace = self.trust.workspace
        return shown_path(encode_path(str(path).removeprefix(f"{workspace}/")))

    def _check_readable(self, path: Path, real: Path, is_users: bool) -> None:
        # Commands cannot see $REFOLD_HOME, but the user's own instructions are kept there.
        home = self.trust.home.folder
        is_kept = is_users and real.suffix == ".md" and real.is_relative_to(home)
        if not is_kept and self._is_hidden(real):
            raise UsageError(f"{path} is hidden from the model")
        if not (is_users or real.is_relative_to(self.folders[0])):
            name = encode_path(real)
            self.outside[name] = None
            if not self.trust.may_import(name):
                raise UsageError(f"{real} is outside the project, which is not trusted with it")


def as_note(text: str) -> str:
    """Escape a text, so that it cannot close its note and pose as refold or the user."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("refold_note>", "refold_note&gt;")


def _scope_of(rule: str) -> tuple[str, ...]:
    """Return the patterns in a rule's `paths` field, with their braces expanded."""
    from refold.runtime.project import front_matter

    try:
        fields = front_matter.split(rule)[0]
    except ValueError:
        return ()
    patterns = (each.lstrip("/") for each in front_matter.items(fields.get("paths", "")))
    return tuple(islice(chain.from_iterable(map(expand_braces, patterns)), _MAX_PATTERNS))
