"""The content-addressed store: bytes kept once, under their SHA-256."""

import hashlib
import os
import re
from pathlib import Path

from refold.events.disk import make_private_folder, storing, sync_folder, write_all
from refold.events.errors import BlobError

DIGEST = re.compile("[0-9a-f]{64}")


class BlobStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, digest: str) -> Path:
        # Digests come from logs, which may be someone else's.
        if not DIGEST.fullmatch(digest):
            raise BlobError(f"{digest!r} is not a blob's hash")
        return self.folder / digest[:2] / digest[2:]

    def put(self, content: bytes) -> str:
        """Store `content` durably and return its hash."""
        digest = hashlib.sha256(content).hexdigest()
        path = self.path(digest)
        with storing(self.folder):
            if path.exists():
                os.utime(path)  # Garbage collection spares recent blobs.
                return digest
            make_private_folder(path.parent)
            draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.draft")
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                write_all(descriptor, content)
                os.fsync(descriptor)
                draft.rename(path)
            finally:
                os.close(descriptor)
                draft.unlink(missing_ok=True)
            sync_folder(path.parent)
        return digest

    def __getitem__(self, digest: str) -> bytes:
        try:
            content = self.path(digest).read_bytes()
        except OSError as error:
            raise BlobError(f"blob {digest} is missing from {self.folder}") from error
        if hashlib.sha256(content).hexdigest() != digest:
            raise BlobError(f"blob {digest} in {self.folder} is damaged")
        return content
