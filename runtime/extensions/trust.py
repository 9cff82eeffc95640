"""Project trust: the user's word that a folder's settings, exactly as they stand, may act."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from refold.events.disk import storing
from refold.events.files import encode_path
from refold.events.home import Home
from refold.runtime.extensions.files import SettingsFile, read_file, user_folder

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
    """What the user trusted in one folder."""

    workspace: str
    files: dict[str, bytes] = {}
    outside: tuple[str, ...] = ()  # Files elsewhere that its instructions may bring in.


class Project:
    """A workspace's settings files. They are read once, so what acts is what was trusted.

    `files` holds those that exist, by their name in SETTINGS_FILES. None of them may start a
    program, widen a permission or change an address unless `trusted`.
    """

    def __init__(self, workspace: Path, home: Home, environment: Mapping[str, str]) -> None:
        self.workspace, self._home = workspace, home
        self.files: dict[str, SettingsFile] = {}
        # In the home folder these files are the user's own, and are read as such.
        for name in SETTINGS_FILES if workspace != user_folder(environment) else ():
            path = workspace / name
            if path.parent != home.folder and (file := read_file(path)):
                self.files[name] = file
        self.earlier = _read(_record_of(workspace, home))
        self.trusted = self._contents == (self.earlier.files if self.earlier else {})

    def trust(self, outside: tuple[str, ...] = (), *, remember: bool) -> None:
        """For this process, or with `remember` until the settings change."""
        self.trusted = True
        self.earlier = Trusted(encode_path(self.workspace), self._contents, outside)
        if remember:
            from refold.runtime.replacing import replace_file

            replace_file(_record_of(self.workspace, self._home), msgspec.json.encode(self.earlier))

    @property
    def _contents(self) -> dict[str, bytes]:
        return {name: file.content for name, file in self.files.items()}


def trusted_folders(home: Home) -> Iterator[Trusted]:
    return filter(None, map(_read, (home.folder / "trust").glob("*.json")))


def revoke(workspace: Path, home: Home) -> bool:
    """Returns whether the folder was trusted."""
    record = _record_of(workspace, home)
    with storing(record), suppress(FileNotFoundError):
        record.unlink()
        return True
    return False


def _record_of(workspace: Path, home: Home) -> Path:
    return home.folder / "trust" / f"{hashlib.sha256(bytes(workspace)).hexdigest()[:32]}.json"


def _read(record: Path) -> Trusted | None:
    """A record that is damaged trusts nothing."""
    with suppress(OSError, ValueError):
        return msgspec.json.decode(record.read_bytes(), type=Trusted)
    return None
