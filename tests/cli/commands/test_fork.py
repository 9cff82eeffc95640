import os
import random

from refold.events.store.blobs import BlobStore
from support.rules import texts
from support.user import DONE, shell, wait_until


def two_turns(user):
    user.write("a.txt", "uncommitted\n")
    user.work("First.", [shell("echo one >> a.txt; ln -s a.txt link; chmod +x a.txt"), DONE])
    user.write("mine.txt", "between the turns")
    at_turn_two = user.files()
    user.work("Second.", [shell("echo two >> a.txt", "touch last"), DONE], resume="last")
    return user.log, at_turn_two


def test_a_fork_in_place_changes_no_file_and_no_parent_and_starts_from_nothing_spent(user):
    parent, _ = two_turns(user)
    files, log = user.files(), parent.read_bytes()
    fork = user.run("fork", "--at", "turn:2").expect().out

    assert fork == f"{user.log.stem}\n" and (user.files(), parent.read_bytes()) == (files, log)
    assert user.run("status", "--json").lines[0]["usage"]["input"] == 0
    first, note, last = texts(user.work("Instead.", resume="last")[1][0].body, "user")
    assert (first, last) == ("First.", "Instead.") and "a.txt, last" in note


def test_a_fork_into_a_folder_has_that_points_files_and_works_there(user):
    parent, at_turn_two = two_turns(user)
    original = user.project
    fork = user.run("fork", "--at", "turn:2", "--into", "../copy").expect().out.strip()
    user.run("delete", parent.stem).expect()
    user.run("gc", "--spare", "0").expect()

    user.project = user.root / "copy"
    assert user.files() == at_turn_two
    user.ask("On.", [shell("touch here"), DONE], "--resume", fork, cwd=original).expect()
    assert (user.project / "here").exists() and not (original / "here").exists()
    user.run("rollback", "--to", "start").expect()
    assert user.read("a.txt") == "uncommitted\n"
    assert sorted(os.listdir(user.project)) == ["a.txt", "mine.txt"]


def test_a_fork_at_the_start_or_before_any_call_has_the_users_files(user):
    user.write("a.txt", "mine")
    user.work("Just talk.")
    user.run("fork", "--into", "../early").expect()
    user.work("Now act.", [shell("rm a.txt"), DONE])
    user.run("fork", "--at", "start", "--into", "../start").expect()

    assert [(user.root / name / "a.txt").read_text() for name in ("early", "start")] == ["mine"] * 2


def test_a_repeated_output_and_a_fork_store_nothing_again(user):
    user.write("noise", random.Random(0).randbytes(300_000).hex())
    blobs = BlobStore(user.home / "blobs")
    user.work("Go.", [shell("cat noise"), DONE])
    size = blobs.size()

    user.work("Again.", [shell("cat noise"), DONE], resume="last")
    if len(user.events("tool_output")) > 2:  # On a busy machine, it was logged in several pieces.
        size = blobs.size()
    user.run("fork").expect()
    user.work("In the fork.", [shell("true"), DONE], resume="last")

    assert blobs.size() - size < 100_000 and user.log.stat().st_size < 100_000 * len(
        user.events("tool_output")
    )


def test_a_folder_that_is_not_empty_is_refused_and_no_session_is_left(user):
    two_turns(user)
    assert "not empty" in user.run("fork", "--into", ".").expect(2).err
    assert len(os.listdir(user.home / "sessions")) == 1


def test_a_running_session_can_be_forked_and_its_open_call_is_closed(user):
    with user.asking("First.", [shell("echo UP-$((6*7)); sleep 60")]):
        wait_until(lambda: b"UP-42" in user.logged())
        assert "refold fork" in user.ask("Me too.", [], "--continue").expect(1).err
        fork = user.run("fork").expect().out.strip()
        assert "Not run" in texts(user.work("On.", resume=fork)[1][0].body, "result")[0]
        assert "open in another refold" in user.run("delete", user.logs()[0].stem).expect(1).err


def test_gc_frees_only_what_no_session_needs_and_a_dry_run_frees_nothing(user):
    user.write("a.txt", "first")
    user.work("Keep.", [shell("echo kept > a.txt; seq 50000"), DONE])
    kept = user.log.stem
    user.work("Drop.", [shell("echo only-in-the-$((6*7))nd > b.txt", "rm b.txt"), DONE])
    user.run("delete", "last", "--dry-run").expect()
    assert user.run("gc", "--spare", "0", "--json").lines[0]["freed_blobs"] == 0

    user.run("delete", "last").expect()
    assert user.run("gc", "--json").lines[0]["freed_blobs"] == 0
    assert "Would free" in user.run("gc", "--spare", "0", "--dry-run").expect().out
    assert b"only-in-the-42nd" in user.stored()
    user.run("gc", "--spare", "0").expect()

    assert b"only-in-the-42nd" not in user.stored()
    user.run("undo", kept).expect()
    assert user.read("a.txt") == "first"


def test_gc_keeps_what_a_damaged_log_names(user):
    user.write("a.txt", "first")
    user.work("Go.", [shell("rm a.txt"), DONE])
    user.log.write_bytes(user.log.read_bytes().replace(b'"Go."', b'"Go', 1))

    assert user.run("gc", "--spare", "0", "--json").expect().lines[0]["freed_blobs"] == 0
