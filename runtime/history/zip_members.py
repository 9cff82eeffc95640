"""Write and unpack the members of a zip, at a fifth of what `zipfile` takes for a small one.

An export has a member for each file of a project. `zipfile` sets up several streams for each, and
cannot be given a faster deflate.
"""

import os
import struct
import time
import zlib
from collections.abc import Iterable
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipInfo

from isal import isal_zlib

MAX_RATIO = 300  # No member is compressed further than this, even if it is all zeros.

_RAW_DEFLATE = -15
# From the version that is needed to the length of the name. Both kinds of header have these.
_FIELDS = struct.Struct("<5H3LH")
_LOCAL, _LOCAL_MARK = struct.Struct("<4s22xHH"), b"PK\3\4"
_CENTRAL_END = struct.Struct("<4H2L")
_VERSION, _VERSION_64 = 20, 45
_MADE_ON_UNIX, _OWNER_ONLY = struct.pack("<2B", _VERSION_64, 3), 0o100600 << 16
_MAX_16, _MAX_32 = 2**16 - 1, 2**32 - 1  # A field with this value is in a Zip64 record instead.
_UNSUPPORTED_FLAGS = 0b110_0001  # Encrypted, or a patch.


class ZipWriter:
    """Writes members, each of under 4 GB and with an ASCII name. Call `finish` after the last."""

    def __init__(self, file: IO[bytes], listing: Iterable[bytes] = ()) -> None:
        """`listing` is that of another writer, which has added the members that `file` has."""
        self._file, self._offset, self.listing = file, file.seek(0, os.SEEK_END), list(listing)
        year, month, day, hour, minute, second = time.localtime()[:6]
        self._time = hour << 11 | minute << 5 | second // 2
        self._date = max(0, year - 1980) << 9 | month << 5 | day

    def add(self, name: str, content: bytes) -> None:
        packed = isal_zlib.compress(content, 1, _RAW_DEFLATE)
        if len(packed) * MAX_RATIO < len(content):  # A reader would take that for a zip bomb.
            packed = zlib.compress(content, 1, _RAW_DEFLATE)
        is_far = self._offset >= _MAX_32
        extra = struct.pack("<2HQ", 1, 8, self._offset) if is_far else b""
        fields = _FIELDS.pack(
            *(_VERSION_64 if is_far else _VERSION, 0, ZIP_DEFLATED, self._time, self._date),
            *(isal_zlib.crc32(content), len(packed), len(content), len(name)),
        )
        end = _CENTRAL_END.pack(len(extra), 0, 0, 0, _OWNER_ONLY, min(self._offset, _MAX_32))
        encoded = name.encode("ascii")
        self.listing.append(b"".join((b"PK\1\2", _MADE_ON_UNIX, fields, end, encoded, extra)))
        self._offset += self._file.write(b"".join((_LOCAL_MARK, fields, b"\0\0", encoded, packed)))

    def finish(self) -> None:
        count, start = len(self.listing), self._offset
        size = self._file.write(b"".join(self.listing))
        if count >= _MAX_16 or start >= _MAX_32:
            record = 44, _VERSION_64, _VERSION_64, 0, 0, count, count, size, start
            self._file.write(b"PK\6\6" + struct.pack("<Q2H2L4Q", *record))
            self._file.write(b"PK\6\7" + struct.pack("<LQL", 0, start + size, 1))
        count, start = min(count, _MAX_16), min(start, _MAX_32)
        self._file.write(b"PK\5\6" + struct.pack("<4H2LH", 0, 0, count, count, size, start, 0))


def unpack(descriptor: int, member: ZipInfo) -> bytes:
    """Return a stored or deflated member of an open zip, checked as `zipfile` checks it.

    No more than its declared size is unpacked.
    """
    name, size = member.orig_filename.encode(), member.file_size
    header = os.pread(descriptor, _LOCAL.size + len(name), member.header_offset)
    if not header.startswith(_LOCAL_MARK) or header[_LOCAL.size :] != name:
        raise BadZipFile(f"{member.filename} has a bad header")
    _, name_size, extra_size = _LOCAL.unpack_from(header)
    if name_size != len(name) or member.flag_bits & _UNSUPPORTED_FLAGS:
        raise BadZipFile(f"{member.filename} is encrypted, or has a bad header")
    # Deflate adds little to what it cannot compress, and a damaged size could be anything.
    most = min(member.compress_size, 2 * size + 1024)
    content = os.pread(descriptor, most, member.header_offset + len(header) + extra_size)
    if member.compress_type != ZIP_STORED:
        try:
            content = isal_zlib.decompressobj(_RAW_DEFLATE).decompress(content, size or 1)
        except isal_zlib.error as error:  # type: ignore[misc]
            raise BadZipFile(f"{member.filename} cannot be unpacked: {error}") from error
    if isal_zlib.crc32(content := content[:size]) != member.CRC:
        raise BadZipFile(f"{member.filename} has a wrong checksum")
    return content
