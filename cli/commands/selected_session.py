"""What `diff`, `blame` and `bisect` share: the session in question, and showing its changes."""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from refold.cli.arguments import home, typed_from, workspace
from refold.cli.output import one_line, say_lines
from refold.cli.present.diffs import FileDiff
from refold.events.errors import UsageError
from refold.events.files import FileChange
from refold.events.log.reader import LogReader
from refold.events.log.subagent_logs import lead_of

if TYPE_CHECKING:
    from refold.runtime.history.origin import Origin
    from refold.sandbox.checkpoints.unified_diff import Contents


class SelectedSession:
    """A session, and the folder that it is about."""

    def __init__(self, log: Path) -> None:
        from refold.runtime.history.ignored_files import repository_prefix
        from refold.runtime.history.log import workspace_of
        from refold.runtime.project.keys import Keys

        self.home = home()
        self.state = LogReader(log).state()
        is_own = self.home.keeps(log)
        self.name = log.stem if is_own else shlex.quote(str(log))
        lead = self.state if (parent := lead_of(log)) == log else LogReader(parent).state()
        self.folder = workspace_of(lead, workspace()) if is_own else workspace()
        self.secrets = Keys(os.environ, self.folder).secrets
        self._prefix = repository_prefix(self.folder)

    def inside(self, typed: str) -> str:
        place = Path(os.path.normpath(typed_from(self.folder) / typed))
        if not place.is_relative_to(self.folder):  # It may be spelled through a link.
            place = Path(os.path.realpath(place))
        if not place.is_relative_to(self.folder):
            raise UsageError(f"{typed} is outside the session's folder, {self.folder}")
        return os.fspath(place.relative_to(self.folder))

    def ignored(self, changes: Iterable[FileChange], seq: int) -> set[str]:
        from refold.runtime.history.ignored_files import ignored_among

        files = [c.path for c in changes if c.is_of_a_file]
        return ignored_among(files, self.folder, self.state, seq, self.home.blobs)

    def patch(self, change: FileChange, contents: "Contents", *, binary: bool) -> bytes:
        from refold.sandbox.checkpoints.unified_diff import file_diff

        return file_diff(replace(change, path=self._prefix + change.path), contents, binary=binary)

    def files(self, changes: Sequence[FileChange], contents: "Contents") -> Iterator[FileDiff]:
        for change in changes:
            patch = self.patch(change, contents, binary=False).decode(errors="replace")
            if patch := self.secrets.mask(patch):
                yield FileDiff.parse(change.path, patch)


def show_patches(files: Iterable[FileDiff]) -> None:
    for file in files:
        say_lines(file.styled_lines())


def call_of(origin: "Origin") -> str:
    command = f": {one_line(origin.command)}" if origin.command else ""
    task = f": task {origin.task}, by subagent {origin.subagent}" if origin.task else ""
    return f"event {origin.seq}, {origin.tool}{command}{task}"
