"""Record paid requests that belong to no session, such as those of `refold index`."""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from refold.events.files import encode_path

FILE_NAME = "charges.jsonl"


class Charge(Struct, frozen=True):
    ts: int  # Milliseconds since 1970, UTC.
    workspace: str
    service: str  # PROVIDER/NAME
    cost: float | None


def record_charge(home_folder: Path, workspace: Path, service: str, cost: float | None) -> None:
    charge = Charge(time.time_ns() // 1_000_000, encode_path(workspace), service, cost)
    home_folder.mkdir(0o700, parents=True, exist_ok=True)
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    with open(os.open(home_folder / FILE_NAME, flags, 0o600), "wb", buffering=0) as file:
        # The newline comes first, so a line that a crash cut short cannot spoil the next one.
        file.write(b"\n" + msgspec.json.encode(charge))


def recorded(home_folder: Path) -> list[Charge]:
    found = []
    with suppress(FileNotFoundError, NotADirectoryError):
        for line in (home_folder / FILE_NAME).read_bytes().splitlines():
            with suppress(ValueError, RecursionError):
                found.append(msgspec.json.decode(line, type=Charge))
    return found
