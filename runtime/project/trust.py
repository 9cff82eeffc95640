"""Project trust: the user's consent that a folder's settings files, as they are now, may apply."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold.events.access import Access
from refold.events.errors import UsageError
from refold.events.files import decode_path, encode_path
from refold.events.store.blobs import digest_of
from refold.events.store.disk import read_at_most, storing
from refold.events.store.home import Home
from refold.runtime.config.config_files import SettingsFile, moved_folders, read_file, user_folder
from refold.sandbox.exec.paths import Paths

SETTINGS_FILES = (
    ".refold/config.toml",
    ".refold/hooks.json",
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".dscode/hooks.json",
    ".dscode/mcp.json",
    ".codex/config.toml",
    ".codex/hooks.json",
    ".mcp.json",
)


class TrustRecord(Struct, frozen=True):
    """The user's stored answer for one folder."""

    workspace: str
    files: dict[str, bytes] = {}  # The contents that were trusted.
    outside: tuple[str, ...] = ()  # Files outside the project that its instructions may import.
    refused: str = ""  # The digest of what the user last refused.
    replaced: tuple[dict[str, bytes], ...] = ()  # Untrusted contents that the agent has changed.


class Trust(Struct, frozen=True):
    """A project's settings files, and whether the user trusts them.

    The files are read once, so the contents that apply are the contents that were trusted.
    Untrusted files cannot start a program, widen a permission or change an address.
    """

    workspace: Path
    home: Home
    user_folder: Path | None
    files: Mapping[str, SettingsFile]  # Those of SETTINGS_FILES that exist.
    links: Mapping[str, Path]  # The targets of the files that are links out of the workspace.
    places: frozenset[Path]  # The files, their targets if they are links, and the folders above.
    error: UsageError | None  # Set if a file could not be read.
    record: TrustRecord
    complete: bool  # Everything is trusted for this process, as with `--trust`.
    moved: Mapping[str, Path]  # The folders of other agents that a variable puts elsewhere.

    @classmethod
    def read(
        cls, workspace: Path, home: Home, environment: Mapping[str, str], *, complete: bool = False
    ) -> Self:
        files: dict[str, SettingsFile] = {}
        links: dict[str, Path] = {}
        user, error = user_folder(environment), None
        # In the user's home folder these files are the user's own settings, not a project's.
        for name in () if workspace == user else SETTINGS_FILES:
            path = workspace / name
            if path.parent == home.folder:
                continue
            try:
                if os.path.isfile(path) and not (real := path.resolve()).is_relative_to(workspace):
                    if Paths(workspace, home.folder, environment).is_hidden(real, Access()):
                        cause = f"{path} leads to {real}, where secrets are kept"
                        raise UsageError(cause, "Remove the link")
                    links[name] = real
                if file := read_file(path):
                    files[name] = file
            except UsageError as unreadable:
                error = unreadable
        record = _read(_record_path(workspace, home)) or TrustRecord(encode_path(workspace))
        ends = [end for file in files.values() for end in (file.path, file.path.resolve())]
        places = frozenset(each for end in ends for each in (end, *end.parents))
        moved = moved_folders(environment)
        return cls(workspace, home, user, files, links, places, error, record, complete, moved)

    @property
    def trusted(self) -> bool:
        """Whether the files may apply. This is also true of a project that has none."""
        return self.complete or self._contents == self.record.files

    @property
    def is_explicit(self) -> bool:
        """Whether the user has really said that they trust this project."""
        return self.complete or (self.trusted and bool(self.files))

    @property
    def files_last_trusted(self) -> dict[str, SettingsFile]:
        return self._as_files(self.record.files)

    @property
    def files_replaced(self) -> list[dict[str, SettingsFile]]:
        """The versions of the files that the agent has changed since the user last trusted them."""
        return [] if self.complete else list(map(self._as_files, self.record.replaced))

    @property
    def folders(self) -> list[Path]:
        """The folders from the repository's root down to the workspace.

        The home folder is never a root, even if it is a repository of dotfiles.
        """
        folders = []
        for folder in (self.workspace, *self.workspace.parents):
            if self.user_folder and self.user_folder.is_relative_to(folder):
                break
            folders.append(folder)
            if os.path.exists(folder / ".git"):
                return folders[::-1]
        return [self.workspace]

    def user_paths(self, *names: str) -> list[Path]:
        """Return where the user's files are, given their usual places in the home folder."""
        paths = []
        for name in names:
            if usual := next((f for f in self.moved if f"{name}/".startswith(f"{f}/")), None):
                paths.append(self.moved[usual] / name.removeprefix(usual).lstrip("/"))
            elif self.user_folder:
                paths.append(self.user_folder / name)
        return paths

    def may_import(self, outside: str) -> bool:
        """Return whether the project's instructions may import this file from outside it."""
        return self.complete or (self.trusted and outside in self.record.outside)

    def grant(self, outside: Iterable[str] = ()) -> Self:
        """Store the user's trust, which lasts until the files change, and return the new value."""
        return self._save(TrustRecord(self.record.workspace, self._contents, tuple(outside)))

    def refuse(self, outside: Iterable[str]) -> Self:
        """Store the user's refusal, so that they are not asked again until the files change."""
        return self._save(replace(self.record, refused=self._digest(outside)))

    def note_changes(self, paths: Iterable[str]) -> None:
        """Remember the files as they were read, if these changed paths can affect any of them."""
        changed = (self.workspace / decode_path(path) for path in paths)
        if self._contents in ({}, self.record.files) or self.places.isdisjoint(changed):
            return
        record = _read(_record_path(self.workspace, self.home)) or self.record
        if self._contents not in record.replaced:
            self._save(replace(record, replaced=(*record.replaced, self._contents)))

    def was_refused(self, outside: Iterable[str]) -> bool:
        return self.record.refused == self._digest(outside)

    @property
    def _contents(self) -> dict[str, bytes]:
        return {name: file.content for name, file in self.files.items()}

    def _as_files(self, contents: Mapping[str, bytes]) -> dict[str, SettingsFile]:
        return {name: SettingsFile(self.workspace / name, each) for name, each in contents.items()}

    def _digest(self, outside: Iterable[str]) -> str:
        return digest_of(msgspec.json.encode([self._contents, sorted(outside)]))

    def _save(self, record: TrustRecord) -> Self:
        from refold.events.store.atomic_write import replace_file

        replace_file(_record_path(self.workspace, self.home), msgspec.json.encode(record))
        return replace(self, record=record)


def trusted_folders(home: Home) -> Iterator[TrustRecord]:
    records = map(_read, (home.folder / "trust").glob("*.json"))
    return (record for record in records if record and (record.files or record.outside))


def revoke(workspace: Path, home: Home) -> bool:
    """Delete a folder's trust record. Return whether it had one."""
    path = _record_path(workspace, home)
    with storing(path), suppress(FileNotFoundError):
        path.unlink()
        return True
    return False


def _record_path(workspace: Path, home: Home) -> Path:
    return home.folder / "trust" / f"{digest_of(bytes(workspace))[:32]}.json"


def _read(path: Path) -> TrustRecord | None:
    """Return the record, or None if it is missing or damaged."""
    with suppress(OSError, ValueError):
        return msgspec.json.decode(read_at_most(path, 64), type=TrustRecord)
    return None
