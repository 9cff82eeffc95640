"""Reading the small files that people write by hand, with errors that name the file and line."""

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

T = TypeVar("T")


class Unsupported(str):
    """A warning about another agent's setting that refold skips. `doctor` does not count it."""


class SettingsFile(Struct, frozen=True):
    """A file as it was read, once. Its methods raise UsageError."""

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
        """The object that the file holds. An empty file holds an empty one."""
        try:
            found = json.loads(self.text.rstrip() or "{}", object_pairs_hook=self._object)
            msgspec.json.encode(found)  # JSON can spell what no log can hold.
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
        """`value`, which stands under the keys `names`, as a `shape`."""
        try:
            return msgspec.convert(value, shape, strict=False)
        except msgspec.ValidationError as error:
            problem, _, where = str(error).partition(" - at `$")
            keys = (*names, *re.findall(r"\.(\w+)", where))
            raise UsageError(f"{self.place_of(*keys)}: {'.'.join(keys)}: {problem}") from None

    def place_of(self, *strings: str) -> str:
        """The file and the line of the last of these JSON strings, each found after the other."""
        text, offset = self.text, 0
        for string in strings:
            offset = max(offset, text.find(json.dumps(string, ensure_ascii=False)[:-1], offset))
        return f"{self.path}, line {text.count(chr(10), 0, offset) + 1}"

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """JSON lets the last of two equal keys win, which could drop a list of deny rules."""
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key.strip() in found and found[key.strip()] != value:
                raise UsageError(f"{self.place_of(key)}: {key[:80]!r} is given twice. Merge them")
            found[key.strip()] = value
        return found


def read_file(path: Path) -> SettingsFile | None:
    """None if there is no such file. A pipe or a device is refused, and never waited for."""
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
    """Where other agents keep the user's files. An environment without HOME has none."""
    return Path(folder).resolve() if (folder := environment.get("HOME")) else None
