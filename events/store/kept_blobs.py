"""Keep blobs in memory for a command that reads each of them several times."""

from collections.abc import Iterable, Iterator

from refold.events.store.blobs import BlobStore

_KEPT_BYTES_MAX = 256 * 2**20


class KeptBlobs(BlobStore):
    """Reads from another store, and keeps what it has read until a limit is reached."""

    def __init__(self, under: BlobStore) -> None:
        super().__init__(under.folder)
        self._under, self.place = under, under.place
        self._kept: dict[str, bytes] = {}
        self._room = _KEPT_BYTES_MAX

    def __contains__(self, digest: str) -> bool:
        return digest in self._kept or digest in self._under

    def __getitem__(self, digest: str) -> bytes:
        if (content := self._kept.get(digest)) is None:
            content = self._under[digest]
            if len(content) < self._room:
                self._kept[digest], self._room = content, self._room - len(content)
        return content

    def get(self, digest: str) -> bytes | None:
        return self._kept.get(digest) or super().get(digest)

    def get_all(self, digests: Iterable[str]) -> Iterator[tuple[str, bytes | None]]:
        return ((digest, self.get(digest)) for digest in digests)
