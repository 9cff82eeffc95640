"""Reads the parts of a repository that a rollback can restore, as `GitChange` spells them."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from refold.events.files import decode_path, encode_path
from refold.events.git_changes import GitChange, GitPart
from refold.sandbox.files.safe_read import list_folder, read_file
from refold.sandbox.git.index import Index
from refold.sandbox.git.repository import Repository

# The refs that are restored. Remote-tracking branches describe another repository, so they stay.
RESTORED_REF = re.compile(r"HEAD|refs/(heads|tags)/(?!.*\.\.)[^\s:?*\[\\]+(?<!\.lock)")
# The files of an unfinished merge, cherry-pick, revert or rebase. Some can outlast it.
OPERATION_FILE = re.compile(
    r"MERGE_(HEAD|MSG|MODE|AUTOSTASH)|SQUASH_MSG|(CHERRY_PICK|REVERT|REBASE)_HEAD"
    r"|(rebase-merge|rebase-apply|sequencer)(/\w[\w.-]*)?"
)
_UNFINISHED = re.compile(r"(MERGE|CHERRY_PICK|REVERT)_HEAD|.*/.*")
UNREADABLE_INDEX = GitChange("index", "", None, "unreadable")

_REF_VALUE = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}|ref: refs/\S+")
_REFLOG_LINE = re.compile(rb"(?m)^[0-9a-f]{40,64} ([0-9a-f]{40,64} .*)$")


class GitState:
    """Each method reads the repository again."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.stash_log = repository.common_dir / "logs/refs/stash"

    @classmethod
    def of(cls, workspace: Path) -> "GitState | None":
        """Return None without a repository, or if a command could have forged the way to it."""
        repository = Repository.containing(workspace)
        is_trusted = repository.trusted_common_dir(workspace) == repository.common_dir
        return cls(repository) if is_trusted and (repository.git_dir / "HEAD").is_file() else None

    def ref(self, name: str) -> str | None:
        """Return a ref's own value, without following it."""
        loose = read_text(self.repository.ref_path(decode_path(name)))
        return ref_value(loose) or self.packed_ref(name)

    def packed_ref(self, name: str) -> str | None:
        return self.repository.packed_refs().get(decode_path(name), b"").decode() or None

    def refs(self) -> dict[str, str]:
        """Return HEAD, and every branch, tag and remote-tracking branch."""
        found = {encode_path(name): v.decode() for name, v in self.repository.packed_refs().items()}
        for name in ("HEAD", *_files_below(self.repository.common_dir, "refs")):
            if not name.endswith(".lock") and (value := self.ref(encode_path(name))):
                found[encode_path(name)] = value
        kinds = ("HEAD", "refs/heads/", "refs/tags/", "refs/remotes/")
        return {name: value for name, value in found.items() if name.startswith(kinds)}

    def other_heads(self) -> dict[str, str]:
        """Return the HEAD of each other working tree, by the folder that holds it."""
        common = self.repository.common_dir
        folders = [common, *(Path(entry) for entry in list_folder(common / "worktrees"))]
        others = (folder for folder in folders if folder != self.repository.git_dir)
        heads = {str(folder): ref_value(read_text(folder / "HEAD")) for folder in others}
        return {folder: head for folder, head in heads.items() if head}

    def was_last_pushed(self, name: str) -> bool:
        """Say whether a push, and not a fetch, gave a remote-tracking branch its value."""
        log = read_file(self.repository.common_dir / "logs" / decode_path(name))
        return log.rstrip().endswith(b"\tupdate by push")

    def stash(self, log: Path | str | None = None) -> str | None:
        """Return the stash's entries: the lines of its reflog, without their first field."""
        lines = _REFLOG_LINE.findall(read_file(log or self.stash_log, os.O_NOFOLLOW))
        return encode_path(os.fsdecode(b"\n".join(lines))) or None

    def operation(self) -> dict[str, str]:
        """Return the files of an unfinished operation, by their names in the git folder."""
        folder = self.repository.git_dir
        tops = [each.name for each in list_folder(folder) if OPERATION_FILE.fullmatch(each.name)]
        names = (name for top in tops for name in _files_below(folder, top))
        return {name: read_text(folder / name) for name in names if OPERATION_FILE.fullmatch(name)}

    def index_bytes(self) -> bytes:
        return read_file(self.repository.index, os.O_NOFOLLOW)

    def index(self) -> Index:
        return Index(self.index_bytes(), self.repository.id_bytes())

    def index_changes(self, before: bytes, after: bytes) -> list[GitChange]:
        if before == after:
            return []
        try:
            old, new = (_parsed(each, self.repository.id_bytes()) for each in (before, after))
        except ValueError:
            return [UNREADABLE_INDEX]
        return [
            GitChange("index", encode_path(os.fsdecode(path)), *values)
            for path, *values in old.differences(new)
        ]


# A command's next write starts from the index that its last one left.
_parsed = lru_cache(maxsize=1)(Index)


def changes_between(
    part: GitPart, before: Mapping[str, str | None], after: Mapping[str, str | None]
) -> list[GitChange]:
    return [
        GitChange(part, name, before.get(name), after.get(name))
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]


def is_unfinished(operation: Mapping[str, str | None]) -> bool:
    """Say whether these files of an operation mean that it is still in progress."""
    return any(_UNFINISHED.fullmatch(name) for name, text in operation.items() if text is not None)


def object_ids(values: Mapping[str, str]) -> set[str]:
    """Return the values of the refs that are not symbolic."""
    return {value for value in values.values() if not value.startswith("ref: ")}


def ref_value(content: str) -> str | None:
    return content.strip() if _REF_VALUE.fullmatch(content.strip()) else None


def read_text(path: Path | str) -> str:
    """Read a file that a command may have replaced with a link to a hidden one."""
    return encode_path(os.fsdecode(read_file(path, os.O_NOFOLLOW)))


def to_bytes(text: str) -> bytes:
    return os.fsencode(decode_path(text))


def _files_below(folder: Path, name: str) -> Iterator[str]:
    """Yield the regular files at or below `name`, without following links."""
    pending = [name]
    while pending:
        path = folder / (name := pending.pop())
        if not path.is_symlink():
            pending += (f"{name}/{entry.name}" for entry in list_folder(path))
            if path.is_file():
                yield name
