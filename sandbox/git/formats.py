"""What the files in a .git folder look like, as far as a repair has to know."""

import hashlib
import os
import re

REF_VALUE = re.compile(rb"[0-9a-f]{40}|[0-9a-f]{64}|ref: refs/\S+")
_OBJECT = re.compile(r"(^|/)objects/(pack/(pack|loose)-\w+\.\w+|(\w\w/){1,2}[0-9a-f]{38,64})$")
_PACKED_LINE = re.compile(rb"#.*|\^[0-9a-f]+|([0-9a-f]{40,64}) (refs/\S+)")
# By section: the settings that neither run a program nor name an address.
_HARMLESS_SETTINGS = {
    rb'\[branch "[^"\\]+"\]': (
        rb"(push)?remote *= *(\.|[\w-]+)|(merge|rebase|[\w-]+-base) *=[^\\]*"
    ),
    rb"\[user\]": rb"(name|email) *=[^\\]*",
    rb"\[(pull|push|fetch)\]": rb"(rebase|ff|default|autosetupremote|prune) *= *\w+",
}


def is_object(name: str) -> bool:
    return _OBJECT.search(name) is not None


def is_sound_index(content: bytes) -> bool:
    """A project-wide sed often hits the index. It ends in its own hash, or in zeros if told to."""
    return content.startswith(b"DIRC") and any(
        content[-size:] in (bytes(size), hashlib.new(algorithm, content[:-size]).digest())
        for algorithm, size in (("sha1", 20), ("sha256", 32))
    )


def is_sound_packed_refs(content: bytes) -> bool:
    return all(map(_PACKED_LINE.fullmatch, content.splitlines()))


def packed_refs(content: bytes) -> dict[str, bytes]:
    lines = filter(None, map(_PACKED_LINE.fullmatch, content.splitlines()))
    # git allows no ".." in a ref's name, and here it would lead out of the repository.
    return {os.fsdecode(line[2]): line[1] for line in lines if line[2] and b".." not in line[2]}


def potent_settings(content: bytes) -> list[tuple[bytes, bytes]]:
    """The lines of a config file, each with its section, less those known to be harmless."""
    found, section = [], b""
    for line in map(bytes.strip, content.split(b"\n")):
        if line.startswith(b"["):
            section = line
        if line and not _is_harmless(section, line):
            found.append((section, line))
    return found


def _is_harmless(section: bytes, line: bytes) -> bool:
    for header, settings in _HARMLESS_SETTINGS.items():
        if re.fullmatch(header, section):
            return line == section or bool(re.fullmatch(settings, line, re.IGNORECASE))
    return False
