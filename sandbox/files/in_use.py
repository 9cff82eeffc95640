"""Finds the files that a running program has open the way that a database is held open.

Such a program keeps part of the file's state in memory, and writes it back later. Replacing the
file under it loses data. A log, which is only written or only appended to, is not at risk.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from refold.events.files import encode_path


def files_in_use(workspace: Path) -> dict[str, str]:
    """Map each such file to a description of its process. Without /proc, there are none."""
    prefix, found = f"{os.path.realpath(workspace)}/", {}
    for process in filter(str.isdecimal, _listing("/proc")):
        for path in _open_for_update(process, prefix):
            with suppress(OSError):
                name = encode_path(os.fsdecode(Path(f"/proc/{process}/comm").read_bytes().strip()))
                found[encode_path(path.removeprefix(prefix))] = f"{name!r} (process {process})"
    return found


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
