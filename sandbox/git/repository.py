"""Reading a repository's own files. Git is never run: its config can name programs to execute."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress

from refold.events.files import decode_path, encode_path
from refold.sandbox.files.safe_read import file_stamp, read_file

_COMMIT = re.compile(rb"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_SYMBOLIC_DEPTH_MAX = 5


class Repository:
    def __init__(self, top: str) -> None:
        self.top = top
        # In a submodule or a linked working tree, .git is a file that says where the rest is.
        self._own = _pointed_at(top, ".git", b"gitdir:") or f"{top}/.git"
        self.common = _pointed_at(self._own, "commondir", b"") or self._own
        self.index = f"{self._own}/index"
        self.exclude = f"{self.common}/info/exclude"
        self.config = f"{self.common}/config"
        self._packed: tuple[tuple[int, bytes], bytes] | None = None

    def head(self) -> tuple[str | None, str | None]:
        """The commit and the branch that are checked out."""
        value, branch = read_file(f"{self._own}/HEAD").strip(), None
        for _ in range(_SYMBOLIC_DEPTH_MAX):
            # A repository that keeps its refs in a reftable has this placeholder.
            if not value.startswith(b"ref: refs/") or value.endswith(b"/.invalid"):
                break
            ref = value.removeprefix(b"ref: ")
            branch = encode_path(os.fsdecode(ref.removeprefix(b"refs/heads/")))
            value = read_file(f"{self.common}/{os.fsdecode(ref)}").strip() or self._packed_ref(ref)
        return value.decode() if _COMMIT.fullmatch(value) else None, branch

    def head_files(self) -> list[str]:
        """Whoever moves HEAD writes one of these."""
        branch = self.head()[1]
        ref = [f"{self.common}/refs/heads/{decode_path(branch)}"] if branch else []
        return [f"{self._own}/HEAD", *ref]

    def tracked(self) -> Iterator[str]:
        """The paths in the index. A split index may also give some that have been removed."""
        sha256 = re.search(rb"(?i)objectformat\s*=\s*sha256", read_file(self.config))
        indexes = [self.index]
        with suppress(OSError, ValueError):
            shared = [name for name in os.listdir(self._own) if name.startswith("sharedindex.")]
            indexes += [f"{self._own}/{name}" for name in shared]
        for index in indexes:
            with suppress(struct.error, ValueError, IndexError):  # Use what a damaged one has.
                yield from _index_paths(read_file(index), 32 if sha256 else 20)

    def _packed_ref(self, ref: bytes) -> bytes:
        path = f"{self.common}/packed-refs"
        key = (file_stamp(path), ref)
        if self._packed is None or self._packed[0] != key:
            before, found, _ = read_file(path).partition(b" " + ref + b"\n")
            self._packed = (key, before.rpartition(b"\n")[2] if found else b"")
        return self._packed[1]


def way_up(folder: str) -> list[str]:
    """A folder and those above it, as far as the top of its repository, or else the root ("")."""
    chain = [folder.rstrip("/")]
    while chain[-1] and not os.path.lexists(f"{chain[-1]}/.git"):
        chain.append(chain[-1].rpartition("/")[0])
    return chain


def head_of(workspace: os.PathLike[str]) -> tuple[str | None, str | None]:
    return _repository_around(workspace).head()


def head_moved_at(workspace: os.PathLike[str]) -> int:
    """In nanoseconds, or 0 if nothing tells."""
    moved_ns = 0
    for path in _repository_around(workspace).head_files():
        with suppress(OSError, ValueError):
            moved_ns = max(moved_ns, os.lstat(path).st_ctime_ns)
    return moved_ns


def excludes_file(repository: Repository | None) -> str:
    """Where the user's own ignore rules are: `core.excludesFile`, or git's default."""
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    configs = [f"{folder}/git/config", os.path.expanduser("~/.gitconfig")]
    if "GIT_CONFIG_GLOBAL" in os.environ:
        configs = [os.environ["GIT_CONFIG_GLOBAL"]]
    if "GIT_CONFIG_NOSYSTEM" not in os.environ:
        configs.insert(0, os.environ.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig"))
    if repository:
        configs.append(repository.config)
    for config in reversed(configs):
        if path := _configured_excludes(config):
            return os.path.join(repository.top if repository else "/", path)
    return f"{folder}/git/ignore"


def _repository_around(workspace: os.PathLike[str]) -> Repository:
    return Repository(way_up(os.fspath(workspace))[-1])


def _configured_excludes(config: str) -> str | None:
    content = read_file(config)
    if not re.search(rb"(?i)excludesfile|\[include", content):
        return None  # Most people's config, and then the parser need not be imported.
    from dulwich.config import ConfigFile

    with suppress(KeyError, ValueError):
        parsed = ConfigFile.from_file(
            io.BytesIO(content),
            config_dir=os.path.dirname(config),
            file_opener=lambda path: io.BytesIO(read_file(path)),
        )
        return os.path.expanduser(os.fsdecode(parsed.get(b"core", b"excludesfile")))
    return None


def _pointed_at(folder: str, name: str, prefix: bytes) -> str | None:
    target = read_file(f"{folder}/{name}").removeprefix(prefix).strip()
    return os.path.join(folder, os.fsdecode(target)) if target else None


def _index_paths(index: bytes, hash_bytes: int) -> Iterator[str]:
    """Read only the names (see gitformat-index), which is many times quicker than a full parse."""
    version, count = struct.unpack_from(">4xII", index)
    start, path = 12, b""
    for _ in range(count):
        flags_at = start + 40 + hash_bytes
        at = flags_at + (4 if index[flags_at] & 0x40 else 2)
        kept = b""
        if version == 4:  # A name begins with how much of the one before it to drop.
            dropped = index[at] & 0x7F
            while index[at] & 0x80 and dropped < len(path):
                at += 1
                dropped = (dropped + 1) << 7 | index[at] & 0x7F
            kept, at = path[: len(path) - dropped], at + 1
        end = index.index(0, at)
        path = kept + index[at:end]
        start = end + 1 if version == 4 else start + ((end - start + 8) & ~7)
        yield os.fsdecode(path)
