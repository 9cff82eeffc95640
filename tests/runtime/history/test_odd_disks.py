"""Undo on a disk that ignores case, and on one that the agent has filled. Mounting needs root."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from support.user import DONE, User, shell

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="mounting needs root")


@contextmanager
def mounted(folder, *arguments):
    if subprocess.run(["mount", *arguments, folder], capture_output=True).returncode:
        pytest.skip(f"cannot mount {arguments}")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def ignoring_case(user):
    if not shutil.which("mkfs.exfat"):
        pytest.skip("needs exfatprogs and exfat-fuse")
    image = user.root / "image"
    with image.open("wb") as file:
        file.truncate(16 << 20)
    subprocess.run(["mkfs.exfat", image], check=True, capture_output=True)
    with mounted(user.project, "-t", "exfat-fuse", "-o", "loop", image):
        yield


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_rename_that_only_changes_case_is_undone(user, ignoring_case, is_recorded):
    user.configure(f"record_writes = {str(is_recorded).lower()}")
    names = ["button.tsx", "src/a", *["node_modules/index.js"] * is_recorded]
    for name in names:
        user.write(name, name)
    before = user.files()
    renames = [("button.tsx", "Button.tsx"), ("src", "Src")]
    renames += [("node_modules/index.js", "node_modules/Index.js")] * is_recorded
    user.write("../renames", "".join(f"rename('{old}', '{new}');" for old, new in renames))
    user.ask("Go.", [shell("perl ../renames"), DONE]).expect()
    after = user.files()
    assert "Button.tsx" in after and "Src/a" in after

    user.run("undo").expect()
    assert user.files() == before
    user.run("redo").expect()
    assert user.files() == after


@pytest.mark.parametrize("place", ["project", ""])
def test_when_the_agent_fills_the_disk_undo_frees_it_or_says_what_to_delete(tmp_path, place):
    (tmp_path / place).mkdir(exist_ok=True)
    with mounted(tmp_path / place, "-t", "tmpfs", "-o", "size=30m", "tmpfs"):
        user = User(tmp_path)
        user.write("a", "old")
        user.ask("Go.", [shell("echo new > a; cat /dev/zero > junk"), DONE])

        undone = user.run("undo")
        if undone.code:
            assert "The agent made junk" in undone.err
            (user.project / "junk").unlink()
            user.run("undo").expect()
        assert list(user.files()) == ["a"] and user.read("a") == "old"
