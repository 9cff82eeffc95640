"""Our zip writer and reader agree with the standard library's."""

import random
import zipfile

import pytest

from refold.runtime.history.zip_members import MAX_RATIO, ZipWriter, unpack

CONTENTS = {"empty": b"", "zeros": bytes(2**22), "noise": random.Random(1).randbytes(70_000)}


def write(path, contents, *, gap=0):
    with path.open("wb") as file:
        file.truncate(gap)  # The gap takes no space, and stands for earlier members.
        writer = ZipWriter(file)
        for name, content in contents.items():
            writer.add(name, content)
        writer.finish()
    return path


def unpack_all(path):
    with path.open("rb") as file:
        members = zipfile.ZipFile(file).infolist()
        return {member.filename: unpack(file.fileno(), member) for member in members}


@pytest.mark.parametrize("gap", [0, 2**32 - 100])
def test_zipfile_reads_what_is_written_also_past_4_gb(tmp_path, gap):
    with zipfile.ZipFile(write(tmp_path / "a.zip", CONTENTS, gap=gap)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == CONTENTS
        assert archive.getinfo("zeros").compress_size * MAX_RATIO > 2**22
    assert unpack_all(tmp_path / "a.zip") == CONTENTS


def test_more_members_than_a_plain_zip_can_count(tmp_path):
    contents = dict.fromkeys(map(str, range(2**16)), b"x")

    with zipfile.ZipFile(write(tmp_path / "a.zip", contents)) as archive:
        assert archive.namelist() == list(contents) and archive.read("65535") == b"x"


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_what_zipfile_wrote_is_read(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        for name, content in CONTENTS.items():
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(content)

    assert unpack_all(tmp_path / "a.zip") == CONTENTS


def test_a_changed_byte_never_changes_what_is_unpacked(tmp_path):
    path, refused = write(tmp_path / "a.zip", {"a": b"some text " * 9}), 0
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :])
        try:
            assert unpack_all(path) == {"a": b"some text " * 9}
        except (zipfile.BadZipFile, NotImplementedError, OSError):
            refused += 1
    assert refused > 30
