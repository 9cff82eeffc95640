import os
import pty
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refold.events.files import FileChange, FileState
from refold.events.store.blobs import digest_of
from refold.sandbox.checkpoints.unified_diff import file_diff
from refold.sandbox.exec import commands_ended_at
from support.scripted_provider import Patch, Reply
from support.user import DONE, KEY, shell, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

LINES = "".join(f"line {number}\n" for number in range(1, 21))


def git(folder, *arguments, patch=None):
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(
        ["git", *arguments], cwd=folder, env=environment, input=patch, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def as_git_sees(folder):
    return {
        path.relative_to(folder): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode & 0o100)
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def copy_of(user):
    return shutil.copytree(user.project, user.root / "copy", symlinks=True)


def piped(user, *arguments):
    with user.start("diff", *arguments) as process:
        out, err = process.communicate()
    assert process.returncode == 0, err
    return out


def turn(user, *commands):
    user.work("work", [shell(*commands), DONE], resume="last" if user.logs() else None)


def test_git_applies_every_kind_of_change_forwards_and_backwards(user):
    for name in ("edit", "gone", "run", "to-link", "to-folder", "folder/in", "a b", "emptied"):
        user.write(name, LINES)
    user.write("crlf", b"a\r\nb\r\nlone\rcr\r\n")
    user.write("unended", b"a\nb")
    user.write("image", bytes(range(256)) * 9)
    user.write("empty-gone", b"")
    (user.project / "from-link").symlink_to("edit")
    (user.project / "link").symlink_to("edit")
    copy = copy_of(user)
    before = as_git_sees(copy)
    turn(
        user,
        "sed -i 's/line 2$/two/;s/line 19/++ x/' edit 'a b'; rm gone empty-gone; chmod +x run",
        "ln -sf edit to-link; rm to-folder; mkdir to-folder; echo x >to-folder/x; : >emptied",
        "rm -r folder from-link; echo x >folder; echo x >from-link; ln -sf run link; mkdir hollow",
        r"sed -i s/b/c/ crlf; echo >>unended; printf 'x\0' >>image; printf '\0' >new-image",
        r"""touch 'new empty'; echo x >$'odd\n\t"\\\xff'; echo x >'é ü'; printf x >'end '""",
    )

    patch = piped(user)

    git(copy, "apply", patch=patch)
    assert as_git_sees(copy) == as_git_sees(user.project) != before
    git(copy, "apply", "-R", patch=patch)
    assert as_git_sees(copy) == before


CONTENT = st.lists(
    st.sampled_from([b"a\n", b"b\n", b"c\r\n", b"\n", b"-- x\n", b"\\ x\n", b"d", b"\r", b"\xff"]),
    max_size=30,
).map(b"".join)


@settings(max_examples=60)
@given(CONTENT, CONTENT, CONTENT)
def test_git_turns_any_text_into_any_other_with_the_patch(old, new, shared):
    old, new = old + shared + new, new + shared + old + b"z"
    blobs = {digest_of(content): content for content in (old, new)}
    patch = file_diff(FileChange("f", *(FileState(blob, 0o644) for blob in blobs)), blobs)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "f")).write_bytes(old)
        git(folder, "apply", patch=patch)
        assert file.read_bytes() == new
        git(folder, "apply", "-R", patch=patch)
        assert file.read_bytes() == old


def test_the_users_edits_stay_out_even_in_a_file_that_the_agent_edits_and_moves(user):
    user.write("a", LINES)
    copy = copy_of(user)
    turn(user, "sed -i 's/line 1$/first/' a")
    user.write("a", user.read("a").replace("line 10", "mine"))
    user.write("notes", "mine\n")
    turn(user, "sed -i 's/line 20/last/' a")
    turn(user, "mv a b")

    run = user.run("diff").expect()

    assert "mine" not in run.out
    assert run.err == ""
    git(copy, "apply", patch=run.out.encode())
    assert os.listdir(copy) == ["b"]
    assert (copy / "b").read_text() == LINES.replace("line 1\n", "first\n").replace(
        "line 20", "last"
    )


def test_building_on_the_users_lines_still_gives_a_patch_that_applies_and_says_so(user):
    user.write("a", LINES)
    copy = copy_of(user)
    turn(user, "sed -i 's/line 1$/first/' a")
    user.write("a", user.read("a").replace("line 10", "mine").replace("line 18", "apart"))
    turn(user, "sed -i 's/mine/mine, improved/' a")

    run = user.run("diff").expect()

    assert "built on your edits" in run.err
    git(copy, "apply", patch=run.out.encode())
    assert (copy / "a").read_text() == user.read("a").replace("apart", "line 18")


def test_undone_turns_and_refused_patches_are_not_changes(user):
    turn(user, "echo 1 >kept")
    turn(user, "echo 2 >undone")
    user.run("undo").expect()
    refused = "*** Begin Patch\n*** Update File: kept\n@@\n-absent\n+x\n*** End Patch"
    user.work("more", [Reply(calls=[Patch(refused)]), shell("echo 3 >later"), DONE], resume="last")

    assert user.run("diff", "--stat").out == "A kept (+1 -0)\nA later (+1 -0)\n2 files, +2 -0\n"
    assert user.run("diff", "last", "--turn", "2", "--stat").out.startswith("A later (+1 -0)\n1 f")
    assert "this branch has 2" in user.run("diff", "--turn", "3").expect(2).err


def test_paths_narrow_it_and_an_unknown_one_is_an_error(user):
    user.write("gone", "x\n")
    turn(user, "mkdir src; echo 1 >src/a; echo 2 >src2; rm gone")

    def paths(*arguments, **options):
        report = user.run("diff", "--json", *arguments, **options).expect().lines[0]
        return [(file["path"], file["status"]) for file in report["files"]]

    assert paths("src/", "gone") == [("gone", "deleted"), ("src/a", "added")]
    assert paths(user.log.stem[:6], "a", cwd=user.project / "src") == [("src/a", "added")]
    assert "no session or path 'typo'" in user.run("diff", "typo").expect(2).err
    assert "outside" in user.run("diff", "..").expect(2).err


def test_ignored_files_stay_out_even_after_the_rules_are_deleted(user):
    user.write(".gitignore", "*.secret\n")
    user.write("deep/a.secret", "hush\n")
    user.write(".env", "PASSWORD=hush\n")
    turn(user, "rm -r .gitignore deep; echo A=1 >>.env; echo A= >.env.example")

    run = user.run("diff").expect()

    assert "hush" not in run.out + user.run("diff", "--json").out
    assert "b/.env.example" in run.out
    assert ".env, deep/a.secret" in run.err
    assert user.run("diff", "--ignored").out.count("hush") == 2


def test_in_a_subfolder_of_a_repository_paths_start_at_its_top_as_git_expects(user):
    git(user.root, "init")
    user.write("a", "old\n")
    turn(user, "echo new >a")

    git(user.project, "apply", "-R", patch=piped(user))

    assert user.read("a") == "old\n"


def test_a_terminal_gets_colour_but_neither_keys_nor_a_files_escapes(user):
    user.write("a", f"{KEY}\n")
    turn(user, r"printf '\033[2Jwiped\n' >>a")
    ours, theirs = pty.openpty()
    shown = b""
    with user.start("diff", stdout=theirs), open(ours, "rb", buffering=0) as screen:
        os.close(theirs)
        with suppress(OSError):
            while chunk := screen.read(4096):
                shown += chunk

    assert b"\x1b[32m+\\x1b[2Jwiped" in shown
    assert KEY not in shown.decode() + user.run("diff", "--json").out
    assert "holds a provider key" in user.run("diff").err


def test_what_checkpoints_do_not_cover_is_named(user):
    turn(user, "mkfifo pipe")

    assert "not covered by checkpoints: pipe" in user.run("diff").expect().err


def test_a_change_made_after_a_crash_is_named_but_neither_shown_nor_credited(user):
    with user.asking("work", [shell("echo agent >a; sleep 60")]):
        wait_until((user.project / "a").exists)
    wait_until(lambda: commands_ended_at(user.home, user.log.stem))
    time.sleep(0.05)  # File times are coarser than the clock.
    user.write("a", "mine\n")
    user.work("go on", resume="last")

    run = user.run("diff").expect()

    assert run.out == ""
    assert "uncertain: a" in run.err
    assert user.run("blame", "a", "--json").lines == [[]]


def test_a_missing_blob_is_named_and_no_half_patch_is_written(user):
    turn(user, "echo 1 >a", "echo 2 >b")
    digest = digest_of(b"2\n")
    (user.home / "blobs" / digest[:2] / digest[2:]).unlink()

    run = user.run("diff").expect(1)

    assert run.out == ""
    assert f"cannot show 'b': blob {digest} is missing" in run.err
