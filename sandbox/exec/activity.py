"""Reads from /proc what a command's processes are doing."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from refold.sandbox.process_mark import owner_of

_LISTENING = "0A"
_READ_CALLS = {"x86_64": ("0", "19"), "aarch64": ("63", "65")}  # read and readv.


class Activity(NamedTuple):
    cpu_s: float = 0  # Including the children that have ended.
    is_running: bool = False  # A process is using the processor or the disk, or waiting for them.
    ports: frozenset[int] = frozenset()  # The TCP ports that it listens on.
    reads_input: bool = False  # A process is blocked reading the command's input.


def activity_of(supervisor: int, owner: int) -> Activity:
    """Describe the processes under `supervisor` that are marked with `owner`. Linux only."""
    if sys.platform != "linux" or not owner:
        return Activity()
    ticks, is_running, reads_input = 0, False, False
    sockets: set[str] = set()
    tables: dict[str, Path] = {}  # One process for each network namespace.
    for pid in _descendants(supervisor):
        folder = Path(f"/proc/{pid}")
        with suppress(OSError, IndexError, ValueError):
            if owner_of(pid) != owner:
                continue
            status = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            ticks += sum(map(int, status[11:15]))
            is_running |= status[0] in (b"R", b"D")
            links = dict(_descriptors(folder))
            sockets.update(link[8:-1] for link in links.values() if link.startswith("socket:["))
            tables[os.readlink(folder / "ns/net")] = folder / "net"
            number, descriptor = (folder / "syscall").read_text().split()[:2]
            if number in _READ_CALLS.get(os.uname().machine, ()):
                reads_input |= links.get(int(descriptor, 16), "").startswith(
                    ("/dev/pts", "/dev/tty")
                )
    ports = frozenset(port for table in tables.values() for port in _ports(table, sockets))
    return Activity(ticks / os.sysconf("SC_CLK_TCK"), is_running, ports, reads_input)


def _descendants(pid: int) -> list[int]:
    found = [pid]
    for parent in found:  # The loop also visits the items that it appends.
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                found += map(
                    int, Path(f"/proc/{parent}/task/{thread}/children").read_text().split()
                )
    return found[1:]


def _descriptors(folder: Path) -> Iterator[tuple[int, str]]:
    for name in os.listdir(folder / "fd"):
        with suppress(OSError):
            yield int(name), os.readlink(f"{folder}/fd/{name}")


def _ports(tables: Path, sockets: set[str]) -> Iterator[int]:
    for name in ("tcp", "tcp6") if sockets else ():
        with suppress(OSError):
            for row in map(str.split, (tables / name).read_text().splitlines()[1:]):
                if row[3] == _LISTENING and row[9] in sockets:
                    yield int(row[1].rpartition(":")[2], 16)
