import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from refold.events.errors import BlobError, StorageError
from refold.events.files import FileState
from refold.events.store.blobs import BlobStore, digest_of
from refold.events.store.manifest import Manifests, manifest_blobs, read_manifest, write_manifest

CONTENTS = [b"", *(b"content %d " % n * 1000 for n in range(9))]


@pytest.fixture
def blobs(tmp_path):
    return BlobStore(tmp_path / "blobs")


@pytest.fixture(params=["one by one", "in a batch"])
def store(request, blobs):
    def store(contents=CONTENTS):
        with blobs.batch() as put:
            return list(map(put if request.param == "in a batch" else blobs.put, contents))

    return store


def files(blobs):
    return [path for path in blobs.folder.rglob("*") if path.is_file()]


def test_what_is_stored_is_read_back_and_kept_once_and_private(blobs, store):
    digests = store()
    size = blobs.size()

    assert store() == digests
    assert [BlobStore(blobs.folder)[digest] for digest in digests] == CONTENTS
    assert blobs.size() == size >= sum(map(len, CONTENTS))
    assert all(digest in blobs for digest in digests)
    assert {path.stat().st_mode & 0o777 for path in files(blobs)} == {0o600}


@pytest.mark.parametrize("digest", ["0" * 64, "../../secret", ""])
def test_asking_for_what_is_not_there_is_an_error_and_writes_nothing(blobs, digest):
    with pytest.raises(BlobError):
        blobs[digest]

    assert digest not in blobs
    assert (blobs.size(), blobs.sweep(set(), spare_newer_than_s=0)) == (0, (0, 0))
    assert not blobs.folder.exists()


def test_damage_is_found_and_storing_the_content_again_repairs_it(blobs, store):
    digest = store()[1]
    for path in files(blobs):
        path.write_bytes(path.read_bytes().replace(b"content 0", b"CONTENT 0"))
    with pytest.raises(BlobError, match="damaged"):
        BlobStore(blobs.folder)[digest]

    # SQLite may answer a connection that was open all along from its cache.
    with BlobStore(blobs.folder).batch() as put:
        list(map(put, CONTENTS))

    assert BlobStore(blobs.folder)[digest] == CONTENTS[1]


def test_a_corrupt_pack_is_named(blobs):
    kept = blobs.put(b"kept")
    (blobs.folder / "pack.sqlite").write_bytes(b"ruined" * 1000)

    assert blobs[kept] == b"kept"
    with pytest.raises(BlobError, match=r"pack\.sqlite"):
        blobs["0" * 64]
    with pytest.raises(StorageError, match=r"pack\.sqlite"), blobs.batch() as put:
        list(map(put, CONTENTS))


def test_a_sweep_frees_what_is_not_kept_and_a_dry_run_only_counts_it(blobs, store):
    digests = store()
    keep, size = set(digests[:3]), blobs.size()
    expected = (7, sum(map(len, CONTENTS[3:])))

    assert blobs.sweep(keep, spare_newer_than_s=60) == (0, 0)
    assert blobs.sweep(keep, spare_newer_than_s=0, dry_run=True) == expected
    assert blobs.size() == size
    assert blobs.sweep(keep, spare_newer_than_s=0) == expected

    assert {digest for digest in digests if digest in blobs} == keep
    assert blobs.size() < size / 2
    assert not any(b"content 8" in path.read_bytes() for path in files(blobs))


def test_a_sweep_keeps_an_old_blob_that_was_just_reused(blobs, store):
    digests = store()
    time.sleep(0.05)
    reused_at = time.time()
    time.sleep(0.05)
    store(CONTENTS[:5])
    assert blobs.renew([digests[5], "0" * 64]) == {"0" * 64}

    blobs.sweep(set(), spare_newer_than_s=time.time() - reused_at)

    assert [digest for digest in digests if digest in blobs] == digests[:6]


def test_a_sweep_removes_the_draft_that_a_kill_left(blobs):
    digest = blobs.put(b"kept")
    draft = blobs.path(digest).with_suffix(".1234.draft")
    draft.write_bytes(b"ke")

    assert blobs.sweep({digest}, spare_newer_than_s=60) == (1, 2)
    assert not draft.exists()


def test_writers_and_sweeps_can_run_at_once(blobs):
    def work(_):
        own, contents = BlobStore(blobs.folder), [*CONTENTS, os.urandom(300_000)]
        with own.batch() as put:
            digests = list(map(put, contents))
        own.sweep(set(), spare_newer_than_s=60)
        return [own[digest] for digest in digests] == contents

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(12)))


def test_a_manifest_needs_only_the_blobs_that_it_lists(blobs):
    file, folder = FileState(blobs.put(b"x"), 0o644), FileState(mode=0o755)
    manifest = write_manifest([("d", {"f": file}), ("", {"d": folder})], [], blobs.put)
    other = blobs.put(b"other")

    blobs.sweep(manifest_blobs(manifest, blobs), spare_newer_than_s=0)

    assert read_manifest(manifest, blobs) == {"d": folder, "d/f": file}
    assert digest_of(b"x") in blobs and other not in blobs


def test_a_manifest_that_is_not_one_or_never_ends_is_refused(blobs):
    listing = blobs.put(b"[]")
    for _ in range(40):
        row = b'["%s",448,null,null,"%s"]' % (b"n" * 5000, listing.encode())
        listing = blobs.put(b"[%s,%s]" % (row, row))
    endless = b'{"format":1,"uncovered":[],"listing":"%s"}' % listing.encode()

    for content in (b"nonsense", endless):
        with pytest.raises(BlobError, match="manifest"):
            read_manifest(blobs.put(content), blobs)


def test_reading_many_at_once_gives_what_reading_each_does(blobs, store):
    digests = store([b"%d" % n for n in range(8)]) * 20
    digests.insert(5, missing := digest_of(b"never stored"))

    assert list(blobs.get_all(digests)) == [(digest, blobs.get(digest)) for digest in digests]
    with pytest.raises(BlobError, match=f"{missing} is missing"):
        list(blobs.read_all(digests))


def test_a_blob_is_found_in_every_manifest_that_shares_its_folder(blobs):
    file, folder = FileState(blobs.put(b"x"), 0o644), FileState(mode=0o755)
    shared = [("d/e", {"f": file}), ("d", {"e": folder})]
    first, second, without = (
        write_manifest(folders, [], blobs.put)
        for folders in (
            [*shared, ("", {"d": folder})],
            [*shared, ("new", {}), ("", {"d": folder, "new": folder})],
            [("", {})],
        )
    )
    manifests = Manifests(blobs, {file.blob})

    assert list(map(manifests.add, (first, second, without))) == [{file.blob}, {file.blob}, set()]
    assert manifests.named == {digest for digest, _ in blobs.copies()}
