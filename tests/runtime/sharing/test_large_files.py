"""Files that are stored in chunks work with undo, verify, export, import, purge and gc."""

import random
import sqlite3
import sys
from contextlib import closing

from pyfastcdc import FastCDC

from refold.events.store.blobs import digest_of
from refold.events.store.home import Home
from refold.runtime.sharing.gc import collect
from support.user import DONE, shell

MB = 1024 * 1024
DATA = random.Random(1).randbytes(2 * MB)
INSERT = """
import sqlite3, sys
with sqlite3.connect("app.db") as database:
    database.execute("INSERT INTO items VALUES (?, ?)", (sys.argv[1], b"new"))
"""


def test_twenty_inserts_into_a_database_cost_less_than_a_second_copy(user):
    path, numbers = user.project / "app.db", random.Random(2)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE items (name TEXT UNIQUE, data BLOB)")
        # Random bytes do not compress, so only sharing chunks can pass.
        rows = [(f"{numbers.random()}", numbers.randbytes(400)) for _ in range(28_000)]
        database.executemany("INSERT INTO items VALUES (?, ?)", rows)
    user.write("insert.py", INSERT)
    original = path.read_bytes()
    inserts = [f"{sys.executable} insert.py {n / 20}" for n in range(20)]

    user.work("Add twenty rows.", [shell(*inserts), DONE])

    changes = [c for event in user.events("checkpoint") for c in event.get("changes", ())]
    assert len({c["after"]["blob"] for c in changes if c["path"] == "app.db"}) == 20
    assert 13e6 < len(original) < Home(user.home).blobs.size() < 2 * len(original)
    user.run("verify").expect()
    user.run("undo").expect()
    assert path.read_bytes() == original


def test_a_colleague_can_undo_a_change_to_a_large_file(user, colleague, exported):
    rows = b"".join(b"%d,row\n" % n for n in range(150_000))
    user.write("data.csv", rows)
    user.work("Add a row.", [shell("echo last,row >> data.csv"), DONE])
    colleague.write("data.csv", rows + b"last,row\n")

    colleague.run("import", exported()).expect()
    colleague.run("verify").expect()
    colleague.run("undo").expect()

    assert (colleague.project / "data.csv").read_bytes() == rows


def test_verify_reports_a_lost_chunk(user):
    user.write("data.bin", DATA)
    user.work("Go.", [shell("echo more >> data.bin"), DONE])
    with closing(sqlite3.connect(user.home / "blobs" / "chunks.sqlite")) as database, database:
        database.execute("DELETE FROM contents WHERE id = 3")

    run = user.run("verify").expect(1)

    assert digest_of(DATA) in run.out + run.err


def test_gc_keeps_the_chunks_that_a_remaining_session_shares(user):
    user.write("data.bin", DATA + random.Random(3).randbytes(2 * MB))
    user.work("First.", [shell("touch first"), DONE])
    first, home = user.log.stem, Home(user.home)
    user.write("data.bin", DATA)
    user.work("Second.", [shell("rm data.bin"), DONE])
    user.log.with_stem(first).unlink()

    assert collect(home, spare_s=0).freed_bytes > 1.9 * MB

    assert home.blobs.size() < 2.2 * MB
    user.run("undo").expect()
    assert (user.project / "data.bin").read_bytes() == DATA


def test_purge_finds_a_secret_that_spans_chunks_and_keeps_a_blob_that_shares_others(user):
    # A cut depends on the bytes before it, so look for a start that puts one inside the secret.
    secret, chunker = b"heliotrope-walrus-91-marzipan-otter-57", FastCDC(32 * 1024)
    for seed in range(100_000):
        start = random.Random(seed).randbytes(40_000)
        cut = next(chunker.cut_buf(start + secret + DATA[:99])).length - len(start)
        if 8 <= cut <= len(secret) - 8:
            break
    user.write("leaky.bin", start + secret + DATA)
    user.write("clean.bin", DATA)
    user.work("Go.", [shell("rm clean.bin"), DONE])
    halves, blobs = (secret[:cut], secret[cut:]), Home(user.home).blobs
    assert secret not in user.stored() and all(half in user.stored() for half in halves)
    assert blobs.size() < 1.2 * len(DATA)

    user.run("purge", user.log.stem, "--yes", input=secret + b"\n").expect()

    assert not any(half in user.stored() for half in halves)
    user.run("verify").expect()
    user.run("undo").expect()
    assert (user.project / "clean.bin").read_bytes() == DATA
