"""A real, small file system runs out of blocks or inodes at a random moment."""

import ctypes
import os
import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

from support.stress import kills, phases
from support.stress.project import Project
from support.stress.worker import check_ended_well, working

PLACES = {"home": "home", "workspace": "project", "all": "", "temporary folder": "tmp"}
OPERATIONS = ("undo", "fork", "fork --into", "export", "import", "gc", "purge", "memory add")
ROOMY = "size=256m,nr_inodes=100000"
NEW_MOUNTS, NEW_USERS = 0x20000, 0x10000000
REMOUNT, RECURSIVE, PRIVATE, DETACH = 32, 0x4000, 0x40000, 2

libc = ctypes.CDLL(None, use_errno=True)


def enter_own_mount_namespace():
    """Make mounts private to this process, so that they end with it."""
    user, group = os.geteuid(), os.getegid()
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    try:
        _call("unshare", NEW_MOUNTS | (NEW_USERS if user else 0))
        for name, text in maps.items() if user else ():
            Path("/proc/self", name).write_text(text)
        _call("mount", None, b"/", None, RECURSIVE | PRIVATE, None)
    except OSError as error:
        sys.exit(f"no mount namespace can be had: {error.strerror}")


def _call(function, *arguments):
    if getattr(libc, function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Disk:
    def __init__(self, path):
        self.path = path
        assert self._mount(ROOMY, 0), os.strerror(ctypes.get_errno())

    def leave_only(self, spare, unit):
        """A size below what is in use is refused, and that may be growing."""
        while True:
            now = os.statvfs(self.path)
            used = now.f_blocks - now.f_bfree if unit == "blocks" else now.f_files - now.f_ffree
            if self._mount(f"nr_{unit}={max(1, used + spare)}", REMOUNT):
                return
            spare += 1

    def make_room(self):
        assert self._mount(ROOMY, REMOUNT)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:  # So that there is something to look at.
            shutil.copytree(self.path, f"{self.path}-kept", symlinks=True)
        libc.umount2(bytes(self.path), DETACH)

    def _mount(self, options, flags):
        return libc.mount(b"tmpfs", bytes(self.path), b"tmpfs", flags, options.encode()) == 0


def stress_test(folder, backend, generator, runs, tally):
    place = generator.choices(list(PLACES), weights=[3, 2, 4, 1])[0]
    disks = []

    def mount(user):
        disks.append(Disk(user.root / PLACES[place]))

    with ExitStack() as stack:
        project = Project(folder, backend, width=30, prepare=mount)
        stack.enter_context(disks[0])
        with working(project, "s0", generator) as worker:
            worker.begin()
            worker.succeed("export", worker.id, "-o", folder / "first.refold")
            for _ in range(runs):
                name, stopped = _run_out(worker, disks[0], place, folder)
                tally.update(["full disks", f"full: {place}", f"during: {name}"])
                tally.update(["runs that met it", f"met it in: {name}"] * stopped)
                kills.after_a_fault(worker)
            kills.at_the_end(worker)
        _check_started_calls_were_logged(project)


def _run_out(worker, disk, place, folder):
    generator = worker.generator
    spare = int(generator.choice([0, 4, 60]) * generator.random())
    unit = generator.choice(["blocks", "blocks", "inodes"])
    operation = generator.choice(_operations_in(place)) if generator.random() < 0.4 else None
    if operation:
        arguments = _operation(worker, operation, folder)
        disk.leave_only(spare, unit)
        code, said, _ = worker.run(arguments)
    else:
        arguments, trigger = worker.next_run()
        if place == "temporary folder":
            arguments, trigger = worker.prompt("team"), phases.Trigger(b'"tasks_planned"', 0.3)
        code, said, _ = worker.run(arguments, trigger, lambda _: disk.leave_only(spare, unit))
    disk.make_room()
    met = bool(re.search("No space left|disk is full", said))
    if code == 1 and met:
        assert said.splitlines()[-1].startswith("refold: "), f"no clear message: {said}"
        if operation:
            worker.succeed(*arguments)
    else:
        check_ended_well(code, said)
    _check_operation(worker, operation, arguments)
    return operation or ("a prompt" if "-p" in arguments else "a rollback"), met


def _operations_in(place):
    return {"workspace": ("undo",), "temporary folder": ("import", "export")}.get(place, OPERATIONS)


def _operation(worker, name, folder):
    session, made, word = worker.id, worker.user.root / "made", worker.project.stamp("secret-word")
    made.mkdir(exist_ok=True)
    if name == "purge":
        worker.succeed(*worker.prompt(text=f"Use {word}."))
    return {
        "undo": ["undo", session],
        "fork": ["fork", session],
        "fork --into": ["fork", session, "--into", made / "it"],
        "export": ["export", session, "-o", made / "it"],
        "import": ["import", folder / "first.refold"],
        "gc": ["gc", "--spare", "0"],
        "purge": ["purge", session, "--yes", "--secret", word],
        "memory add": ["memory", "add", word],
    }[name]


def _check_operation(worker, name, arguments):
    user, made = worker.user, worker.user.root / "made"
    if name in ("export", "fork --into"):
        assert os.listdir(made) == ["it"], f"a draft is left: {os.listdir(made)}"
        if name == "export":
            worker.succeed("verify", made / "it")
        shutil.rmtree(made)
    elif name == "purge":
        assert arguments[-1].encode() not in user.stored(), "the secret is still there"
    elif name == "memory add":
        assert worker.project.run("memory", "list").expect().out.count(arguments[-1]) == 1
    drafts = [path for path in user.home.glob("sessions/*") if path.suffix != ".jsonl"]
    assert not drafts, f"a draft is left: {drafts}"


def _check_started_calls_were_logged(project):
    """Check that no call ran without being logged."""
    events = (event for log in project.user.logs() for event in phases.events_in(log.read_bytes()))
    logged = {e["command"].split()[1] for e in events if "command" in e}
    assert not (unlogged := set(project.marks.read_text().split()) - logged), unlogged
