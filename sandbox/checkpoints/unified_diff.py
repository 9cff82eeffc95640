"""Formats one path's change as a git patch, which `git apply` can apply or reverse."""

import hashlib
import os
import re
import zlib
from base64 import b85encode
from collections.abc import Iterator, Sequence
from io import BytesIO
from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple, Protocol

from refold.events.errors import BlobError
from refold.events.files import FileChange, FileState, decode_path
from refold.sandbox.checkpoints.merge import matching_lines

_CONTEXT_LINES = 3
_LINK_MODE = b"120000"
_LENGTH_LETTERS = (ascii_uppercase + ascii_lowercase).encode()  # A binary line holds 1 to 52 bytes.
_ODD_BYTE = re.compile(rb'[^ -~]|["\\]')


class Contents(Protocol):
    def __getitem__(self, digest: str, /) -> bytes: ...


class _Version(NamedTuple):
    mode: bytes
    content: bytes


class Edit(NamedTuple):
    old: range
    new: range


def file_diff(change: FileChange, blobs: Contents, *, binary: bool = True) -> bytes:
    """Return the patch for one change.

    It is empty for what git does not track: folders, and permissions other than "executable".
    Without `binary`, a binary file only gets a line that says so, and the patch does not apply.
    """
    try:
        old, new = _version(change.before, blobs), _version(change.after, blobs)
    except BlobError as error:
        raise BlobError(f"cannot show {change.path!r}: {error}") from error
    if old == new:
        return b""
    path = os.fsencode(decode_path(change.path))
    # To git, a file that becomes a link is one deletion and one creation.
    retyped = old and new and (old.mode == _LINK_MODE) != (new.mode == _LINK_MODE)
    pairs = [(old, None), (None, new)] if retyped else [(old, new)]
    return b"".join(line for pair in pairs for line in _patch(path, *pair, binary))


def lines_of(content: bytes) -> list[bytes]:
    """Split into lines as git does. A lone CR does not end a line."""
    return BytesIO(content).readlines()


def is_binary(content: bytes) -> bool:
    return b"\0" in content


def _version(state: FileState | None, blobs: Contents) -> _Version | None:
    if state and state.link is not None:
        return _Version(_LINK_MODE, os.fsencode(decode_path(state.link)))
    if state and state.blob is not None:
        return _Version(b"100755" if (state.mode or 0) & 0o100 else b"100644", blobs[state.blob])
    return None


def _patch(
    path: bytes, old: _Version | None, new: _Version | None, binary: bool
) -> Iterator[bytes]:
    names = _quoted(b"a/" + path), _quoted(b"b/" + path)
    yield b"diff --git %b %b\n" % names
    same_mode = b""
    if old and new and old.mode == new.mode:
        same_mode = b" " + old.mode
    elif old and new:
        yield b"old mode %b\nnew mode %b\n" % (old.mode, new.mode)
        if old.content == new.content:
            return
    elif old:
        yield b"deleted file mode %b\n" % old.mode
    elif new:
        yield b"new file mode %b\n" % new.mode
    before, after = old.content if old else b"", new.content if new else b""
    has_binary = is_binary(before) or is_binary(after)
    digits = 40 if has_binary and binary else 7  # Git applies a binary patch only with whole ids.
    yield b"index %b..%b%b\n" % (_git_id(old)[:digits], _git_id(new)[:digits], same_mode)
    source, target = names[0] if old else b"/dev/null", names[1] if new else b"/dev/null"
    if has_binary and binary:
        yield b"GIT binary patch\n"
        yield from _literal(after)
        yield from _literal(before)
    elif has_binary:
        yield b"Binary files %b and %b differ\n" % (source, target)
    elif before != after:
        for marker, name in ((b"---", source), (b"+++", target)):
            tab = b"\t" if b" " in name else b""  # How git marks where such a name ends.
            yield b"%b %b%b\n" % (marker, name, tab)
        yield from hunks(lines_of(before), lines_of(after))


def _quoted(name: bytes) -> bytes:
    escaped = _ODD_BYTE.sub(lambda found: b"\\%03o" % found[0][0], name)
    return name if escaped == name else b'"%b"' % escaped


def _git_id(version: _Version | None) -> bytes:
    if version is None:
        return b"0" * 40
    stored = b"blob %d\0%b" % (len(version.content), version.content)
    return hashlib.sha1(stored, usedforsecurity=False).hexdigest().encode()


def _literal(content: bytes) -> Iterator[bytes]:
    yield b"literal %d\n" % len(content)
    packed, width = zlib.compress(content), len(_LENGTH_LETTERS)
    for start in range(0, len(packed), width):
        piece = packed[start : start + width]
        yield b"%c%b\n" % (_LENGTH_LETTERS[len(piece) - 1], b85encode(piece, pad=True))
    yield b"\n"


def hunks(old: Sequence[bytes], new: Sequence[bytes]) -> Iterator[bytes]:
    for edits in neighbouring_edits(old, new):
        yield from hunk(old, new, edits)


def hunk(old: Sequence[bytes], new: Sequence[bytes], edits: Sequence[Edit]) -> Iterator[bytes]:
    """Yield the header and the lines of one group of `neighbouring_edits`."""
    first, last = edits[0], edits[-1]
    above = min(_CONTEXT_LINES, first.old.start)
    below = min(_CONTEXT_LINES, len(old) - last.old.stop)
    yield b"@@ -%b +%b @@\n" % (
        _span(first.old.start - above, last.old.stop + below),
        _span(first.new.start - above, last.new.stop + below),
    )
    done = first.old.start - above
    for edit in edits:
        yield from _marked(b" ", old[done : edit.old.start])
        yield from _marked(b"-", old[edit.old.start : edit.old.stop])
        yield from _marked(b"+", new[edit.new.start : edit.new.stop])
        done = edit.old.stop
    yield from _marked(b" ", old[done : done + below])


def neighbouring_edits(old: Sequence[bytes], new: Sequence[bytes]) -> list[list[Edit]]:
    groups: list[list[Edit]] = []
    next_old = next_new = 0
    for at_old, at_new in (*matching_lines(old, new), (len(old), len(new))):
        if at_old != next_old or at_new != next_new:
            if not groups or next_old - groups[-1][-1].old.stop > 2 * _CONTEXT_LINES:
                groups.append([])
            groups[-1].append(Edit(range(next_old, at_old), range(next_new, at_new)))
        next_old, next_new = at_old + 1, at_new + 1
    return groups


def _span(start: int, stop: int) -> bytes:
    count = stop - start
    first = start + 1 if count else start  # An empty span is named by the line before it.
    return b"%d" % first if count == 1 else b"%d,%d" % (first, count)


def _marked(marker: bytes, lines: Sequence[bytes]) -> Iterator[bytes]:
    for line in lines:
        ending = b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n"
        yield marker + line + ending
