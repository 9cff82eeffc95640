import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.events.log.verify import verify
from refold.events.store.blobs import digest_of
from refold.events.store.home import Home
from support.exports import events_in, sealed
from support.logs import add_turn, new_journal
from support.user import DONE, shell


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("home"))
    journal = new_journal(home.log_path("sound"))
    for _ in range(3):
        add_turn(journal)
    journal.close()
    return journal.path.read_bytes().splitlines(keepends=True), home


def checked(sound, lines, head=None):
    home = sound[1]
    home.log_path("copy").write_bytes(b"".join(lines))
    return verify(home.log_path("copy"), home.blobs, head)


@given(at=st.integers(1, 22), how=st.sampled_from(["edit", "remove", "swap", "repeat"]))
def test_tampering_is_located(sound, at, how):
    lines = list(sound[0])
    lines[at : at + 2] = {
        "edit": [lines[at].replace(b'"ts":1', b'"ts":2'), lines[at + 1]],
        "remove": [lines[at + 1]],
        "swap": [lines[at + 1], lines[at]],
        "repeat": [lines[at - 1], lines[at], lines[at + 1]],
    }[how]

    assert [(fault.kind, fault.seq) for fault in checked(sound, lines).faults] == [("line", at + 1)]


def test_an_edit_is_found_though_the_lines_after_it_were_sealed_again(sound):
    log = b""
    for number, line in enumerate(sound[0], 1):
        content = line[: line.rindex(b',"hash"')]
        if number == 2:
            log += line.replace(b"Go.", b"No.")
        else:
            digits = hashlib.sha256(log + content).hexdigest()[:12]
            log += content + b',"hash":"%b"}\n' % digits.encode()

    assert checked(sound, [log]).faults[0].seq == 2


def test_a_head_tells_growth_from_a_cut_or_a_rewrite(sound):
    lines = sound[0]
    head = digest_of(b"".join(lines[:10]))
    rewritten = sealed(events_in(b"".join(lines).replace(b"Go.", b"No.")))

    assert checked(sound, lines[:10], head).anchor.status == "same"
    grown = checked(sound, lines, head[:8])
    assert (grown.ok, grown.anchor.status, grown.anchor.seq) == (True, "grown", 10)
    for false in (lines[:9], [rewritten]):
        assert checked(sound, false).ok
        assert not checked(sound, false, head).ok


def test_a_purge_is_known_but_the_old_head_no_longer_vouches(user):
    user.work("The password is heliotrope.")
    old = digest_of(user.logged())
    new = json.loads(user.run("purge", "last", "--json", input=b"heliotrope").out)["sessions"][0]

    assert "purged since" in user.run("verify", "--head", old).expect(1).out
    assert "a purge or an export" in user.run("verify", "--head", new["head"]).expect().out


def test_a_lost_blob_is_named_with_its_event_and_path(user):
    user.work("Go.", [shell("echo one > a.txt", "echo two > b.txt"), DONE])
    blobs = Home(user.home).blobs
    blobs.path(digest_of(b"one\n")).unlink()
    blobs.path(digest_of(b"two\n")).write_bytes(b"2\n")

    missing, damaged = json.loads(user.run("verify", "--json").expect(1).out)["faults"]

    assert [missing["seq"], damaged["seq"]] == [e["seq"] for e in user.events("checkpoint")[1:]]
    assert (missing["path"], damaged["path"]) == ("a.txt", "b.txt")
    assert "missing" in missing["message"] and "damaged" in damaged["message"]


def test_a_request_that_does_not_rebuild_is_found_and_damage_offers_salvage(user):
    user.work("A prompt that is long enough to be quoted, and not copied.")
    assert "cannot detect a truncated" in user.run("verify").expect().out
    edited = user.logged().replace(b"A prompt", b"A PROMPT")

    user.log.write_bytes(sealed(events_in(edited)))
    assert "does not rebuild" in user.run("verify").expect(1).out
    user.log.write_bytes(edited)
    assert f"refold salvage {user.log.stem}" in user.run("verify").expect(1).out
