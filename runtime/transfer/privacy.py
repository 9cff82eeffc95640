"""What an export must not hold: credentials, and the contents of ignored and .env files."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from refold.events import credentials
from refold.events import types as ev
from refold.events.blobs import BlobStore
from refold.events.errors import BlobError
from refold.events.files import decode_path, encode_path
from refold.events.redaction import Redactor, as_text
from refold.events.state import Files
from refold.events.values import ToolCall
from refold.events.walk import values_in
from refold.runtime.changes.ignored import ignored_among
from refold.runtime.transfer.phrases import Phrases, phrases_of
from refold.runtime.transfer.rewriting import Source

_SHORTEST_LINE, _SHORTEST_ENV_LINE = 8, 3  # Shorter ones, such as "else:", are in any text.
_READ_BYTES_MAX = 4 * 2**20  # As much of a command's output as is kept.
_MATCHES_MAX = 1000
_ARGUMENT = re.compile(r"""(?:\\[nt])?([^\s"'\\;|&<>(){},=:`]{2,300})""")
_GREP_PREFIX = re.compile(r"^([\w./@+-]{2,300}):", re.MULTILINE)


class _Private(NamedTuple):
    seq: int  # Where the log first has it.
    phrases: set[str]


class Privacy(NamedTuple):
    redactor: Redactor
    phrases: Phrases
    paths: set[str]  # Private throughout.
    blobs: set[str]  # Other files' versions that hold something private, or that are missing.


def privacy(source: Source, blobs: BlobStore, workspace: Path, known: Iterable[str]) -> Privacy:
    needs = source.needs
    files = {v.path for v in needs.versions if v.state and not v.state.is_folder}
    named = _named_files(source, workspace)
    private_paths = _private_among(files | named, source, blobs, workspace)

    secrets, private = set(known), []
    logged = {(v.path, v.blob): v.seq for v in reversed(needs.versions) if v.path in private_paths}
    contents = [
        *((seq, path, blobs.get(blob)) for (path, blob), seq in logged.items() if blob),
        *((source.seq, path, _read(workspace, path)) for path in private_paths),
    ]
    for seq, path, content in contents:
        is_env = credentials.is_env_file(path)
        if content and is_env:
            secrets.update(credentials.in_env_file(path, content))
        if content and b"\0" not in content:
            shortest = _SHORTEST_ENV_LINE if is_env else _SHORTEST_LINE
            private.append(_Private(seq, phrases_of(as_text(content), shortest)))

    redactor = Redactor(secrets, workspace)
    hidden = set[str]().union(*(file.phrases for file in private))
    finder, gone = Phrases(hidden), set()
    shared = finder.found_in("\n".join(files))
    first_private = {blob: seq for (_, blob), seq in sorted(logged.items(), key=lambda e: -e[1])}
    seen = set()
    for version in needs.versions:
        if not version.blob or version.path in private_paths or version.blob in seen:
            continue
        seen.add(version.blob)
        content = blobs.get(version.blob)
        text = as_text(content or b"")
        found = finder.found_in(text)
        is_copy = bool(text.strip()) and (
            first_private.get(version.blob, version.seq) < version.seq
            or any(
                file.seq < version.seq and file.phrases <= found and not file.phrases <= shared
                for file in (private if found else ())
            )
        )
        if content is None or is_copy or redactor.spans(text):
            gone.add(version.blob)
        else:
            shared |= found  # The export holds these lines anyway.
    return Privacy(redactor, Phrases(hidden - shared), private_paths & files, gone)


def _private_among(paths: set[str], source: Source, blobs: BlobStore, workspace: Path) -> set[str]:
    """By today's rules, and by each set of rules that the log recorded."""
    inside = {path for path in paths if not path.startswith(("../", "/"))}
    private = set(filter(credentials.is_env_file, paths))
    new_rules = {v.seq for v in source.needs.versions if f"/{v.path}".endswith("/.gitignore")}
    for seq in {0, *new_rules}:
        state = source.state if seq else replace(source.state, files=Files())
        with suppress(BlobError):  # Then the files of that time are not exported either.
            private |= ignored_among(inside - private, workspace, state, seq, blobs)
    return private


def _named_files(source: Source, workspace: Path) -> set[str]:
    """Files that calls name or `grep` quotes. The log has no copy of those in ignored folders."""
    words = set()
    for event in source.events():
        if isinstance(event, ev.ModelReplied):
            for call in values_in(event, ToolCall):
                words.update(_ARGUMENT.findall(call.arguments))
        elif isinstance(event, ev.ToolOutput | ev.ToolFinished):
            text = event.text if isinstance(event, ev.ToolOutput) else event.output
            words.update(_GREP_PREFIX.findall(text))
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
