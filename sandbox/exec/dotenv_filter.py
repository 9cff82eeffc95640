"""The project's .env without its keys, for backends that can show one file in place of another.

The stand-in is read-only. A write to it would have to be merged into the real file, and a wrong
merge could lose the user's only copy of a key.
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
    """A stand-in is named for its content, so an edit of the real file gives a new one."""
    keys = [os.fsencode(key) for key in secrets if key]
    for file in filter(os.path.isfile, files) if keys else ():
        lines = []
        with suppress(OSError), file.open("rb") as stream:
            lines = stream.read(LARGEST).splitlines(keepends=True)
        kept = [line for line in lines if not any(key in line for key in keys)]
        if kept != lines:
            content = b"".join(kept)
            copy = folder / f"env-{digest_of(content)[:16]}"
            if not copy.exists():
                with storing(copy):
                    copy.write_bytes(content)
            yield file, copy
