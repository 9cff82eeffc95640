"""Large blobs are stored as shared chunks, and behave like any other blob."""

import io
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from refold.events.errors import BlobError
from refold.events.store.blobs import BlobStore, digest_of
from support.user import wait_until

MB = 1024 * 1024
# Random bytes do not compress, so sizes measure only what is shared.
OLD = random.Random(1).randbytes(3 * MB)
NEW = OLD[:MB] + b"an inserted line\n" + OLD[MB:]
OTHER = random.Random(2).randbytes(2 * MB)


@pytest.fixture
def blobs(tmp_path):
    return BlobStore(tmp_path / "blobs")


def copied(blobs, digest):
    blobs.copy_to(digest, file := io.BytesIO())
    return file.getvalue()


def list_of(blobs, digest):
    return blobs.path(digest).with_suffix(".chunks")


def run_sql(blobs, statement):
    with closing(sqlite3.connect(blobs.folder / "chunks.sqlite")) as database, database:
        database.execute(statement)


def stored(blobs):
    return b"".join(path.read_bytes() for path in blobs.folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("size", [0, 10, MB, MB + 1, 3 * MB])
def test_every_way_to_store_and_read_agrees(blobs, tmp_path, size):
    content = OLD[:size]
    (file := tmp_path / "file").write_bytes(content)

    digest = blobs.put_file(file)

    assert digest == digest_of(content) and digest in blobs
    assert BlobStore(blobs.folder)[digest] == copied(blobs, digest) == content
    assert list(blobs.read_all([digest])) == list(blobs.copies()) == [(digest, content)]
    size = blobs.size()
    assert (blobs.put(content), blobs.size()) == (digest, size)
    assert {p.stat().st_mode & 0o777 for p in blobs.folder.rglob("*") if p.is_file()} == {0o600}


def test_a_packed_blob_can_be_copied_and_a_missing_one_cannot(blobs):
    with blobs.batch() as put:
        digests = [put(b"%d" % n) for n in range(9)]

    assert copied(blobs, digests[3]) == b"3"
    with pytest.raises(BlobError, match="missing"):
        copied(blobs, "0" * 64)
    with pytest.raises(FileNotFoundError):
        blobs.put_file(blobs.folder / "absent")


def test_a_row_inserted_into_a_csv_costs_little(blobs):
    numbers = random.Random(3)
    rows = [b"%d,%f,%f\n" % (n, numbers.random(), numbers.random()) for n in range(200_000)]
    blobs.put(b"".join(rows))
    size = blobs.size()

    for at in (0, 70_000, 199_999):
        rows.insert(at, b"0,new,row\n")
        blobs.put(b"".join(rows))

    assert size < len(b"".join(rows)) * 0.6
    assert blobs.size() < size * 1.1


def test_memory_does_not_grow_with_the_file(blobs, tmp_path):
    with (file := tmp_path / "file").open("wb") as writer:
        for n in range(48):
            writer.write(random.Random(n).randbytes(MB))
    blobs.put(OLD)  # This loads the libraries.

    tracemalloc.start()
    try:
        digest = blobs.put_file(file)
        with (tmp_path / "copy").open("wb") as copy:
            blobs.copy_to(digest, copy)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < 4 * MB
    assert digest == digest_of(file.read_bytes()) == digest_of((tmp_path / "copy").read_bytes())


def test_a_large_blob_that_release_0_1_stored_whole_is_read_reused_and_deleted(blobs):
    path = blobs.path(digest := digest_of(OLD))
    path.parent.mkdir(parents=True)
    path.write_bytes(OLD)

    assert blobs[digest] == copied(blobs, digest) == OLD
    assert (blobs.put(OLD), blobs.size()) == (digest, len(OLD))
    path.write_bytes(NEW)
    blobs.put(OLD)
    assert blobs[digest] == copied(blobs, digest) == OLD
    blobs.erase({digest})
    assert digest not in blobs and blobs.size() < MB / 10


DAMAGE = {
    "a lost chunk": lambda blobs, _: run_sql(blobs, "DELETE FROM contents WHERE id = 5"),
    "a chunk of noise": lambda blobs, _: run_sql(
        blobs, "UPDATE contents SET content = zeroblob(99) WHERE id = 5"
    ),
    "a chunk cut short": lambda blobs, _: run_sql(
        blobs, "UPDATE contents SET content = substr(content, 1, 999) WHERE id = 5"
    ),
    "a lost database": lambda blobs, _: (blobs.folder / "chunks.sqlite").unlink(),
    "an empty list": lambda _, path: path.write_bytes(b""),
    "a list cut short": lambda _, path: path.write_bytes(path.read_bytes()[:-7]),
    "a list out of order": lambda _, path: path.write_bytes(
        path.read_bytes()[32:] + path.read_bytes()[:32]
    ),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_found_before_anything_is_written_and_storing_again_repairs_it(blobs, damage):
    digest = blobs.put(OLD)
    damage(blobs, list_of(blobs, digest))
    blobs, file = BlobStore(blobs.folder), io.BytesIO()

    with pytest.raises(BlobError, match="damaged"):
        blobs[digest]
    with pytest.raises(BlobError, match="damaged"):
        blobs.copy_to(digest, file)

    assert not file.getvalue()
    assert blobs[blobs.put(OLD)] == OLD


def test_a_corrupt_database_is_named_and_small_blobs_still_work(blobs):
    digest = blobs.put(OLD)
    (blobs.folder / "chunks.sqlite").write_bytes(b"ruined" * 1000)
    blobs = BlobStore(blobs.folder)

    with pytest.raises(BlobError, match=r"chunks\.sqlite"):
        copied(blobs, digest)
    assert blobs[blobs.put(b"small")] == b"small"


def test_a_chunk_lives_as_long_as_any_blob_needs_it(blobs):
    old, new, other = map(blobs.put, (OLD, NEW, OTHER))
    size = blobs.size()

    assert blobs.sweep(set(), spare_newer_than_s=60) == (0, 0)
    expected = blobs.sweep({new}, spare_newer_than_s=0, dry_run=True)
    assert blobs.size() == size
    assert blobs.sweep({new}, spare_newer_than_s=0) == expected

    assert expected.blobs == 2 and expected.bytes == pytest.approx(size - blobs.size(), rel=0.05)
    assert blobs[new] == NEW and old not in blobs and other not in blobs
    assert blobs.size() < len(NEW) * 1.05
    blobs.sweep(set(), spare_newer_than_s=0)
    assert blobs.size() < MB / 10


def test_a_sweep_keeps_a_large_blob_that_was_just_reused(blobs):
    digests = list(map(blobs.put, (OLD, NEW, OTHER)))
    for digest in digests:
        os.utime(list_of(blobs, digest), (time.time() - 999,) * 2)
    blobs.put(OLD)
    assert blobs.renew([digests[2], "0" * 64]) == {"0" * 64}

    blobs.sweep(set(), spare_newer_than_s=60)

    assert list(map(blobs.get, digests)) == [OLD, None, OTHER]


def test_erasing_leaves_only_the_chunks_that_another_blob_contains(blobs):
    old, new = map(blobs.put, (OLD, NEW))
    assert b"an inserted line" in stored(blobs)

    blobs.erase({new})

    assert b"an inserted line" not in stored(blobs)
    assert blobs[old] == OLD and new not in blobs


def test_a_search_sees_every_stretch_of_a_very_large_blob_whole(blobs):
    content = random.Random(4).randbytes(17 * MB)
    blobs.put(content)

    first, second = (part for _, part in blobs.copies())

    assert content.startswith(first) and content.endswith(second)
    assert len(first) + len(second) - len(content) >= 100_000


def test_a_search_sees_what_is_left_of_a_damaged_blob(blobs):
    digest = blobs.put(NEW)
    run_sql(blobs, "DELETE FROM contents WHERE id = 2")

    assert [found for found, part in blobs.copies() if b"an inserted line" in part] == [digest]


def test_writers_of_shared_chunks_and_sweeps_can_run_at_once(blobs):
    def work(n):
        own, content = BlobStore(blobs.folder), OTHER + b"%d" % n
        digest = own.put(content)
        own.sweep(set(), spare_newer_than_s=60)
        return own[digest] == content

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


PUT_FILE = """
import os, signal, sys
from pathlib import Path
from refold.events.store.blobs import BlobStore

def die(event, arguments):
    if event == "os.rename":
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die)
BlobStore(Path(sys.argv[1])).put_file(sys.argv[2])
"""


@pytest.mark.parametrize("when", ["among the chunks", "before the list"])
def test_a_kill_harms_no_other_blob_and_a_sweep_frees_what_it_left(blobs, tmp_path, when):
    digest, size = blobs.put(OLD), blobs.size()
    (file := tmp_path / "file").write_bytes(OTHER)
    source = file if when == "before the list" else "/dev/urandom"

    with subprocess.Popen([sys.executable, "-c", PUT_FILE, blobs.folder, source]) as process:
        try:
            if when == "among the chunks":
                wait_until(lambda: blobs.size() > size + 4 * MB)
            else:
                process.wait(60)
        finally:
            process.kill()

    assert process.returncode == -signal.SIGKILL
    assert blobs[digest] == OLD and digest_of(OTHER) not in blobs
    blobs.sweep(set(), spare_newer_than_s=60)
    assert blobs.size() < size * 1.01 and blobs[digest] == OLD


FULL_DISK = """
import os, sys
from pathlib import Path
from refold.events.errors import StorageError
from refold.events.store.blobs import BlobStore

disk = Path(sys.argv[1])
blobs, content = BlobStore(disk / "blobs"), os.urandom(3_000_000)
kept, unused = blobs.put(content), blobs.put(os.urandom(3_000_000))
size = blobs.size()
try:
    blobs.put(os.urandom(9_000_000))
except StorageError as error:
    print("No space left" in str(error), blobs.size() == size)
space = os.statvfs(disk)
(disk / "filler").write_bytes(bytes(space.f_bavail * space.f_bsize - 500_000))
print(blobs.sweep({kept}, spare_newer_than_s=0).blobs, blobs[kept] == content)
"""


def test_a_full_disk_keeps_no_part_of_a_blob_and_a_sweep_needs_little_room(tmp_path):
    mount = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=12m none "$0" && exec "$@"']
    if not shutil.which("unshare") or subprocess.run([*mount, tmp_path, "true"]).returncode:
        pytest.skip("cannot mount a small disk here")

    printed = subprocess.check_output([*mount, tmp_path, sys.executable, "-c", FULL_DISK, tmp_path])

    assert printed == b"True True\n1 True\n"
