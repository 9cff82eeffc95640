"""Find and remove secrets in the files of refold's home that are neither logs nor blobs."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from refold.events.secrets.known_keys import Secrets
from refold.events.secrets.redaction import as_bytes, as_text
from refold.events.store.atomic_write import replace_file
from refold.events.store.disk import storing, sync_folder
from refold.events.store.home import Home
from refold.runtime.features.memory.storage import MemoryStorage
from refold.sandbox.exec.state_dir import SandboxStateDir

_BLOCK_BYTES = 2**24
_OVERLAP_BYTES = 2**17  # More than the longest secret.


def holding(home: Home, secrets: Secrets) -> Iterator[Path]:
    """Yield the files that contain a secret."""
    for folder, inner, names in os.walk(home.folder):
        if Path(folder) == home.blobs.folder:
            inner.clear()
            continue
        for path in (Path(folder, name) for name in names):
            is_log = home.keeps(path) and path.suffix == ".jsonl"
            if not is_log and holds(path, secrets):
                yield path


def holds(path: Path, secrets: Secrets) -> bool:
    with suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            with path.open("rb") as file:
                block = b""
                while more := file.read(_BLOCK_BYTES):
                    block = block[-_OVERLAP_BYTES:] + more
                    if secrets.spans(as_text(block)):
                        return True
    return False


def can_clean(path: Path, home: Home) -> bool:
    """Return whether purge may change a file. Settings and needed sandbox files are kept."""
    area, *inside = path.relative_to(home.folder).parts
    if area == "sandbox" and inside:
        scratch = SandboxStateDir(home.folder, inside[0])
        return not (scratch.in_use() or scratch.repair_file.exists())
    if area == "memory":
        return MemoryStorage(home).owns(path)
    return area in ("cache", "set-aside") or (home.keeps(path) and path.suffix == ".draft")


def clean(path: Path, home: Home, secrets: Secrets) -> None:
    """Mask memories and set-aside files, which may be the only copy. Delete any other file."""
    if path.parent == home.memories.parent:
        MemoryStorage(home).mask(secrets)
    elif path.is_relative_to(home.folder / "set-aside"):
        with storing(path):
            text = as_text(path.read_bytes())
        replace_file(path, as_bytes(secrets.redact(text)))
    else:
        with storing(path):
            path.unlink(missing_ok=True)
            sync_folder(path.parent)
