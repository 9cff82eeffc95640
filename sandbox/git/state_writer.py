"""Writes refs, the index, the stash and an operation's files, under git's own locks."""

import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from refold.events.errors import RefoldError
from refold.events.files import decode_path
from refold.events.git_changes import GitChange
from refold.events.store.disk import sync_file
from refold.sandbox.files.safe_read import read_file
from refold.sandbox.git.state import OPERATION_FILE, RESTORED_REF, GitState, to_bytes

# A lock with this content was left by a killed refold. A live one holds the workspace's lock.
_OWN_LOCK = b"refold\n"
_LOCK_WAIT_S = 2


class StateWriter:
    def __init__(self, state: GitState) -> None:
        self._state, self._repository = state, state.repository
        self._packed = self._repository.common_dir / "packed-refs"
        self._drafts = self._repository.git_dir / "refold-drafts"

    @contextmanager
    def locked(self, changes: Iterable[GitChange]) -> Iterator[None]:
        """Keep git from changing any of these values. Raises RefoldError if a write fails."""
        files = {self._file(GitChange("ref", "HEAD")), self._packed}
        files.update(self._file(change) for change in changes if change.part != "operation")
        try:
            with ExitStack() as held:
                for file in sorted(files):
                    held.enter_context(self._lock(file))
                shutil.rmtree(self._drafts, ignore_errors=True)  # A killed refold may have left it.
                yield
        except OSError as error:
            raise RefoldError(f"cannot write git's data: {error}") from error

    def write(self, changes: Sequence[GitChange], reason: str) -> None:
        """Give each value its `after`. All new content is on disk before any file is replaced."""
        files = self._contents(changes)
        old_head, old_branch = self._repository.head()
        self._drafts.mkdir()
        try:
            drafts = {
                file: self._draft(str(number), file, content)
                for number, (file, content) in enumerate(files.items())
                if content is not None
            }
            for file in files:
                if file in drafts:
                    self._checked(file).parent.mkdir(parents=True, exist_ok=True)
                    drafts[file].replace(file)
                else:
                    self._remove(file)
        finally:
            shutil.rmtree(self._drafts, ignore_errors=True)
        # The reflogs keep the commits that were taken off from being pruned.
        for change in changes:
            if change.part == "ref" and change.name.startswith("refs/heads/") and change.after:
                self._log(self._log_of(change.name), change.before, change.after, reason)
        head, branch = self._repository.head()
        if branch != old_branch:  # `git switch -` and `git status` look for these very words.
            reason = f"checkout: moving from {old_branch or old_head} to {branch or head}"
        if (head, branch) != (old_head, old_branch):
            self._log(self._repository.git_dir / "logs/HEAD", old_head, head, reason)

    def _contents(self, changes: Sequence[GitChange]) -> dict[Path, bytes | None]:
        """Return each file's new content, in an order that keeps the repository valid."""
        files: dict[Path, bytes | None] = {}
        refs = [change for change in changes if change.part == "ref"]
        for change in sorted(refs, key=lambda change: change.name == "HEAD"):
            if change.after:
                files[self._file(change)] = to_bytes(f"{change.after}\n")
        gone = [change.name for change in refs if not change.after]
        if staged := {to_bytes(c.name): c.after for c in changes if c.part == "index"}:
            files[Path(self._repository.index)] = self._state.index().with_values(staged)
        for change in changes:
            if change.part == "operation":
                files[self._file(change)] = None if change.after is None else to_bytes(change.after)
            elif change.part == "stash" and change.after:
                entries = change.after.split("\n")
                ids = [entry.partition(" ")[0] for entry in entries]
                lines = map("{} {}\n".format, ["0" * len(ids[0]), *ids], entries)
                files[self._file(change)] = to_bytes(f"{ids[-1]}\n")
                files[self._state.stash_log] = to_bytes("".join(lines))
            elif change.part == "stash":
                gone.append("refs/stash")
        if packed := [name for name in gone if self._state.packed_ref(name)]:
            names = b"|".join(re.escape(to_bytes(name)) for name in packed)
            entry = rb"(?m)^[0-9a-f]+ (%b)\r?\n(\^[0-9a-f]+\r?\n)?" % names
            files[self._packed] = re.sub(entry, b"", read_file(self._packed))
        for name in gone:
            files[Path(self._repository.ref_path(decode_path(name)))] = None
            files[self._log_of(name)] = None
        return files

    def _file(self, change: GitChange) -> Path:
        if change.part == "index":
            return Path(self._repository.index)
        if change.part == "stash":
            return self._repository.common_dir / "refs/stash"
        if not (RESTORED_REF if change.part == "ref" else OPERATION_FILE).fullmatch(change.name):
            raise RefoldError(f"{change.name[:100]!r} is not a part of git that refold restores")
        return Path(self._repository.ref_path(decode_path(change.name)))

    def _log_of(self, name: str) -> Path:
        return self._repository.common_dir / "logs" / decode_path(name)

    def _draft(self, name: str, file: Path, content: bytes) -> Path:
        draft = self._drafts / name
        with draft.open("xb") as opened:
            opened.write(content)
            opened.flush()
            sync_file(opened.fileno())
        if self._checked(file).is_file():
            # git trusts an entry's recorded time only if the index is newer, so it keeps its time.
            (shutil.copystat if file.name == "index" else shutil.copymode)(file, draft)
        return draft

    def _log(self, file: Path, old: str | None, new: str | None, reason: str) -> None:
        zero = "0" * 2 * self._repository.id_bytes()
        line = f"{old or zero} {new or zero} refold <> {int(time.time())} +0000\t{reason}\n"
        with suppress(OSError, RefoldError):  # The refs have moved, so it is too late to fail.
            self._checked(file).parent.mkdir(parents=True, exist_ok=True)
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(file, flags, 0o666), "wb") as log:
                log.write(to_bytes(line))

    @contextmanager
    def _lock(self, file: Path) -> Iterator[None]:
        lock, deadline = self._checked(Path(f"{file}.lock")), time.monotonic() + _LOCK_WAIT_S
        lock.parent.mkdir(parents=True, exist_ok=True)
        # It is linked into place, so that a kill cannot leave a lock without the mark.
        marked = self._repository.git_dir / "refold.mark"
        marked.unlink(missing_ok=True)
        with marked.open("xb") as opened:
            opened.write(_OWN_LOCK)
        try:
            while read_file(lock, os.O_NOFOLLOW) != _OWN_LOCK:
                with suppress(FileExistsError):
                    os.link(marked, lock)
                    break
                if time.monotonic() > deadline:
                    raise RefoldError(
                        f"git is using this repository: {lock} exists",
                        "Wait for it to finish. If no git is running, delete that file",
                    )
                time.sleep(0.02)
        finally:
            marked.unlink()
        try:
            yield
        finally:
            self._remove(lock)

    def _remove(self, file: Path) -> None:
        """Delete a file, and the folders that only it needed. git expects none to be left."""
        self._checked(file).unlink(missing_ok=True)
        lasting = (self._repository.git_dir, self._repository.common_dir)
        with suppress(OSError):
            for folder in file.parents:
                if folder in lasting or folder.name in ("refs", "heads", "tags", "logs"):
                    break
                folder.rmdir()

    def _checked(self, file: Path) -> Path:
        """Refuse a path that a command has redirected with a symbolic link."""
        top = Path(os.path.realpath(self._repository.common_dir))
        if not Path(os.path.realpath(file.parent)).is_relative_to(top):
            raise RefoldError(f"{file} is behind a symbolic link, so refold does not write it")
        return file
