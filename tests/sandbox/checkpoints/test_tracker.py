import mmap
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from refold.events.errors import RefoldError
from refold.events.files import Covered
from refold.events.store.manifest import manifest_blobs, read_manifest
from refold.sandbox.checkpoints.tracker import Tracker
from support.workspaces import gaps, summary, walk

however_it_is_watched = pytest.mark.parametrize(
    "limits", [{}, {"file_watches": 0}, {"watches": 1}, {"watches": 0}], ids=str
)
MANY_FILES = "mkdir a b; for n in $(seq 300); do echo $n > a/$n; echo b$n > b/$n; done"


def wait_for_stable_stamps():
    time.sleep(0.06)


def test_the_first_manifest_holds_exact_bytes_modes_links_and_empty_folders(project):
    (project.path / os.fsdecode(b"caf\xe9")).mkdir()
    (project.path / os.fsdecode(b"caf\xe9/\xff\n")).write_bytes(b"a\r\n\xff")
    snapshot = project.start("mkdir -m 700 empty; echo x > run; chmod 751 run; ln -s /nowhere link")

    files = read_manifest(snapshot.manifest, project.blobs)

    assert files == walk(project.path)
    assert project.blobs[files["caf\0e9/\0ff\n"].blob] == b"a\r\n\xff"
    assert (project.count_files(), snapshot.head, snapshot.uncovered) == (3, None, ())


@however_it_is_watched
def test_what_a_command_changes_is_reported_once(project, limits):
    project.start("mkdir -p d/e; echo 1 > d/e/f; echo 2 > g; echo 3 > h; echo 4 > same", **limits)

    look = project.run("mv d moved; echo more >> g; chmod +x h; touch same; ln -s g link")

    assert summary(look) == {
        **dict.fromkeys(["d", "d/e", "d/e/f"], "deleted"),
        **dict.fromkeys(["moved", "moved/e", "moved/e/f", "link"], "created"),
        **dict.fromkeys(["g", "h"], "changed"),
    }
    assert project.scan().changes == ()
    assert summary(project.run("echo again > moved/e/f")) == {"moved/e/f": "changed"}


@however_it_is_watched
@pytest.mark.parametrize("settled", [False, True])
def test_a_rewrite_with_the_same_size_and_time_is_seen(project, limits, settled):
    file = project.path / "f"
    file.write_text("0")
    os.utime(file, (1, 1))
    if settled:
        wait_for_stable_stamps()
    project.start(**limits)

    for digit in "123456789":
        file.write_text(digit)
        os.utime(file, (1, 1))
        assert summary(project.scan()) == {"f": "changed"}


@however_it_is_watched
def test_a_write_through_a_hard_link_is_seen_under_every_name(project, limits):
    project.start("mkdir d; echo 1 > d/a; echo 2 > shared; ln shared ../outside", **limits)

    assert summary(project.run("echo x >> ../outside")) == {"shared": "changed"}
    assert summary(project.run("ln d/a b; echo x >> b")) == {"d/a": "changed", "b": "created"}
    assert summary(project.run("echo y >> d/a")) == {"d/a": "changed", "b": "changed"}


def test_a_write_through_a_link_that_is_gone_again_is_seen(project):
    project.start("echo 1 > a")

    assert summary(project.run("ln a ../b; echo x >> ../b; rm ../b")) == {"a": "changed"}


def test_a_write_through_mmap_is_seen(project):
    project.start("echo 1234 > f")

    with open(project.path / "f", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0] = 0
        assert summary(project.scan(full=True)) == {"f": "changed"}
        wait_for_stable_stamps()
        project.scan(full=True)
        memory[1] = 0  # The page is dirty already, so no time changes.

    assert summary(project.scan()) == {"f": "changed"}


def test_a_write_through_an_open_mapping_can_be_found_ahead_of_a_scan(project):
    project.sh("mkdir d; echo 123 > d/f; echo 1 > other")
    wait_for_stable_stamps()
    project.start()

    with open(project.path / "d/f", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0] = 0
        found = project.tracker.find_unreported(lambda seen: None)
        assert found == ["d/f"]
        project.tracker.suspect(found)
        assert summary(project.scan()) == {"d/f": "changed"}


def test_a_change_is_seen_when_the_notifications_overflow(project):
    queue = Path("/proc/sys/fs/inotify/max_queued_events")
    if not queue.exists() or int(queue.read_text()) > 100_000:
        pytest.skip("there is no inotify queue that is quick to fill")
    project.start("touch a b; mkdir d; echo 1 > d/last")

    for n in range(int(queue.read_text())):
        os.utime(project.path / "ab"[n % 2])

    assert summary(project.run("echo 2 > d/last")) == {"d/last": "changed"}


def test_a_folder_that_becomes_a_link_is_not_followed(project):
    project.start("mkdir d ../private; echo 1 > d/f; echo secret > ../private/f")

    look = project.run("echo 2 > d/f; rm -r d; ln -s ../private d")

    assert summary(look) == {"d": "changed", "d/f": "deleted"}


def test_a_workspace_that_is_replaced_is_followed_and_one_that_is_gone_is_an_error(project):
    project.start("echo 1 > a")

    look = project.run("cd ..; mv project old; mkdir project; echo 2 > project/b")

    assert summary(look) == {"a": "deleted", "b": "created"}
    shutil.rmtree(project.path)
    with pytest.raises(RefoldError, match="cannot read the workspace"):
        project.scan()


def test_undo_never_deletes_what_was_moved_in_from_where_it_cannot_be_put_back(project):
    project.sh("mkdir -p .venv/deep; echo 1 > .venv/deep/only; echo 2 > a; echo 3 > ../old")
    if sys.platform != "linux" or project.sh("stat -c %W a").strip() == b"0":
        pytest.skip("the file system keeps no birth times")
    wait_for_stable_stamps()
    project.start()

    look = project.run("mv .venv backup; mv a b; echo more >> b; cp -p ../old copy; ln ../old link")

    assert gaps(look) == {".venv": "ignored", "backup/deep/only": "moved in"}
    project.undo(look)
    assert set(walk(project.path)) == {"a", "backup", "backup/deep", "backup/deep/only"}


def test_a_fifo_is_named_and_never_opened(project):
    assert gaps(project.start("mkfifo pipe .gitignore; echo 1 > f")) == dict.fromkeys(
        ["pipe", ".gitignore"], "special file"
    )

    look = project.run("rm f; mkfifo f")

    assert (look.changes, gaps(look)) == ((), {"f": "special file"})


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read anything")
def test_what_cannot_be_read_is_named_and_not_taken_for_deleted_or_created(project):
    snapshot = project.start("mkdir d; echo 1 > d/f; echo 2 > g; chmod 0 g")
    assert gaps(snapshot) == {"g": "unreadable"}

    look = project.run("chmod 644 d g")

    assert (summary(look), gaps(look)) == ({"d": "changed"}, {"d": "unreadable"})
    project.undo(look)
    assert project.scan().changes == ()
    assert project.inventory().files == walk(project.path)


def test_our_own_state_is_never_in_a_snapshot(project):
    project.home = project.path / "state"
    project.blobs.folder = project.home / "blobs"
    snapshot = project.start("mkdir state; echo key > state/config.toml; echo 1 > f")

    look = project.scan("state/config.toml")

    assert gaps(snapshot) == {"state": "refold's own"}
    assert (look.changes, look.uncovered, list(project.inventory().files)) == ((), (), ["f"])


def test_a_file_that_outgrows_the_cap_can_still_be_put_back(project):
    project.start("echo small > f", file_bytes=100)

    look = project.run("seq 100 > f")

    assert gaps(look) == {"f": "too large"}
    project.undo(look)
    assert (project.path / "f").read_text() == "small\n"


def test_a_file_that_shrinks_below_the_cap_is_not_taken_for_created(project):
    assert gaps(project.start("seq 100 > f", file_bytes=100)) == {"f": "too large"}

    look = project.run("echo 1 > f")

    assert (look.changes, gaps(look)) == ((), {"f": "too large"})
    assert look.covered == (Covered("f", walk(project.path)["f"]),)
    assert summary(project.run("rm f")) == {"f": "deleted"}


def test_over_the_cap_on_paths_the_rest_is_named_and_a_patch_is_still_covered(project):
    snapshot = project.start(f"{MANY_FILES}; echo 1 > top", paths=400)
    assert (gaps(snapshot), project.count_files()) == ({"b": "over the cap"}, 301)

    project.scan("b/1")
    look = project.run("rm b/1 b/2 a/1")

    assert summary(look) == {"a/1": "deleted", "b/1": "deleted"}
    assert gaps(look) == {"b": "over the cap"}


def test_a_top_folder_with_too_many_names_is_named_as_a_whole(project):
    assert gaps(project.start("touch $(seq 20)", paths=10)) == {".": "over the cap"}

    project.scan("1")

    assert summary(project.run("rm 1 2")) == {"1": "deleted"}
    assert project.resume().changes == ()


def test_over_the_cap_on_bytes_data_goes_without_before_source_does(project):
    for name in "ab":
        (project.path / name).write_bytes(name.encode() * 300_000)

    snapshot = project.start("mkdir -p src/deep; seq 100 > src/deep/main", total_bytes=600_000)

    assert gaps(snapshot) == {"b": "over the cap"}


def test_out_of_time_the_rest_is_named(project):
    snapshot = project.start("mkdir d; touch d/f g", scan_s=0)

    assert gaps(snapshot) == {"d": "over the cap", "g": "over the cap"}


def test_progress_can_stop_the_first_scan(project):
    project.sh(MANY_FILES)

    def stop(seen):
        raise KeyboardInterrupt(seen)

    with pytest.raises(KeyboardInterrupt, match="500"):
        Tracker(project.path, project.blobs, project.home).start(stop)
    project.start()
    assert project.count_files() == 600


def test_resuming_reports_what_changed_meanwhile_and_nothing_else(project):
    project.start("mkdir node_modules; touch node_modules/x a b; seq 100 > big", file_bytes=100)
    project.run("echo 1 > a; mkdir -p .venv/lib")
    project.close()

    project.sh("rm b; echo 1 > c; echo 1 > big; touch .venv/lib/y; echo '!.venv' > .gitignore")
    look = project.resume()

    assert summary(look) == {"b": "deleted", "c": "created", ".gitignore": "created"}
    assert gaps(look) == {}
    assert {found.path for found in look.covered} == {"big", ".venv", ".venv/lib", ".venv/lib/y"}


def test_a_later_session_shares_all_but_the_folders_that_changed(project):
    first = manifest_blobs(project.start(MANY_FILES).manifest, project.blobs)

    second = manifest_blobs(project.start("echo new > a/1").manifest, project.blobs)

    assert len(second - first) == 4  # The file, its folder, the top folder and the manifest.


@pytest.mark.parametrize("mishap", ["swept", "cache damaged", "cache deleted", "file rewritten"])
def test_the_stat_cache_never_makes_a_manifest_wrong(project, mishap):
    project.sh(MANY_FILES)
    wait_for_stable_stamps()
    project.start()
    (cache,) = (project.home / "cache/stats").iterdir()
    match mishap:
        case "swept":
            project.blobs.sweep(set(), spare_newer_than_s=0)
        case "cache damaged":
            cache.write_bytes(cache.read_bytes()[:-5] + b"12345")
        case "cache deleted":
            cache.unlink()
        case "file rewritten":
            project.sh("cp -p a/1 ../was; echo 7 > a/1; touch -r ../was a/1")

    manifest = project.start().manifest

    assert read_manifest(manifest, project.blobs) == walk(project.path)
    assert all(digest in project.blobs for digest in manifest_blobs(manifest, project.blobs))
