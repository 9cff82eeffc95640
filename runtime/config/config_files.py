"""Read small hand-written files, with errors that name the file and the line."""

import json
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from refold.events.errors import UsageError

MAX_FILE_BYTES = 2**20
NOT_THE_PROJECTS = (".git", "node_modules", ".venv", "venv", "site-packages", "__pycache__")
_FOLDER_VARIABLES = {
    ".claude": "CLAUDE_CONFIG_DIR",
    ".codex": "CODEX_HOME",
    ".dscode": "DSCODE_HOME",
    ".pi/agent": "PI_CODING_AGENT_DIR",
}

T = TypeVar("T")


class Unsupported(str):
    """A warning about another agent's setting that refold skips. It is shown only once."""


class SettingsFile(Struct, frozen=True):
    """The contents of a file that was read once. Its methods raise UsageError."""

    path: Path
    content: bytes

    @property
    def text(self) -> str:
        try:
            return self.content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise UsageError(
                f"{self.path}, line {line}: this is not UTF-8. Save it as UTF-8"
            ) from None

    def json(self) -> dict[str, Any]:
        """Parse the file as one JSON object. An empty file counts as an empty object."""
        try:
            found = json.loads(self.text.rstrip() or "{}", object_pairs_hook=self._object)
            msgspec.json.encode(found)  # This rejects strings that a log could not store.
        except json.JSONDecodeError as error:
            problem = error.msg.removesuffix(" at").removesuffix(" starting")
            raise UsageError(f"{self.path}, line {error.lineno}: bad JSON: {problem}") from None
        except RecursionError:
            raise UsageError(f"{self.path}: it is nested too deeply") from None
        except UnicodeEncodeError:
            raise UsageError(f"{self.path}: a \\u escape in it is half of a character") from None
        except ValueError:
            raise UsageError(f"{self.path}: a number in it is too long") from None
        if not isinstance(found, dict):
            raise UsageError(f"{self.path}, line 1: it must hold one JSON object, in braces")
        return found

    def convert(self, value: object, shape: type[T], *names: str) -> T:
        """Convert `value` to the type `shape`. `names` are the keys that lead to it, for errors."""
        try:
            return msgspec.convert(value, shape, strict=False)
        except msgspec.ValidationError as error:
            problem, _, where = str(error).partition(" - at `$")
            keys = (*names, *re.findall(r"\.(\w+)", where))
            raise UsageError(f"{self.place_of(*keys)}: {'.'.join(keys)}: {problem}") from None

    def place_of(self, *strings: str) -> str:
        """Find these JSON strings one after the other, and return the file and line of the last."""
        text, offset = self.text, 0
        for string in strings:
            offset = max(offset, text.find(json.dumps(string, ensure_ascii=False)[:-1], offset))
        return f"{self.path}, line {text.count(chr(10), 0, offset) + 1}"

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Build an object and reject duplicate keys, since a duplicate could drop deny rules."""
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key.strip() in found and found[key.strip()] != value:
                raise UsageError(f"{self.place_of(key)}: {key[:80]!r} is given twice. Merge them")
            found[key.strip()] = value
        return found


def read_file(path: Path) -> SettingsFile | None:
    """Read a file, or return None if it is missing. A pipe or a device is refused unopened."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise UsageError(f"{path} is not a regular file")
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_FILE_BYTES:
                raise UsageError(f"{path} is over 1 MB, which is too large")
            return SettingsFile(path, file.read(size))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def user_folder(environment: Mapping[str, str]) -> Path | None:
    """Return the user's home folder, where other agents keep their settings, if HOME is set."""
    return Path(folder).resolve() if (folder := environment.get("HOME")) else None


def moved_folders(environment: Mapping[str, str]) -> dict[str, Path]:
    """Return the folders of other agents that a variable has moved, by their usual names."""
    home = environment.get("HOME", "~")
    return {
        usual: Path(os.path.realpath(re.sub(r"^~(?=/|$)", lambda _: home, place)))
        for usual, variable in _FOLDER_VARIABLES.items()
        if (place := environment.get(variable, "").strip())
    }
