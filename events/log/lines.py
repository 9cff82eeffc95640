"""Encode each event as one line, and compute the hash chain over the lines.

The chain is a running SHA-256 of the file. Each line ends with a seal: the first digits of the hash
of every byte before that field. So the first line that does not match is the one that was changed.
The head is the full hash of the whole file, which `sha256sum` also prints.
"""

import hashlib
from itertools import repeat
from operator import itemgetter
from typing import Any

import msgspec

from refold.events.lazy_regex import lazy_regex
from refold.events.secrets.masking import Secrets
from refold.events.types import Event, Unknown

MAX_VALUES = 3_000_000  # In one JSON text. A parsed value can take thirty times its size.
_HASH_DIGITS = 12
_SEAL = b',"hash":"%b"}\n'
SEAL_SIZE = len(_SEAL % (b"0" * _HASH_DIGITS))
_SEAL_START = _SEAL.partition(b"%")[0]
_DIGITS = itemgetter(slice(_HASH_DIGITS))
_SEALED_PART, _SECOND = itemgetter(slice(_HASH_DIGITS // 2)), itemgetter(1)
# Two patterns that each start with a fixed byte are searched several times as fast as one.
_ACTIVE = lazy_regex(rb"\xc2[\x80-\x9f]"), lazy_regex(rb"\xe2\x80[\xa8\xa9]")

decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
_encoder = msgspec.json.Encoder()


class _Envelope(msgspec.Struct):
    type: str
    seq: int
    ts: int = 0


class HashChain:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    @property
    def head(self) -> str:
        return self._hash.hexdigest()

    def copy(self) -> "HashChain":
        twin = HashChain()
        twin._hash = self._hash.copy()
        return twin

    def seal(self, encoded: bytes) -> bytes:
        """Add the hash field to a JSON object, and return it as the chain's next line."""
        content = encoded[:-1]
        self._hash.update(content)
        seal = _SEAL % self.head[:_HASH_DIGITS].encode()
        self._hash.update(seal)
        return content + seal

    def accept(self, lines: bytes) -> bool:
        """Advance past `lines` if the last one's seal is right. It covers all earlier bytes."""
        ahead = self._hash.copy()
        ahead.update(memoryview(lines)[:-SEAL_SIZE])
        seal = _SEAL % ahead.hexdigest()[:_HASH_DIGITS].encode()
        if not lines.endswith(seal):
            return False
        ahead.update(seal)
        self._hash = ahead
        return True

    def accept_each(self, lines: bytes, count: int) -> bool:
        """Advance past `lines` if the seals of all `count` of them are right."""
        # Each piece has the end of one line's seal, and then the next line.
        *pieces, last = lines.split(_SEAL_START)
        if len(pieces) != count or len(_SEAL_START + last) != SEAL_SIZE:
            return False
        ahead = self._hash.copy()
        # For each line, hash up to its seal and take the digest. `map` runs this loop in C, for
        # speed.
        steps = map(ahead.update, pieces), iter(ahead.digest, None)
        digests = map(_SECOND, zip(*steps, map(ahead.update, repeat(_SEAL_START)), strict=False))
        due = b"".join(map(_SEALED_PART, digests)).hex().encode()
        if due != b"".join(map(_DIGITS, (*pieces[1:], last))):
            return False
        ahead.update(last)
        self._hash = ahead
        return True


def encode(event: Event, secrets: Secrets) -> bytes:
    """Encode an event as JSON, with secrets masked and all of its text valid Unicode."""
    try:
        encoded = _encoder.encode(event)
    except UnicodeEncodeError:
        encoded = b""
    if not encoded or any(_encoder.encode(key)[1:-1] in encoded for key in secrets):
        encoded = _encoder.encode(_cleaned(msgspec.to_builtins(event), secrets))
    return inert(encoded)


def inert(encoded: bytes) -> bytes:
    """Escape characters that JSON allows but that terminals obey or `splitlines` splits at."""
    if encoded.isascii():
        return encoded
    for pattern in _ACTIVE:
        encoded = pattern.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), encoded)
    return encoded


def is_too_intricate(text: str) -> bool:
    """Return whether a JSON text may have too many values to parse safely."""
    return len(text) > MAX_VALUES and sum(map(text.count, "{[,")) > MAX_VALUES


def well_formed(text: str) -> str:
    """Join split surrogate pairs, and replace lone surrogates."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _cleaned(value: Any, secrets: Secrets) -> Any:
    match value:
        case str():
            return secrets.mask(well_formed(value))
        case list() | tuple():
            return [_cleaned(item, secrets) for item in value]
        case dict():
            return {_cleaned(k, Secrets()): _cleaned(v, secrets) for k, v in value.items()}
    return value


def decode(line: bytes) -> Event | None:
    """Decode a line. Return `Unknown` for an unfamiliar event, and None if it is no event."""
    try:
        try:
            return decoder.decode(line)
        except msgspec.ValidationError:
            envelope = msgspec.json.decode(line, type=_Envelope)
            return Unknown(seq=envelope.seq, ts=envelope.ts, name=envelope.type)
    except (ValueError, RecursionError):
        return None
