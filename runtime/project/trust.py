"""Project trust: the user's word that a folder's settings, exactly as they stand, may act."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold.events.access import Access
from refold.events.errors import UsageError
from refold.events.files import encode_path
from refold.events.store.blobs import digest_of
from refold.events.store.disk import read_at_most, storing
from refold.events.store.home import Home
from refold.runtime.config.config_files import SettingsFile, read_file, user_folder
from refold.sandbox.exec.paths import Paths
from refold.sandbox.exec.policy import HiddenPaths

SETTINGS_FILES = (
    ".refold/config.toml",
    ".refold/hooks.json",
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".dscode/hooks.json",
    ".dscode/mcp.json",
    ".codex/config.toml",
    ".mcp.json",
)


class Trusted(Struct, frozen=True):
    """What the user has said of one folder."""

    workspace: str
    files: dict[str, bytes] = {}
    outside: tuple[str, ...] = ()  # Files elsewhere that its instructions may bring in.
    refused: str = ""  # The digest of what they last said no to.


class Project:
    """A workspace's settings files. They are read once, so what acts is what was trusted.

    `files` holds those that exist, by their name in SETTINGS_FILES. None of them may start a
    program, widen a permission or change an address unless `trusted`.
    """

    def __init__(self, workspace: Path, home: Home, environment: Mapping[str, str]) -> None:
        self.workspace, self.home = workspace, home
        self.hidden_paths = HiddenPaths()  # For all work in copies of it.
        self.user_folder = user_folder(environment)
        self.files: dict[str, SettingsFile] = {}
        self.links: dict[str, Path] = {}  # Where those of `files` lead that leave the workspace.
        self.fault: UsageError | None = None  # With a file that cannot be read.
        # In the home folder these files are the user's own, and are read as such.
        names = () if workspace == self.user_folder else SETTINGS_FILES
        for name in names:
            try:
                self._take(name, environment)
            except UsageError as error:
                self.fault = error
        self._record = _read(_record_of(workspace, home)) or Trusted(encode_path(workspace))
        self.trusted = self._contents == self._record.files
        self._wholly = False

    @property
    def files_last_trusted(self) -> dict[str, SettingsFile]:
        return {n: SettingsFile(self.workspace / n, c) for n, c in self._record.files.items()}

    @property
    def is_vouched_for(self) -> bool:
        """Trusted by the user's word, and not merely for having no settings."""
        return self._wholly or (self.trusted and bool(self.files))

    def may_bring_in(self, outside: str) -> bool:
        return self._wholly or (self.trusted and outside in self._record.outside)

    def trust_for_now(self) -> None:
        self.trusted = self._wholly = True

    def trust(self, outside: Iterable[str] = ()) -> None:
        """Until the settings change."""
        self._save(Trusted(self._record.workspace, self._contents, tuple(outside)))
        self.trusted = True

    def refuse(self, outside: Iterable[str]) -> None:
        self._save(replace(self._record, refused=self._digest(outside)))

    def was_refused(self, outside: Iterable[str]) -> bool:
        return self._record.refused == self._digest(outside)

    def _take(self, name: str, environment: Mapping[str, str]) -> None:
        path = self.workspace / name
        if path.parent == self.home.folder:
            return
        if os.path.isfile(path) and not (real := path.resolve()).is_relative_to(self.workspace):
            if Paths(self.workspace, self.home.folder, environment).is_hidden(real, Access()):
                raise UsageError(f"{path} leads to {real}, where secrets are kept. Remove the link")
            self.links[name] = real
        if file := read_file(path):
            self.files[name] = file

    @property
    def _contents(self) -> dict[str, bytes]:
        return {name: file.content for name, file in self.files.items()}

    def _digest(self, outside: Iterable[str]) -> str:
        return digest_of(msgspec.json.encode([self._contents, sorted(outside)]))

    def _save(self, record: Trusted) -> None:
        from refold.events.store.atomic_write import replace_file

        replace_file(_record_of(self.workspace, self.home), msgspec.json.encode(record))
        self._record = record


def trusted_folders(home: Home) -> Iterator[Trusted]:
    records = map(_read, (home.folder / "trust").glob("*.json"))
    return (record for record in records if record and (record.files or record.outside))


def revoke(workspace: Path, home: Home) -> bool:
    """Returns whether the folder was trusted."""
    record = _record_of(workspace, home)
    with storing(record), suppress(FileNotFoundError):
        record.unlink()
        return True
    return False


def _record_of(workspace: Path, home: Home) -> Path:
    return home.folder / "trust" / f"{digest_of(bytes(workspace))[:32]}.json"


def _read(record: Path) -> Trusted | None:
    """A record that is damaged trusts nothing."""
    with suppress(OSError, ValueError):
        return msgspec.json.decode(read_at_most(record, 64), type=Trusted)
    return None
