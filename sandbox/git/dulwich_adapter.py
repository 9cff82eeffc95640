"""Read git's config files, ignore patterns and objects with dulwich.

No other module imports dulwich. Each function imports only the part that it needs, because the
whole library is slow to load.
"""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, cast

from refold.events.errors import RefoldError
from refold.events.files import encode_path
from refold.sandbox.files.safe_read import read_file

if TYPE_CHECKING:
    from dulwich.objects import ObjectID, ShaFile


def config_value(path: str, content: bytes, section: bytes, name: bytes) -> bytes | None:
    """Return a setting from the `content` of the config file at `path`, following includes."""
    from dulwich.config import ConfigFile

    with suppress(KeyError, ValueError):
        config = ConfigFile.from_file(
            BytesIO(content),
            config_dir=os.path.dirname(path),
            file_opener=lambda included: BytesIO(read_file(included)),
        )
        return config.get(section, name)
    return None


def filtered_config(content: bytes, keep: Mapping[bytes, Iterable[bytes]]) -> bytes:
    """Return a new repository's config, with only the settings that `keep` lists by section."""
    from dulwich.config import ConfigFile

    config, output = ConfigFile(), BytesIO()
    config.set(b"core", b"repositoryformatversion", b"1")
    with suppress(ValueError):
        original = ConfigFile.from_file(BytesIO(content), expand_includes=False)
        for section, names in keep.items():
            for name in names:
                with suppress(KeyError):
                    config.set(section, name, original.get(section, name))
    config.write_to_file(output)
    return output.getvalue()


def ignore_lines(content: bytes) -> Iterable[bytes]:
    """Return the patterns of an ignore file, without comments and trailing spaces."""
    from dulwich.ignore import read_ignore_patterns

    return read_ignore_patterns(BytesIO(content))


def glob_to_regex(glob: bytes) -> bytes | None:
    """Translate an ignore pattern. Return None for a malformed one, which matches nothing."""
    from dulwich.ignore import translate
    from dulwich.wildmatch import MalformedPattern

    with suppress(MalformedPattern):
        return translate(glob)
    return None


def find_commit(folder: str | Path, revision: str) -> str | None:
    """Return the full id of the commit that a revision such as `v1` or `HEAD~2` names, if any."""
    from dulwich.errors import NotGitRepository
    from dulwich.object_store import peel_sha
    from dulwich.objects import Commit
    from dulwich.objectspec import AmbiguousShortId, parse_object
    from dulwich.repo import Repo, UnsupportedExtension

    unreadable = (NotGitRepository, UnsupportedExtension, OSError)
    unknown = (LookupError, ValueError, AmbiguousShortId)
    with suppress(*unreadable, *unknown), Repo.discover(folder) as repository:
        found = peel_sha(repository.object_store, parse_object(repository, revision).id)[1]
        return found.id.decode() if isinstance(found, Commit) else None
    return None


def read_tree(folder: Path, commit: str) -> Iterator[tuple[str, int, bytes]]:
    """Yield the path, mode and content of everything that a commit has under a folder.

    Paths are relative to the folder. Subfolders and submodules have no content. Raise KeyError if
    the commit lacks the folder, or the repository lacks an object.
    """
    from dulwich.errors import NotTreeError
    from dulwich.object_store import iter_tree_contents, tree_lookup_path
    from dulwich.objectspec import parse_commit
    from dulwich.repo import Repo

    with Repo.discover(folder) as repository:
        store, root = repository.object_store, parse_commit(repository, commit).tree
        within = os.fsencode("/".join(folder.relative_to(repository.path).parts))
        try:
            mode, tree = tree_lookup_path(store.__getitem__, root, within)
        except NotTreeError:
            raise KeyError(within) from None
        if not stat.S_ISDIR(mode):
            raise KeyError(within)
        for entry in iter_tree_contents(store, tree, include_trees=True):
            if entry.path:
                is_blob = stat.S_ISREG(entry.mode) or stat.S_ISLNK(entry.mode)
                content = store[entry.sha].as_raw_string() if is_blob else b""
                yield encode_path(os.fsdecode(entry.path)), entry.mode, content


class Objects:
    """The objects of the repository that contains a folder. Opening it can raise RefoldError."""

    def __init__(self, folder: Path) -> None:
        from dulwich.errors import NotGitRepository
        from dulwich.repo import Repo, UnsupportedExtension, UnsupportedVersion

        try:
            self._repository = Repo.discover(folder)
        except (
            NotGitRepository,
            UnsupportedExtension,
            UnsupportedVersion,
            OSError,
            ValueError,
        ) as error:
            raise RefoldError(f"its objects cannot be read ({error})") from error

    def close(self) -> None:
        self._repository.close()

    def has(self, object_id: str) -> bool:
        return self._object(object_id) is not None

    def time_and_parents(self, object_id: str) -> tuple[int, list[str]]:
        """Return a commit's date and parents. A tag counts as a child of what it names."""
        from dulwich.objects import Commit, Tag

        found = self._object(object_id)
        if isinstance(found, Commit):
            return found.commit_time, [parent.decode() for parent in found.parents]
        return (
            (found.tag_time or 0, [found.object[1].decode()]) if isinstance(found, Tag) else (0, [])
        )

    def entry(self, commit: str | None, path: bytes) -> str | None:
        """Return "MODE ID" for a path in a commit, or None if it is not there."""
        from dulwich.errors import NotTreeError
        from dulwich.object_store import tree_lookup_path
        from dulwich.objects import Commit, SubmoduleEncountered

        if isinstance(found := commit and self._object(commit), Commit):
            with suppress(KeyError, NotTreeError, SubmoduleEncountered):
                mode, object_id = tree_lookup_path(self._repository.__getitem__, found.tree, path)
                return f"{mode:o} {object_id.decode()}"
        return None

    def _object(self, object_id: str) -> "ShaFile | None":
        with suppress(Exception):  # dulwich raises many kinds of error for a damaged object.
            return self._repository.object_store[cast("ObjectID", object_id.encode())]
        return None
