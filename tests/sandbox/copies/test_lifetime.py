import asyncio
import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import anyio
import pytest

from refold.events.errors import RefoldError
from refold.events.files import FileState
from refold.sandbox.checkpoints.stat_cache import StatCache
from refold.sandbox.copies.lease import abandoned, discard, sweep
from refold.sandbox.files.safe_read import stamp_of
from support.sandboxed import until

pytestmark = pytest.mark.anyio
KILLED = """
import anyio, os, sys
from pathlib import Path
from refold.events.store.home import Home
from refold.sandbox.copies.workspace_copy import working_tree
async def main():
    async with working_tree(Home(Path(sys.argv[1])), Path.cwd(), {}, {}, name="killed") as tree:
        print(tree.folder, flush=True)
        os.kill(os.getpid(), 9)
anyio.run(main)
"""


def left_by_a_kill(home, project):
    environment = os.environ | {"TMPDIR": str(project.parent)}
    arguments = [sys.executable, "-c", KILLED, home]
    ended = subprocess.run(arguments, cwd=project, env=environment, capture_output=True, text=True)
    return Path(ended.stdout.strip())


def many(source, count):
    state = FileState(source.store.blobs.put(b"same"), 0o644)
    return {f"f{number}": state for number in range(count)}


async def test_a_copy_is_private_and_is_removed_when_its_block_raises(source):
    with pytest.raises(KeyError):
        async with source.tree(files=many(source, 1)) as tree:
            root = tree.folder.parent.parent
            assert stat.S_IMODE(root.stat().st_mode) == 0o700
            assert (tree.folder / "f0").stat().st_nlink == 1
            await tree.run("mkdir -p locked/in; touch locked/in/f; chmod 0 locked/in locked")
            raise KeyError

    assert not root.exists() and not list(source.home.glob("trees/*"))


async def test_one_trees_commands_cannot_write_another(source, on_each_backend):
    source.write({"a": "1"})

    async with source.tree() as one, source.tree(name="two") as two:
        await one.run(f"echo 2 > {two.folder}/a || echo 2 > {source.workspace}/a", fails=True)
        assert await two.run("cat a") == "1"


async def test_the_first_checkpoint_of_a_large_tree_uses_the_stat_cache(source):
    files = many(source, 1000)

    async with source.tree(files=files) as tree:
        known = StatCache(source.home, str(tree.folder), source.store.blobs).digests
        assert set(known) == {stamp_of(path.stat()) for path in tree.folder.iterdir()}
        (tree.folder / "f0").write_text("edit")
        found = source.covered(tree.folder)
        assert [path for path in files if found[path] != files[path]] == ["f0"]

    assert not list(source.home.glob("cache/stats/*"))


async def test_a_missing_blob_is_named_in_the_error(source):
    with pytest.raises(RefoldError, match=r"cannot build 'a'.* is missing"):
        async with source.tree(files=many(source, 1) | {"a": FileState("0" * 64, 0o644)}):
            pass


async def test_cancelling_the_build_leaves_nothing(source):
    async def work():
        async with source.tree(files=many(source, 2000)):
            await anyio.sleep_forever()

    record = source.home / "trees/one"
    task = asyncio.ensure_future(work())
    await until(record.exists)
    folder = Path(record.read_text())
    await until((folder / "f0").exists)
    task.cancel()
    await asyncio.wait([task])

    assert task.cancelled()
    assert not folder.exists()
    assert not record.exists()
    assert not folder.parent.parent.exists()


async def test_a_tree_in_use_is_never_removed_or_reused(source):
    async with source.tree() as tree:
        discard(source.home, "one")
        with pytest.raises(RefoldError, match="in use"):
            async with source.tree():
                pass

        assert (abandoned(source.store.folder, "one"), sweep(source.store.folder)) == (None, 0)
        assert tree.folder.is_dir()


async def test_a_killed_runs_tree_waits_a_day_for_a_resume(source):
    folder = left_by_a_kill(source.home, source.workspace)

    async with source.tree():
        assert abandoned(source.store.folder, "killed") == folder
    os.utime(source.home / "trees/killed", (time.time() - 25 * 3600,) * 2)
    async with source.tree():
        assert abandoned(source.store.folder, "killed") is None

    assert not folder.exists()


def test_gc_removes_a_killed_runs_tree(user):
    folder = left_by_a_kill(user.home, user.project)

    assert "1 working tree" in user.run("gc", "--dry-run").expect().out
    assert folder.exists()
    assert user.run("gc", "--json").expect().lines[0]["freed_trees"] == 1
    assert not folder.exists()


def test_a_damaged_record_or_a_bad_name_removes_nothing(user):
    user.write("a", "mine")
    (user.home / "trees").mkdir(parents=True)
    (user.home / "trees/damaged").write_text(str(user.project))

    discard(user.home, "damaged")
    with pytest.raises(RefoldError, match="cannot name"):
        discard(user.home, "../../../project/a")

    assert user.read("a") == "mine"
