"""A user edits a project while commands and jobs write to it in every way, and refold is killed.

After each round, every change must have the right author, and undo must leave exactly the user's
work. A file that both wrote must keep the user's version, or be named as a conflict.
"""

import json
import os
import random
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

import anyio

from support.approvals import command, opened
from support.recorded import commit_all, save_by_rename
from support.sandboxed import PYTHON
from support.user import DONE, User, wait_until

FOLDERS = ("src", "data")  # git ignores the second.
TEXT = "".join(f"line {number}\n" for number in range(20))
WRITER = Path(__file__).with_name("random_writer.py")


def stress_test(folder, backend, chance, runs, tally):
    for number in range(runs):
        user = User(folder / str(number))
        user.configure(f'sandbox_backend = "{backend}"')
        _round(user, chance, tally)
        shutil.rmtree(user.root)


def _round(user, chance, tally):
    user.write(".gitignore", "data/\n")
    for name in (f"{top}/{who}{n}" for top in FOLDERS for who in ("agent", "user") for n in "0123"):
        user.write(name, f"{name}\n{TEXT}")
    for top in FOLDERS:
        user.write(f"{top}/both", TEXT)
        user.write(f"{top}/agent_folder/inner/file", "inner")
    shutil.copy(WRITER, user.root)
    commit_all(user)
    before, how = user.files(), chance.choice(["command", "command", "job", "job", "kill"])
    editor = _Editor(user, chance.random())
    writer = f"{PYTHON} -IS {user.root / WRITER.name} {chance.random()}"
    _run(user, how, writer, editor, chance)

    async def undo(**options):
        async with opened(user, [], resume="last") as (session, _):
            return await session.rollback("undo", **options)

    undone = anyio.run(undo)
    if clashes := [each.path for each in undone.conflicts]:
        undone = anyio.run(lambda: undo(keep=clashes))
    _check_authors(user, editor)
    left = [each.path for each in undone.unrestored]
    # A file that was open at a kill may have been written by anyone since.
    assert all(path in editor.saved or how == "kill" for path in clashes), clashes
    assert not undone.conflicts and not undone.git and not undone.commits, undone.conflicts
    assert not left or (left == ["data"] and "data/both" in editor.saved), undone.unrestored
    expected = {name: state[1] for name, state in before.items()} | editor.saved
    # What was moved out of an ignored folder stays if that folder does, and undo names it.
    moved_out = {name for name in undone.kept if left and "agent" in name}
    moved_out |= {str(folder) for name in moved_out for folder in Path(name).parents} - {*before}
    for name, (mode, content) in (now := user.files()).items():
        if name in moved_out:
            continue
        if name not in clashes and not (left and name.startswith("data/") and "user" not in name):
            assert content == expected.get(name, "should be gone"), name
            assert name in editor.saved or mode == before[name][0], name
    missing = expected.keys() - now.keys()
    assert not {name for name in missing if not (left and name.startswith("data/agent"))}
    tally.update([f"rounds with a {how}", *["conflicts in a file that both wrote"] * len(clashes)])
    tally["ignored folders left whole"] += len(left)
    tally["saves by the user"] += editor.count


def _run(user, how, writer, editor, chance):
    started = user.project / "src/agent_started"
    if how == "kill":
        with user.asking("Go.", [command(f"{writer} 100000"), DONE]):
            wait_until(started.exists)
            editor.start()
            time.sleep(chance.uniform(0, 0.05))
        editor.stop()
        return

    async def work():
        script = [command(f"{writer} 60", yield_time_ms=1 if how == "job" else 60_000)]
        script += [command("true")] * (4 if how == "job" else 0)  # Checkpoints beside the job.
        async with opened(user, [*script, DONE]) as (session, _):
            editor.start(after=started)
            await session.run("Go.")
            for job in list(session.context.jobs.alive.values()):
                await job.process.wait_for_all()
            editor.stop()

    anyio.run(work)
    assert not any(each.get("exit_code") for each in user.events()), user.events("tool_finished")


def _check_authors(user, editor):
    for checkpoint in user.events("checkpoint"):
        cause, changes = checkpoint["cause"], checkpoint.get("changes", [])
        if backup := checkpoint.get("backup"):
            index = json.loads((user.home / "backups/indexes" / backup["id"]).read_text())
            changes = changes + [{"path": row[0]} for row in index["changes"]]
        assert cause in ("manifest", "outside", "recorded", "shared"), checkpoint
        for path in (change["path"] for change in changes):
            wrong = "agent" if cause == "outside" else "user"
            assert wrong not in path, f"{path} was logged as {cause} in {checkpoint['seq']}"
            assert path in editor.saved or cause != "outside" or "user" in path or ".swp" in path


class _Editor:
    """Saves files in place and by renaming, creates files and commits, until it is stopped."""

    def __init__(self, user, seed):
        self._user, self._chance, self._stopping = user, random.Random(seed), threading.Event()
        self.saved, self.count = {}, 0

    def start(self, after=None):
        self._thread = threading.Thread(target=self._edit, args=(after,), daemon=True)
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def _edit(self, after):
        user, chance = self._user, self._chance
        while after and not os.path.exists(after) and not self._stopping.wait(0.001):
            pass
        while not self._stopping.wait(chance.uniform(0, 0.01)):
            self.count += 1
            name = chance.choices([f"user{chance.randrange(7)}", "both"], [12, 1])[0]
            name = f"{chance.choice(FOLDERS)}/{name}"
            text = TEXT.replace("line 3\n", f"the user's edit {self.count}\n")
            chance.choice([save_by_rename, User.write])(user, name, text)
            self.saved[name] = text.encode()
            if chance.random() < 0.1 and name.startswith("src/user"):
                with suppress(Exception):  # Under Landlock, refold may be looking at the lock.
                    user.git("add", name)
                    user.git("commit", "-qm", "Mine", name)
