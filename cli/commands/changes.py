"""`diff` and `blame`: what the agent changed, and which call wrote a line."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import asdict, replace

from refold.cli.arguments import home, json_option, log_named, typed_from, workspace
from refold.cli.output import STDOUT, one_line, say, say_json, say_lines, tell, waiting, write
from refold.cli.present import formatting
from refold.cli.present.diffs import FileDiff
from refold.events.errors import UsageError
from refold.events.files import FileChange, decode_path, encode_path
from refold.events.log.reader import LogReader
from refold.events.log.subagent_logs import lead_of

if TYPE_CHECKING:
    from refold.runtime.history.origin import Origin
    from refold.sandbox.checkpoints.unified_diff import Contents

_LETTERS = {"added": "A", "deleted": "D", "modified": "M"}


class SelectedSession:
    """A session's state and workspace, for the commands that show its changes."""

    def __init__(self, log: Path) -> None:
        from refold.runtime.history.ignored_files import repository_prefix
        from refold.runtime.history.log import workspace_of
        from refold.runtime.project.keys import Keys

        self.home = home()
        self.state = (reader := LogReader(log)).state()
        self.last_seq = reader.seq
        is_own = self.home.keeps(log)
        self.name = log.stem if is_own else shlex.quote(str(log))
        lead = self.state if (parent := lead_of(log)) == log else LogReader(parent).state()
        self.folder = workspace_of(lead, workspace()) if is_own else workspace()
        self.secrets = Keys(os.environ, self.folder).secrets
        self._prefix = repository_prefix(self.folder)

    def inside(self, typed: str) -> str:
        """Return a typed path relative to the workspace. A path outside it is refused."""
        place = Path(os.path.normpath(typed_from(self.folder) / typed))
        if not place.is_relative_to(self.folder):  # The path may go through a symbolic link.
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


@click.command(options_metavar="[OPTIONS] [SESSION]")
@click.argument("names", nargs=-1, metavar="[PATH]...")
@click.option("--turn", type=int, metavar="N", help="Only this turn of the current branch.")
@click.option("--stat", is_flag=True, help="Only count the lines of each file.")
@click.option("--ignored", "with_ignored", is_flag=True, help="Also ignored files, such as .env.")
@json_option
@waiting("comparing files")
def diff(
    names: tuple[str, ...], turn: int | None, stat: bool, with_ignored: bool, as_json: bool
) -> None:
    """Show what the agent changed, without your own edits.

    Covers what shell commands did, too. Piped, it is a patch that `git apply` takes.
    """
    from refold.runtime.history.later_work import reverted_paths
    from refold.runtime.history.net_diff import applied_in, net_changes

    session, typed = _session_and_paths(names)
    selected = SelectedSession(log_named(session))
    applied = applied_in(selected.state, turn)
    tops = tuple(_path_prefix(selected, name) for name in typed) or ("",)
    net = net_changes(applied, selected.home.blobs, lambda path: f"{path}/".startswith(tops))
    began = applied[0].checkpoint.seq - 1 if applied else 1
    ignored = set() if with_ignored else selected.ignored(net.changes, began)
    changes = [change for change in net.changes if change.path not in ignored]
    mixed = [path for path in net.mixed if path not in ignored]
    # The whole diff has the reverts in it. One turn's diff shows what that turn did.
    done = {} if turn is None else reverted_paths(selected.state)
    reverted = {path for each in applied for path in done.get(each.checkpoint.seq, ())}
    reverted &= {change.path for change in changes if change.is_of_a_file}

    if as_json:
        files = [asdict(file) for file in selected.files(changes, net.contents)]
        if stat:
            files = [{k: v for k, v in file.items() if k != "patch"} for file in files]
        left_out = {"ignored": sorted(ignored), "uncertain": net.uncertain}
        left_out |= {"reverted": sorted(reverted)} if reverted else {}
        say_json({"files": files, "mixed": mixed, **left_out, "uncovered": net.uncovered})
        return
    if stat or os.isatty(STDOUT):
        shown = list(selected.files(changes, net.contents))
        if stat:
            _show_stat(shown)
        else:
            show_patches(shown)
        is_empty = not shown
    else:
        is_empty = not _write_patch(selected, changes, net.contents)
    notes = {
        "The agent built on your edits, so some of them are included": formatting.names(mixed),
        "These changes have since been reverted": formatting.names(reverted),
        "Left out as ignored (--ignored includes them)": formatting.names(ignored),
        "Left out, since who changed them is uncertain": formatting.names(net.uncertain),
        "Touched, but not covered by checkpoints": formatting.uncovered_list(net.uncovered),
    }
    if is_empty:
        tell("No changes by the agent to show.", "dim")
    for note, paths in notes.items():
        if paths:
            tell(f"{note}: {paths}", "yellow")


def _session_and_paths(names: Sequence[str]) -> tuple[str, Sequence[str]]:
    first = names[0] if names else "last"
    is_id = re.fullmatch("[0-9a-f]*", first) and not os.path.lexists(workspace() / first)
    is_log = first.endswith(".jsonl") or os.path.isfile(home().log_path(os.path.basename(first)))
    return (first, names[1:]) if first == "last" or is_id or is_log else ("last", names)


def _path_prefix(selected: SelectedSession, typed: str) -> str:
    path = encode_path(selected.inside(typed))
    prefix = "" if path == "." else f"{path}/"
    logged = (c.path for checkpoint in selected.state.files.checkpoints for c in checkpoint.records)
    exists = os.path.lexists(selected.folder / decode_path(path))
    if not exists and not any(f"{each}/".startswith(prefix) for each in logged):
        raise UsageError(f"there is no session or path {typed!r}")
    return prefix


def _write_patch(
    selected: SelectedSession, changes: Sequence[FileChange], contents: "Contents"
) -> bool:
    """Write the patch once all of it is built, so that a missing blob cannot leave half of it."""
    patches = {change.path: selected.patch(change, contents, binary=True) for change in changes}
    for patch in patches.values():
        write(patch)
    keys = [key.encode(errors="replace") for key in selected.secrets]
    if holding := [path for path, patch in patches.items() if any(key in patch for key in keys)]:
        tell(f"This patch holds a provider key, in: {formatting.names(holding)}", "red")
    return any(patches.values())


def _show_stat(files: Sequence[FileDiff]) -> None:
    for file in files:
        size = "binary" if file.binary else f"+{file.added} -{file.removed}"
        say(f"{_LETTERS[file.status]} {formatting.name(file.path)} ({size})")
    if files:
        added = sum(f.added for f in files)
        removed = sum(f.removed for f in files)
        say(f"{formatting.counted(len(files), 'file')}, +{added:,} -{removed:,}", "bold")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@json_option
@waiting("searching sessions")
def blame(file: Path, as_json: bool) -> None:
    """Show which prompt and call wrote each line of a file.

    Looks through all of this project's sessions, and then its git notes. Lines that no agent wrote
    are left out.
    """
    from refold.runtime.history.blame import blame as blame_file
    from refold.runtime.project.keys import Keys

    found = blame_file(workspace() / file, home())
    lines = found.lines
    for secrets in (Keys(os.environ, folder).secrets for folder in found.workspaces):
        lines = [replace(line, text=secrets.mask(line.text)) for line in lines]
    if as_json:
        say_json([{"line": line.number, "text": line.text} | asdict(line.origin) for line in lines])
    else:
        for origin, written in groupby(lines, key=lambda line: line.origin):
            if origin.commit:
                prompt = origin.prompt or "(the note has no prompt)"
                say(f"{one_line(origin.session)}: {one_line(prompt)}", "bold")
                agent = one_line(f"{origin.model} in {origin.tool}")
                say(f"{agent}, says the git note of {origin.commit[:10]}", "dim")
            else:
                say(f"{origin.session} turn {origin.turn}: {one_line(origin.prompt)}", "bold")
                say(f"{origin.model}, {call_of(origin)}", "dim")
            say("\n".join(f"{line.number:>6}  {line.text}" for line in written))
        tell(f"An agent wrote {len(lines):,} of {formatting.counted(found.total, 'line')}.", "dim")
    for problem in found.problems:
        tell(f"Some lines may not be attributed: {problem}", "yellow")
