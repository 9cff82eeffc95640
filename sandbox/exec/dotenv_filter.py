"""Makes a copy of the project's .env without its keys, for commands to see in its place.

Only some backends can show one file in place of another. The copy is read-only. A write to it would
have to be merged into the real file, and a wrong merge could lose the user's only copy of a key.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from refold.events.store.blobs import digest_of
from refold.events.store.disk import storing

LARGEST = 1 << 20


def file_overrides(
    files: Iterable[Path], secrets: Iterable[str], folder: Path
) -> Iterator[tuple[Path, Path]]:
    """Yield each .env file with its filtered copy.

    A copy is named after its content, so editing the real file gives a new one.
    """
    for file in files:
        whole = _content(file)
        if (content := without_keys(whole, secrets)) != whole:
            copy = folder / f"env-{digest_of(content)[:16]}"
            if not copy.exists():
                with storing(copy):
                    copy.write_bytes(content)
            yield file, copy


def without_keys(content: bytes, secrets: Iterable[str]) -> bytes:
    keys = [os.fsencode(key) for key in secrets if key]
    lines = content.splitlines(keepends=True)
    return b"".join(line for line in lines if not any(key in line for key in keys))


def has_keys(file: Path, secrets: Iterable[str]) -> bool:
    content = _content(file)
    return without_keys(content, secrets) != content


def _content(file: Path) -> bytes:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(LARGEST)
    return b""
