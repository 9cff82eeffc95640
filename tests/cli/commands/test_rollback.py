import os
import pty
import shutil
import signal
import time

import pytest

from refold.events.store.blobs import BlobStore
from refold.sandbox.exec import commands_ended_at
from support.approvals import call
from support.rules import texts
from support.sandboxed import require
from support.scripted_provider import Patch, Reply, ToolCall
from support.user import DONE, KEY, shell, wait_until

LINES = "".join(f"line {number}\n" for number in range(1, 21))


def turn(user, *commands, prompt="Go."):
    resume = "last" if user.logs() else None
    return user.work(prompt, [shell(*commands), DONE] if commands else [DONE], resume=resume)[1]


def next_request(user):
    return turn(user, prompt="Next.")[0].body


@pytest.fixture
def repository(user):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    (user.home.parent / ".gitconfig").write_text("[user]\nname = T\nemail = t@example.invalid\n")
    user.write("a.txt", LINES)
    user.git("init", "-qb", "main")
    user.git("add", ".")
    user.git("commit", "-qm", "Start")


@pytest.mark.parametrize("in_git", [False, True])
def test_what_the_shell_did_is_undone_and_redone_exactly(user, request, in_git):
    if in_git:
        request.getfixturevalue("repository")
    user.write("a.txt", LINES + "uncommitted")
    user.write("dir/b.bin", b"\0\xff\r\n")
    user.write(os.fsdecode(b"caf\xe9"), "not UTF-8")
    user.write(".env", "SECRET=1")
    user.write(".gitignore", ".env\n")
    (user.project / "link").symlink_to("a.txt")
    before = user.files()
    turn(
        user,
        "sed -i s/line/LINE/ a.txt; mv dir moved; chmod 755 a.txt; rm caf* .env .gitignore",
        "ln -sf moved link; mkdir -p empty/too; seq 3 > made",
        *(["git reset --hard"] if in_git else []),
    )
    after = user.files()

    undone = user.run("undo").expect()
    assert user.files() == before != after
    assert {"M a.txt", "A dir/b.bin", "D made", "A caf\\xe9"} <= set(undone.out.splitlines())
    user.run("redo").expect()
    assert user.files() == after


def test_the_users_edits_and_a_second_sessions_stay(user):
    user.write("a.txt", LINES)
    turn(user, "sed -i 's/^line 2$/agent/' a.txt")
    first = user.log.stem
    user.work("Other.", [shell("echo theirs > other.txt"), DONE])
    user.write("a.txt", user.read("a.txt").replace("line 15", "mine"))
    user.write("new.txt", "mine")

    user.run("undo", first).expect()
    assert user.read("a.txt") == LINES.replace("line 15", "mine")
    assert (user.read("other.txt"), user.read("new.txt")) == ("theirs\n", "mine")


def test_a_conflict_writes_nothing_and_force_and_keep_lose_nothing(user):
    user.write("a.txt", LINES)
    turn(user, "sed -i 's/^line 2$/agent/' a.txt; touch made")
    user.write("a.txt", user.read("a.txt").replace("agent", "mine"))
    files, log = user.files(), user.log.read_bytes()

    assert "conflict: a.txt: the same lines" in user.run("undo").expect(1).err
    assert (user.files(), user.log.read_bytes()) == (files, log)

    user.run("undo", "--force").expect()
    assert user.read("a.txt") == LINES
    user.run("redo").expect()
    assert user.files() == files

    assert "kept: a.txt" in user.run("undo", "--keep", "./a.txt").expect().out
    assert os.listdir(user.project) == ["a.txt"] and "mine" in user.read("a.txt")
    assert "a.txt" in texts(next_request(user), "user")[0]


def test_undoing_a_turn_that_changed_nothing_touches_nothing(user):
    turn(user, "echo one > a.txt")
    turn(user, "cat a.txt")
    stamp = (user.project / "a.txt").stat()

    assert "Changed 0 paths" in user.run("undo").expect().out
    assert (user.project / "a.txt").stat().st_ctime_ns == stamp.st_ctime_ns


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_text("rot")])
def test_a_lost_snapshot_is_an_error_and_not_a_file_that_never_was(user, damage):
    user.write("a.txt", LINES)
    turn(user, "echo agent > a.txt; touch made")
    digest = user.events("checkpoint")[-1]["changes"][0]["before"]["blob"]
    damage(BlobStore(user.home / "blobs").path(digest))
    files = user.files()

    failed = user.run("undo").expect(1)
    assert "a.txt" in failed.err and digest in failed.err and user.files() == files


def test_a_lost_manifest_does_not_end_the_session(user):
    turn(user, "touch one")
    shutil.rmtree(user.home / "blobs")
    turn(user, "touch two")

    user.run("undo").expect()
    assert os.listdir(user.project) == ["one"]


def test_a_dry_run_previews_and_marks_what_was_only_observed(user):
    user.configure("record_writes = false")
    add = Patch("*** Begin Patch\n*** Add File: exact\n+x\n*** End Patch")
    user.work("Go.", [Reply(calls=[add]), shell("touch seen"), DONE])
    files, stored = user.files(), user.stored()

    preview = user.run("undo", "--dry-run").expect().out.splitlines()
    assert preview[:2] == ["Delete exact", "Delete seen  (observed)"]
    assert user.run("undo", "--dry-run", "--json").lines[0]["observed"] == ["seen"]
    assert (user.files(), user.stored()) == (files, stored)


@pytest.mark.parametrize(("answer", "code", "left"), [(b"y\n", 0, []), (b"\n", 1, ["made"])])
def test_in_a_terminal_it_asks_first(user, answer, code, left):
    turn(user, "touch made")
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    user.run("undo", stdin=theirs, stdout=theirs).expect(code)

    assert b"Delete made" in os.read(ours, 4096) and os.listdir(user.project) == left
    os.close(ours)
    os.close(theirs)


def test_a_rollback_that_is_killed_halfway_is_finished_and_can_be_reversed(user):
    for number in range(1500):
        user.write(f"f/{number}", f"old {number}")
    before = user.files()
    turn(user, "sed -i s/old/new/ f/*")
    after = user.files()
    with user.start("undo") as process:
        wait_until(lambda: "old" in user.read("f/0"))
        process.kill()

    user.run("redo").expect()
    assert user.files() == after
    user.run("undo").expect()
    assert user.files() == before


def test_a_killed_undo_that_is_run_again_takes_back_one_turn_and_not_two(user):
    turn(user, "touch first")
    turn(user, "touch second third")
    user.run("undo").expect()
    user.log.write_bytes(b"".join(user.logged().splitlines(keepends=True)[:-1]))
    user.write("second", "")
    user.write("third", "mine")

    again = user.run("undo").expect(1)
    assert sorted(os.listdir(user.project)) == ["first", "third"]
    assert "D second" in again.out and "not restored: third" in again.out


def killed_in(user, command):
    with user.asking("Go.", [shell(f"{command}; echo UP-$((6*7)); sleep 60")]) as process:
        wait_until(lambda: b"UP-42" in user.logged())
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: commands_ended_at(user.home, user.log.stem))
    time.sleep(0.05)  # File times come from a coarse clock.


def test_an_unrecorded_killed_command_rolls_back_and_the_users_later_changes_stay(user):
    user.configure("record_writes = false")
    user.write("a.txt", LINES)
    killed_in(user, "rm a.txt; touch made")
    user.write("mine.txt", "written after the crash")

    undone = user.run("undo")
    assert sorted(os.listdir(user.project)) == ["a.txt", "mine.txt"]
    assert "not restored: mine.txt" in undone.out


def test_what_could_not_be_restored_is_named_and_is_no_success(user):
    user.configure("record_writes = false")
    user.write(".gitignore", "build/\n")
    user.write("build/out", "x")
    with (user.project / "data.bin").open("wb") as big:
        big.truncate(21 * 2**20)
    script = [shell("rm data.bin build/out; touch made"), DONE]
    run = user.ask("Go.", script, "--permission", "full").expect()

    undone = user.run("undo").expect(1).out
    assert "Undo cannot restore data.bin (too large)" in run.err
    assert "D made" in undone and "not restored: data.bin" in undone
    assert "not restored: build" in undone and "not all was restored" in undone


def test_calls_that_could_reach_past_the_project_are_named(user):
    outside = call(
        "exec_command", cmd="touch ../far", outside_sandbox=True, reason="It belongs there."
    )
    script = [
        outside,
        call("exec_command", cmd="touch sent", network=True),
        shell("touch near"),
        DONE,
    ]
    user.ask("Go.", script, "--permission", "full").expect()

    assert "network stays: `touch ../far`, `touch sent`\n" in user.run("undo").expect().out
    assert (user.root / "far").exists() and not user.files()


def test_a_file_with_a_key_comes_back_with_the_key_and_not_its_mask(user):
    user.write("settings.py", f"key = '{KEY}'\n")
    turn(user, "cat settings.py; rm settings.py")

    user.run("undo").expect()
    assert user.read("settings.py") == f"key = '{KEY}'\n" and KEY.encode() not in user.logged()


def test_a_new_hard_link_is_undone_without_writing_through_it(user):
    user.write("a", "mine")
    user.write("b", "other")
    turn(user, "ln -f a b")

    user.run("undo").expect()
    assert (user.read("a"), user.read("b")) == ("mine", "other")


def test_a_patch_to_a_hard_linked_file_is_undone_under_both_names(user):
    user.write("a", "old\n")
    os.link(user.project / "a", user.project / "b")
    edit = Patch("*** Begin Patch\n*** Update File: a\n@@\n-old\n+new\n*** End Patch")
    user.work("Go.", [Reply(calls=[edit]), DONE])

    user.run("undo").expect()
    assert user.read("b") == "old\n" and (user.project / "a").samefile(user.project / "b")


def test_a_file_that_the_user_changed_is_not_replaced_from_a_stale_copy(user):
    user.write("a.txt", "old\n")
    turn(user, "cat a.txt")
    user.write("a.txt", "old\nmine\n")
    replace = "*** Begin Patch\n*** Delete File: a.txt\n*** Add File: a.txt\n+new\n*** End Patch"
    _, requests = user.work("On.", [Reply(calls=[Patch(replace)]), DONE], resume="last")

    assert "Someone else has changed a.txt" in texts(requests[1].body, "result")[-1]
    assert user.read("a.txt") == "old\nmine\n"
    assert user.events("tool_finished")[-1]["stale"]

    user.work("I know.", [Reply(calls=[Patch(replace)]), DONE], resume="last")
    assert user.read("a.txt") == "new\n"


@pytest.mark.parametrize("since", ["another run", "a read", "a read that was rolled back"])
def test_what_counts_as_read_outlasts_a_restart_and_follows_the_conversation(user, since):
    user.write("ä.txt", "old\n")
    turn(user, "cat ä.txt")
    user.write("ä.txt", "old\nmine\n")
    turn(user, "true" if since == "another run" else "cat ä.txt")
    if "rolled back" in since:
        user.run("undo").expect()
    replace = "*** Begin Patch\n*** Delete File: ä.txt\n*** Add File: ä.txt\n+new\n*** End Patch"
    user.work("On.", [Reply(calls=[Patch(replace)]), DONE], resume="last")

    assert user.read("ä.txt") == ("new\n" if since == "a read" else "old\nmine\n")


def test_files_only_tells_the_model_and_keeps_the_conversation(user):
    turn(user, "touch made", prompt="First.")
    user.run("rollback", "--to", "start", "--only", "files").expect()

    first, note, _ = texts(next_request(user), "user")
    assert first == "First." and "put these files back" in note and "made" in note
    assert os.listdir(user.project) == []


def test_conversation_only_takes_the_plan_back_but_not_the_files_or_the_money(user):
    def plan(step):
        return Reply(
            calls=[ToolCall("update_plan", {"plan": [{"step": step, "status": "pending"}]})]
        )

    user.work("First.", [plan("one"), DONE])
    user.work("Second.", [plan("two"), shell("touch made"), DONE], resume="last", effort="low")
    [before] = user.run("status", "--json").lines
    user.run("rollback", "--to", "turn:2", "--only", "conversation").expect()
    [after] = user.run("status", "--json").lines

    assert after["plan"][0]["step"] == "one" and os.listdir(user.project) == ["made"]
    assert (after["cost"], after["model"]) == (before["cost"], before["model"])
    assert "Second." not in texts(next_request(user), "user")


def test_a_point_between_two_calls_closes_the_second_as_not_run(user):
    turn(user, "touch one", "touch two")
    user.run("rollback", "--to", str(user.events("tool_finished")[0]["seq"])).expect()

    assert os.listdir(user.project) == ["one"] and user.run("status", "--json").lines[0]["idle"]
    assert "Not run" in texts(next_request(user), "result")[1]


def test_every_branch_is_shown_and_can_be_returned_to(user):
    turn(user, "touch trunk", prompt="Trunk.")
    turn(user, "touch left", prompt="Left.")
    user.run("undo").expect()
    turn(user, "touch right", prompt="Right.")
    assert "nothing to redo" in user.run("redo").expect(1).err

    rows = [row.split(maxsplit=1) for row in user.run("log", "--tree").expect().out.splitlines()]
    assert [text for _, text in rows] == [
        "● turn 1  Trunk.",
        "├─○ turn 2  Left.",
        "● turn 2  Right.",
    ]
    user.run("rollback", "--to", rows[1][0]).expect()
    assert sorted(os.listdir(user.project)) == ["left", "trunk"]
    assert texts(next_request(user), "user") == ["Trunk.", "Left.", "Next."]


@pytest.mark.parametrize("point", ["turn:0", "turn:2", "9999", "0", "-1", "yesterday", "undo "])
def test_an_unknown_point_is_named_and_nothing_is_written(user, point):
    turn(user, "touch made")
    log = user.log.read_bytes()
    for command in (["rollback", f"--to={point}"], ["fork", f"--at={point}"]):
        assert user.run(*command).expect(2).err.count("\n") == 1
    assert [path.read_bytes() for path in user.logs()] == [log]


def test_time_travel_needs_no_key(user):
    turn(user, "touch made")
    del user.env["DEEPSEEK_API_KEY"]
    for command, files in (("undo", []), ("redo", ["made"]), ("fork", ["made"])):
        user.run(command).expect()
        assert list(user.files()) == files


@pytest.mark.usefixtures("repository")
class TestInARepository:
    def test_checkpoints_and_rollbacks_leave_it_alone(self, user):
        user.git("init", "-q", "nested")
        user.write("nested/inner.txt", "old")
        before = user.files(git=True)
        turn(user, "echo new | tee a.txt nested/inner.txt")

        user.run("undo").expect()
        assert user.files(git=True) == before

    def test_the_agents_commit_stays_and_the_command_that_drops_it_is_given(self, user):
        start = user.git("rev-parse", "HEAD")
        turn(user, "echo more >> a.txt", "git commit -qam Agent")

        assert f"git reset {start}" in user.run("undo").expect().out
        assert user.read("a.txt") == LINES and user.git("log", "-1", "--format=%s") == "Agent"

    def test_what_the_agent_staged_is_not_passed_over_in_silence(self, user):
        turn(user, "touch new", "git add new")

        assert "take it back: git reset\n" in user.run("undo").expect().out

    def test_old_files_are_not_laid_over_another_branch(self, user):
        turn(user, "touch made")
        user.git("switch", "-qc", "other")
        user.git("add", ".")
        user.git("commit", "-qm", "Mine")

        assert "git has since moved from main" in user.run("undo").expect(1).err
        assert (user.project / "made").exists()

    def test_nor_over_what_a_pull_brought_though_a_turn_has_passed(self, user):
        turn(user, "sed -i 's/^line 2$/agent/' a.txt")
        user.write("a.txt", user.read("a.txt") + "pulled\n")
        user.git("commit", "-qam", "Pulled")
        turn(user, "true")

        assert "git has since moved" in user.run("rollback", "--to", "start").expect(1).err

    def test_committing_the_agents_work_does_not_block_its_undo(self, user):
        turn(user, "echo more >> a.txt")
        user.git("commit", "-qam", "Mine")

        user.run("undo").expect()
        assert user.read("a.txt") == LINES


def test_in_the_home_folder_the_store_is_never_snapshotted(user):
    require("bubblewrap")  # Landlock cannot hide a path inside the workspace.
    user.project = user.home.parent
    turn(user, "touch made")
    turn(user, "touch more")

    changes = [c["path"] for event in user.events("checkpoint") for c in event.get("changes", ())]
    assert changes == ["made", "more"]


def test_a_folder_that_the_user_brings_in_after_a_crash_is_not_the_commands(user):
    user.configure("record_writes = false")
    user.write("old/inner/code", LINES)
    user.write("../photos/2019/cat", "the only copy")
    killed_in(user, "mv old new")
    (user.root / "photos").rename(user.project / "photos")
    (user.project / "empty").mkdir()

    user.run("undo").expect(1)
    assert sorted(os.listdir(user.project)) == ["empty", "old", "photos"]
    assert user.read("photos/2019/cat") == "the only copy" and user.read("old/inner/code") == LINES


def test_a_session_whose_folder_is_gone_does_not_undo_in_another_project(user):
    for name in ("README", "a", "b", "../other/README", "../other/thesis"):
        user.write(name, name)
    killed_in(user, "rm a")
    moved, other, logged = user.root / "moved", user.root / "other", user.logged()
    user.project.rename(moved)

    assert "is gone" in user.run("undo", user.log.stem, cwd=other).expect(1).err
    assert sorted(os.listdir(other)) == ["README", "thesis"] and user.logged() == logged
    user.run("undo", user.log.stem, cwd=moved).expect()
    assert (moved / "a").read_text() == "a"


def test_keep_follows_links_and_a_typo_in_it_writes_nothing(user):
    user.write("dir/notes", "old")
    (user.project / "link").symlink_to("dir")
    (user.root / "alias").symlink_to(user.project)
    turn(user, "echo new > dir/notes")

    for wrong in ("dir/ntoes", "../home"):
        assert wrong in user.run("undo", "--keep", wrong).expect(2).err
    for spelling in ("link/notes", user.root / "alias/dir/notes"):
        assert "kept: dir/notes" in user.run("undo", "--keep", spelling, "--dry-run").expect().out
    assert user.read("dir/notes") == "new\n"


def test_the_model_hears_of_a_kept_file_after_a_second_undo_too(user):
    turn(user, "touch first")
    turn(user, "touch spared.txt")
    user.run("undo", "--keep", "spared.txt").expect()
    user.run("undo").expect()

    assert b"spared.txt" in next_request(user)


def test_last_is_found_from_a_subfolder_but_not_from_another_repository(user):
    user.write("src/deep/a", "old\n")
    user.write("vendor/.git/HEAD", "")
    turn(user, "echo new > src/deep/a")
    deep = user.project / "src/deep"

    assert "+new" in user.run("diff", "a", cwd=deep).expect().out
    user.run("undo", cwd=user.project / "vendor").expect(2)
    user.run("undo", cwd=deep).expect()
    assert user.read("src/deep/a") == "old\n"
    user.env["HOME"] = str(user.project)
    user.run("redo", cwd=deep).expect(2)


def test_an_older_session_never_stands_in_for_a_last_one_whose_start_is_damaged(user):
    turn(user, "touch older")
    user.work("Another.")
    damaged = user.log
    damaged.write_bytes(user.logged().partition(b"\n")[2])

    assert f"salvage {damaged.stem}" in user.run("undo").expect(1).err
    assert os.listdir(user.project) == ["older"]


def test_the_log_of_an_unrecorded_job_stays_and_does_not_block_the_undo(user):
    user.configure("record_writes = false")
    user.write("a", "old")
    turn(user, "echo new > a", "(while :; do echo $RANDOM; done > server.log) &")

    assert "not restored: server.log" in user.run("undo").expect(1).out
    assert user.read("a") == "old" and user.read("server.log")


def test_what_force_overwrote_can_be_had_after_redo_is_gone(user):
    user.write("a", "old")
    turn(user, "echo new > a")
    user.write("a", "mine")
    user.run("undo", "--force").expect()
    seq = user.events("rolled_back")[0]["seq"]
    turn(user)

    user.run("fork", "--at", str(seq - 1), "--into", "../saved").expect()
    assert user.read("../saved/a") == "mine"
