"""Finds the files that a running program has open the way that a database is held open.

Such a program keeps part of the file's state in memory, and writes it back later. Replacing the
file under it loses data. A log, which is only written or only appended to, is not at risk.
"""

import os
import re
import stat
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from refold.events.files import encode_path

_LSOF_LIMIT_S = 10


def files_in_use(workspace: Path) -> dict[str, str]:
    """Map each such file to a description of its process."""
    prefix = f"{os.path.realpath(workspace)}/"
    find = _from_proc if sys.platform == "linux" else _from_lsof
    return {
        encode_path(path.removeprefix(prefix)): f"{encode_path(name)!r} (process {process})"
        for path, name, process in find(prefix)
    }


def _from_proc(prefix: str) -> Iterator[tuple[str, str, str]]:
    """Yield each path, with the name and the id of its process."""
    for process in filter(str.isdecimal, _listing("/proc")):
        for path in _open_for_update(process, prefix):
            with suppress(OSError):
                yield path, os.fsdecode(Path(f"/proc/{process}/comm").read_bytes().strip()), process


def _from_lsof(prefix: str) -> Iterator[tuple[str, str, str]]:
    """Like `_from_proc`, for macOS. lsof prints one field a line, and a file's name comes last."""
    command = ["lsof", "-w", "-n", "-P", "-u", str(os.getuid()), "-F", "pcfatn"]
    environment = {"PATH": "/usr/sbin:/usr/bin", "LC_ALL": "C"}
    fields: dict[bytes, bytes] = {}
    with suppress(OSError, subprocess.TimeoutExpired):
        ran = subprocess.run(command, env=environment, capture_output=True, timeout=_LSOF_LIMIT_S)
        for line in ran.stdout.splitlines():
            fields[line[:1]] = line[1:]
            if line[:1] == b"n" and (fields.get(b"a"), fields.get(b"t")) == (b"u", b"REG"):
                name = re.sub(
                    rb"\\x(\w\w)", lambda found: bytes.fromhex(found[1].decode()), line[1:]
                )
                if (path := os.fsdecode(name)).startswith(prefix):
                    yield path, os.fsdecode(fields[b"c"]), fields[b"p"].decode()


def _open_for_update(process: str, prefix: str) -> Iterator[str]:
    for descriptor in _listing(f"/proc/{process}/fd"):
        link = f"/proc/{process}/fd/{descriptor}"
        with suppress(OSError, IndexError):
            if (path := os.readlink(link)).startswith(prefix):
                details = Path(f"/proc/{process}/fdinfo/{descriptor}").read_bytes()
                flags = int(details.partition(b"flags:")[2].split()[0], 8)
                is_for_update = flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR
                if is_for_update and stat.S_ISREG(os.stat(link).st_mode):
                    yield path


def _listing(folder: str) -> list[str]:
    with suppress(OSError):  # The process has ended, or belongs to another user.
        return os.listdir(folder)
    return []
