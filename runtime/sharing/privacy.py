"""Decide what an export must not hold: credentials, and ignored, hidden and .env files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from refold.events import types as ev
from refold.events.access import Access
from refold.events.errors import BlobError
from refold.events.files import CHANGED_EARLY, decode_path, encode_path
from refold.events.secrets import patterns
from refold.events.secrets.masking import Secrets
from refold.events.secrets.prefilter import Prefilter
from refold.events.secrets.redaction import Span, Unescaped, as_text
from refold.events.store.blobs import BlobStore, digest_of
from refold.events.store.home import Home
from refold.events.store.manifest import Inventory, read_inventory
from refold.events.store.refs import Version
from refold.events.views.timeline import known_files
from refold.runtime.history.ignored_files import ever_ignored_among, is_gitignore, recorded_rules
from refold.runtime.project.keys import Keys
from refold.runtime.project.project import Project
from refold.runtime.sharing.rewrite import VerifiedLog
from refold.sandbox.exec.paths import Paths

_WORD = re.compile(r"\w+")
# Matches a line from its first word. Long lines are split, to bound the work for each word.
_PHRASE = re.compile(r"\w.{0,80}\w*(?:.{0,12}$)?", re.MULTILINE)
# Short lines such as "else:" occur everywhere. But in a .env or tiny file they may be secret.
_SHORTEST_LINE, _SHORTEST_SECRET_LINE, _TINY_FILE_BYTES = 8, 3, 64
_READ_BYTES_MAX = 4 * 2**20  # As much of a command's output as is kept.
_MATCHES_MAX = 1000
_SEQS = 2**32  # More than a log has.
_TODAY = 2**64  # Later than any event.
_ARGUMENT = re.compile(r"""(?:\\[nt])?([^\s"'\\;|&<>(){},=:`]{2,300})""")
_GREP_PREFIX = re.compile(r"^([\w./@+-]{2,300}):", re.MULTILINE)


def phrases_of(text: str, shortest: int) -> set[str]:
    found = (phrase.rstrip(" \t\r\\") for phrase in _PHRASE.findall(Unescaped(text).text))
    return {phrase for phrase in found if len(phrase) >= shortest}


class Phrases:
    """Finds lines of files in other text, whatever a patch or `grep` has put around them."""

    def __init__(self, phrases: Set[str]) -> None:
        self._phrases, self.candidates = phrases, Prefilter(phrases).candidates
        self._lengths: dict[str, set[int]] = {}  # By first word.
        for phrase in phrases:
            if word := _WORD.match(phrase):
                self._lengths.setdefault(word[0], set()).add(len(phrase))

    def spans(self, text: str) -> list[Span]:
        if not self.candidates(text):
            return []
        plain = Unescaped(text)
        return plain.in_original(self._places(plain.text))

    def found_in(self, text: str) -> set[str]:
        plain = Unescaped(text).text if self.candidates(text) else ""
        return {plain[start:stop] for start, stop in self._places(plain)}

    def _places(self, text: str) -> Iterator[Span]:
        for word in _WORD.finditer(text):
            start = word.start()
            for length in self._lengths.get(word[0], ()):
                phrase = text[start : start + length]
                if len(phrase) == length and phrase in self._phrases:
                    yield start, start + length


class _Private(NamedTuple):
    """One version of a private file."""

    seq: int  # The first event that has this version.
    blob: str
    phrases: set[str]
    secrets: set[str]


class Privacy(NamedTuple):
    secrets: Secrets
    phrases: Phrases
    paths: set[str]  # Paths that are private in every version.
    blobs: set[str]  # Versions of other files that are missing or hold something private.


def find_private(
    source: VerifiedLog,
    subagents: Sequence[tuple[int, VerifiedLog]],
    blobs: BlobStore,
    workspace: Path,
    home: Home,
    environment: Mapping[str, str],
    *,
    holds_untouched: bool,
) -> Privacy:
    """Find the private content of a session and its subagents.

    Each subagent is paired with the number of the event that started it. Without `holds_untouched`,
    unchanged files are only used to tell which lines are public.
    """
    sources = [source, *(subagent for _, subagent in subagents)]
    unread, changed = _unread_files(source, home, workspace, environment)
    versions = _in_order(source, subagents, unread)
    files = {version.path for version in versions if version.state and not version.state.is_folder}
    candidates = files.union(changed, *(_named_files(each, workspace) for each in sources))
    paths = _hidden_among(candidates, sources, workspace, home, environment)
    for each in sources:
        # A subagent begins with its parent's rules.
        if each is source or any(map(is_gitignore, each.refs.touched)):
            paths |= _private_among(candidates - paths, each, blobs, workspace)
    private = [_private(_TODAY, path, _read(workspace, path)) for path in paths]
    private += (
        _private(version.seq, version.path, blobs.get(blob))
        for group in (set(filter(patterns.is_env_file, paths)), paths)
        for blob, version in _first_seen(v for v in versions if v.path in group).items()
    )
    known = Keys(environment, workspace, home).secrets
    secrets = known.with_patterns(workspace, (value for file in private for value in file.secrets))
    hidden = set[str]().union(*(file.phrases for file in private))
    finder, gone = Phrases(hidden), set()
    shared = finder.found_in("\n".join(files))  # The lines that the export holds anyway.
    public = _first_seen(v for v in versions if v.path not in paths)
    touched = set[str]().union(*(each.refs.touched for each in sources))
    held = {version.blob for version in versions if holds_untouched or version.path in touched}
    private_blobs = {file.blob for file in private}
    # The store is read fastest in the order of its hashes, but the order of the log matters below.
    suspects = {
        blob
        for blob, content in blobs.get_all(
            sorted(public.keys() if hidden else public.keys() & held)
        )
        if content is None
        or blob in private_blobs
        or finder.candidates(content)
        or (blob in held and secrets.occur_in(content))
    }
    for blob, content in blobs.get_all(filter(suspects.__contains__, public)):
        text = as_text(content or b"")
        if not (found := finder.found_in(text)) and blob not in held:
            continue
        earlier = (file for file in private if file.seq < public[blob].seq)
        is_copy = bool(text.strip()) and any(
            file.blob == blob or (file.phrases <= found and not file.phrases <= shared)
            for file in earlier
        )
        if content is None or is_copy or secrets.spans(text):
            gone.add(blob)
        else:
            shared |= found
    return Privacy(secrets, Phrases(hidden - shared), paths & files, gone)


def _unread_files(
    source: VerifiedLog, home: Home, workspace: Path, environment: Mapping[str, str]
) -> tuple[list[Version], set[str]]:
    """Return the files that a partial manifest lacks, which a command may still have printed.

    Of those that have changed since the manifest was begun, only the paths are known.
    """
    partial = source.state.files.partial_manifest
    if not (partial and home.keeps(source.path) and partial.manifest in source.refs.manifests):
        return [], set()
    from refold.runtime.history.whole_manifest import with_whole_manifest

    known = known_files(with_whole_manifest(source.state, home, workspace, environment))
    assert known
    whole, logged = (
        read_inventory(known[0], (), home.blobs),
        source.refs.manifests[partial.manifest],
    )
    return (
        [
            Version(partial.seq, *file)
            for file in whole.files.items()
            if file[0] not in logged.files
        ],
        {path for path, reason in whole.uncovered.items() if reason == CHANGED_EARLY},
    )


def _in_order(
    lead: VerifiedLog, subagents: Sequence[tuple[int, VerifiedLog]], unread: list[Version]
) -> list[Version]:
    """Return all file versions, with a subagent's directly after the event that started it."""
    own = (*lead.refs.versions, *unread)
    versions = [Version(seq * _SEQS, path, state) for seq, path, state in own]
    known = {version[1:] for version in versions}
    for start, subagent in subagents:
        versions += (
            Version(start * _SEQS + seq, path, state)
            for seq, path, state in subagent.refs.versions
            if path in subagent.refs.touched or (path, state) not in known
        )
    return sorted(versions, key=lambda version: version.seq)


def _first_seen(versions: Iterable[Version]) -> dict[str, Version]:
    first: dict[str, Version] = {}
    for version in versions:
        if version.blob:
            first.setdefault(version.blob, version)
    return first


def _private(seq: int, path: str, content: bytes | None) -> _Private:
    content, is_env = content or b"", patterns.is_env_file(path)
    is_terse = is_env or len(content) <= _TINY_FILE_BYTES
    text = "" if b"\0" in content else as_text(content)
    return _Private(
        seq,
        digest_of(content),
        phrases_of(text, _SHORTEST_SECRET_LINE if is_terse else _SHORTEST_LINE),
        set(patterns.in_env_file(path, content)) if is_env else set(),
    )


def _private_among(
    paths: set[str], source: VerifiedLog, blobs: BlobStore, workspace: Path
) -> set[str]:
    """Return the paths that the current or any recorded ignore rules make private."""
    inside = {path for path in paths if not path.startswith(("../", "/"))}
    private = set(filter(patterns.is_env_file, paths))
    return private | ever_ignored_among(inside - private, workspace, _rules_of(source, blobs))


def _rules_of(source: VerifiedLog, blobs: BlobStore) -> Iterator[dict[str, bytes]]:
    """Yield the project's ignore rules as they were after each change to them."""
    in_manifests = {
        manifest: {path: state for path, state in read.files.items() if is_gitignore(path)}
        for manifest, read in source.refs.manifests.items()
    }
    for seq in {version.seq for version in source.refs.versions if is_gitignore(version.path)}:
        # If the manifest or a rule is unreadable, the files of that time are not exported either.
        if (known := known_files(source.state, seq)) and known[0] in in_manifests:
            inventory = Inventory(in_manifests[known[0]], {}, {}).after(known[1])
            with suppress(BlobError):
                yield recorded_rules(inventory.files, blobs)


def _hidden_among(
    paths: set[str],
    sources: list[VerifiedLog],
    workspace: Path,
    home: Home,
    environment: Mapping[str, str],
) -> set[str]:
    """Return the paths that are or ever were hidden from the model. Checkpoints hold them."""
    names = set(Project.load(home, workspace, environment).always_hidden)
    folders = {workspace}
    for event in (event for source in sources for event in source.non_deltas):
        if isinstance(event, ev.SessionStarted | ev.AccessSet) and event.access:
            names.update(event.access.hidden)
        if isinstance(event, ev.SessionStarted | ev.SessionResumed):
            names.update(f"./{decode_path(path)}" for path in event.hidden)
        if folder := getattr(event, "workspace", None):
            folders.add(Path(decode_path(folder)))
    access = Access(hidden=tuple(name for name in names if "\0" not in name))
    hidden = tuple(
        f"{encode_path(os.path.relpath(target, folder))}/"
        for target in Paths(workspace, home.folder, environment).hidden(access)
        for folder in folders
    )
    return {path for path in paths if f"{path}/".startswith(hidden)}


def _named_files(source: VerifiedLog, workspace: Path) -> set[str]:
    """Return the files named in calls or `grep` output. The log may have no copy of them."""
    words = set()
    for event in source.non_deltas:
        if isinstance(event, ev.ModelReplied):
            for call in event.calls:
                words.update(_ARGUMENT.findall(call.arguments))
        elif isinstance(event, ev.ToolOutput | ev.ToolFinished):
            text = event.text if isinstance(event, ev.ToolOutput) else event.output
            words.update(_GREP_PREFIX.findall(text))
    if source.state.parent:  # Its copy of the project is gone.
        words = {word.removeprefix(f"{source.state.workspace}/") for word in words}
    paths = (
        workspace / match
        for word in words
        if "\0" not in word and (word.count("*") < 3 or "/" not in word)
        for match in islice(glob.iglob(_expanded(word), root_dir=workspace), _MATCHES_MAX)
    )
    return {encode_path(os.path.relpath(path, workspace)) for path in paths if os.path.isfile(path)}


def _expanded(word: str) -> str:
    return os.path.expanduser(word) if word.startswith("~/") else word


def _read(workspace: Path, path: str) -> bytes | None:
    with suppress(OSError, ValueError):
        if (file := workspace / decode_path(path)).is_file():
            with file.open("rb") as opened:
                return opened.read(_READ_BYTES_MAX)
    return None
