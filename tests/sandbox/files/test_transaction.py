import hashlib
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import traceback
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refold.events.files import FileChange, FileState, encode_path
from refold.events.store.blobs import BlobStore
from refold.sandbox.files.transaction import (
    FileError,
    StaleFileError,
    finish_write,
    locate,
    read_state,
    write_changes,
)

FOLDER = FileState(mode=0o755)
NOBODY = 65534
WRITING_CALLS = {"open", "write", "ftruncate", "fchmod", "chmod", "rename", "link", "symlink"}
WRITING_CALLS |= {"mkdir", "rmdir", "unlink"}
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to others")


class Place:
    def __init__(self, folder):
        self.root = folder / "work"
        self.root.mkdir()
        self.blobs = BlobStore(folder / "blobs")

    def file(self, content, mode=0o644):
        return FileState(self.blobs.put(content), mode)

    def tree(self):
        """Everything in the workspace, scratch files included, read without the code under test."""
        found = {}
        for folder, folders, files in os.walk(self.root):
            for path in (Path(folder, name) for name in folders + files):
                mode = stat.S_IMODE(path.lstat().st_mode)
                if path.is_symlink():
                    state = FileState(link=encode_path(os.readlink(path)))
                elif path.is_dir():
                    state = FileState(mode=mode)
                else:
                    state = FileState(hashlib.sha256(path.read_bytes()).hexdigest(), mode)
                found[encode_path(path.relative_to(self.root))] = state
        return found

    def changes_to(self, wanted):
        now = self.tree()
        pairs = (FileChange(path, now.get(path), wanted.get(path)) for path in now | wanted)
        return [change for change in pairs if change.before != change.after]

    def become(self, wanted):
        self.write(self.changes_to(wanted))

    def write(self, changes):
        write_changes(self.root, changes, self.blobs)

    def finish(self, changes):
        return finish_write(self.root, changes, self.blobs)


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


def backwards(changes):
    return [change.reversed() for change in changes]


def in_child(action):
    """Run `action` in a process of its own, and give its exit code."""
    if (pid := os.fork()) == 0:
        try:
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def at_writing_call(number, event):
    """Make `event` happen just before this thread's nth system call that can write."""
    calls = count()

    def watch(frame, kind, function):
        is_system_call = kind == "c_call" and function.__module__ == "posix"
        if is_system_call and function.__name__ in WRITING_CALLS and next(calls) == number:
            event()

    sys.setprofile(watch)


def killed_at(number, action):
    def doomed():
        at_writing_call(number, lambda: os.kill(os.getpid(), signal.SIGKILL))
        action()

    code = in_child(doomed)
    assert code in (0, -signal.SIGKILL)
    return code != 0


def every_kind_of_change(place):
    """Reset the workspace, and give its tree now and after a write of each kind."""
    shutil.rmtree(place.root)
    place.root.mkdir()
    old, new = place.file(b"old content"), place.file(b"new", 0o755)
    before = {"edited": old, "shared": old, "grows": old, "shrinks": FOLDER, "shrinks/in": old}
    before |= {"link": FileState(link="edited")}
    after = {"edited": new, "shared": new, "grows": FOLDER, "grows/in": new, "shrinks": new}
    after |= {"link": FileState(link="shared")}
    place.become(before)
    twin = place.root.parent / "twin"
    twin.unlink(missing_ok=True)
    twin.hardlink_to(place.root / "shared")
    return before, after, twin


@pytest.mark.parametrize(
    "path", ["/etc/x", "../x", "a/../../x", "", ".", "a//b", ".git", "a/.GIT/b", "a\0b", "\ud800"]
)
def test_a_logged_path_cannot_leave_the_workspace_or_enter_git(place, path):
    with pytest.raises(FileError):
        locate(place.root, path)
    with pytest.raises(FileError):
        place.write([FileChange(path, None, place.file(b"x"))])
    assert place.tree() == {}


def test_nothing_is_read_or_written_through_a_linked_folder(place, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "secret").write_text("secret")
    planted = [FileChange("door/new", None, place.file(b"x"))]
    door = FileChange("door", None, FileState(link=str(outside)))

    with pytest.raises(FileError, match="door/new"):
        place.write([door, *planted])
    assert place.finish([door, *planted]) == ("door/new",)
    with pytest.raises(FileError, match="door/new"):
        place.write(planted)
    with pytest.raises(FileError, match="symbolic link"):
        locate(place.root, "door/secret")

    assert read_state(place.root, "door/secret", place.blobs.put) is None
    assert os.listdir(outside) == ["secret"]


def test_files_links_and_folders_are_described_and_a_fifo_is_refused(place):
    wanted = {"d": FOLDER, "d/f": place.file(b"text", 0o600), "l": FileState(link="nowhere")}
    place.become(wanted)
    os.mkfifo(place.root / "pipe")

    assert {path: read_state(place.root, path, place.blobs.put) for path in wanted} == wanted
    assert read_state(place.root, "d/f/below", place.blobs.put) is None
    with pytest.raises(FileError, match="pipe: not a file"):
        read_state(place.root, "pipe", place.blobs.put)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_are_written_exactly(place):
    name = encode_path(os.fsdecode(b"caf\xe9"))
    place.become({name: FileState(link=name)})

    assert os.readlink(os.fsencode(locate(place.root, name))) == b"caf\xe9"


leaves = st.tuples(st.sampled_from([b"", b"1", b"22"]), st.sampled_from([0o644, 0o755, 0o400]))
trees = st.recursive(
    leaves | st.sampled_from(["a", "..", "missing"]),
    lambda inner: st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)


def flatten(place, node, mode, path="top"):
    if isinstance(node, dict):
        below = [flatten(place, child, mode, f"{path}/{name}") for name, child in node.items()]
        return {path: FileState(mode=mode)} | {k: v for tree in below for k, v in tree.items()}
    return {path: FileState(link=node) if isinstance(node, str) else place.file(*node)}


def test_any_tree_becomes_any_other_and_back_in_any_order(tmp_path):
    @settings(max_examples=60)
    @given(trees, trees, st.permutations([0o755, 0o755, 0o555]), st.randoms())
    def check(first, second, modes, random):
        place = Place(Path(tempfile.mkdtemp(dir=tmp_path)))
        before, after = flatten(place, first, modes[0]), flatten(place, second, modes[1])
        place.become(before)
        changes = place.changes_to(after)
        random.shuffle(changes)

        place.write(changes)
        assert place.tree() == after
        assert place.finish(backwards(changes)) == ()
        assert place.tree() == before
        place.become({})
        assert place.tree() == {}

    check()


def test_thousands_of_files_are_written_in_one_go(place):
    content = place.file(b"content")
    wanted = {f"d{n}": FOLDER for n in range(30)}
    wanted |= {f"d{n % 30}/f{n}": content for n in range(3000)}
    place.become(wanted)

    assert place.tree() == wanted


def test_a_file_changed_since_the_plan_stops_the_whole_write(place):
    place.become({"a": place.file(b"1"), "b": place.file(b"1")})
    changes = place.changes_to({"a": place.file(b"2"), "b": place.file(b"2")})
    (place.root / "b").write_text("the user's")
    before = place.tree()

    with pytest.raises(StaleFileError, match=r"^b: "):
        place.write(changes)
    assert place.tree() == before


def test_a_save_made_while_content_is_staged_is_not_overwritten(place):
    place.become({"a": place.file(b"1")})
    changes = place.changes_to({"a": place.file(b"2")})

    def write():
        at_writing_call(2, lambda: (place.root / "a").write_text("the user's"))
        with pytest.raises(StaleFileError):
            place.write(changes)

    assert in_child(write) == 0
    assert place.tree().keys() == {"a"}
    assert (place.root / "a").read_text() == "the user's"


@pytest.mark.parametrize("lost", [b"old", b"new"])
def test_a_damaged_blob_stops_the_whole_write(place, lost):
    before = {"z": place.file(b"old")}
    place.become(before)
    changes = place.changes_to({"a": place.file(b"fine"), "z": place.file(b"new")})
    place.blobs.path(place.blobs.put(lost)).write_bytes(b"rot")

    with pytest.raises(FileError, match=r"^z: blob .* is damaged"):
        place.write(changes)
    assert place.tree() == before


def test_a_folder_that_holds_other_files_is_never_removed(place):
    place.become({"a": place.file(b"1"), "d": FOLDER, "d/ours": place.file(b"1")})
    replace_it = place.changes_to({"d": place.file(b"2")})
    delete_it = place.changes_to({})
    (place.root / "d/theirs").write_text("keep")
    before = place.tree()

    with pytest.raises(FileError, match=r"^d: "):
        place.write(replace_it)
    assert place.tree() == before
    place.write(delete_it)
    assert place.tree().keys() == {"d", "d/theirs"}
    assert place.finish(replace_it) == place.finish(delete_it) == ("d",)


def test_hard_links_survive_unless_they_are_to_differ(place):
    place.become({"a": place.file(b"a long old text")})
    (place.root / "b").hardlink_to(place.root / "a")

    place.write([FileChange("a", place.file(b"a long old text"), place.file(b"new"))])
    assert (place.root / "b").read_bytes() == b"new"

    apart = {"a": place.file(b"one"), "b": place.file(b"two")}
    place.become(apart)
    assert place.tree() == apart


def test_extended_attributes_survive(place):
    place.become({"a": place.file(b"old")})
    try:
        os.setxattr(place.root / "a", "user.note", b"kept")
    except (AttributeError, OSError):
        pytest.skip("no extended attributes here")
    place.become({"a": place.file(b"new")})

    assert os.getxattr(place.root / "a", "user.note") == b"kept"


@as_root
@pytest.mark.parametrize(("writer", "owner"), [(0, NOBODY), (NOBODY, 0)])
def test_a_file_keeps_its_owner_whoever_writes_it(writer, owner):
    with tempfile.TemporaryDirectory() as folder:
        place = Place(Path(folder))
        place.become({"a": place.file(b"old", 0o666)})
        changes = place.changes_to({"a": place.file(b"new", 0o666)})
        for path in [Path(folder), *Path(folder).rglob("*")]:
            os.chown(path, writer, writer)
        os.chown(place.root / "a", owner, owner)

        assert in_child(lambda: (os.setuid(writer), place.write(changes))) == 0
        status = (place.root / "a").stat()
        assert (status.st_uid, status.st_gid) == (owner, owner)
        assert place.tree() == {"a": changes[0].after}


def test_a_file_too_large_to_write_changes_nothing(place):
    before = {"a": place.file(b"old"), "z": place.file(b"old")}
    place.become(before)
    changes = place.changes_to({"a": place.file(b"new"), "z": place.file(b"x" * 100_000)})

    def write():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.raises(FileError, match=r"^z: File too large"):
            place.write(changes)

    assert in_child(write) == 0
    assert place.tree() == before


FULL_DISK = """
import os, sys
from pathlib import Path
from refold.events.store.blobs import BlobStore
from refold.events.files import FileChange, FileState
from refold.sandbox.files.transaction import FileError, write_changes

root, blobs = Path(sys.argv[1]), BlobStore(Path(sys.argv[2]))
old = FileState(blobs.put(b"old"), 0o644)
write_changes(root, [FileChange(name, None, old) for name in "abc"], blobs)
os.link(root / "c", root / "twin")
small, large = (FileState(blobs.put(b"x" * size), 0o644) for size in (10, 2_000_000))
try:
    changes = [FileChange("a", old, small), FileChange("b", old, None), FileChange("c", old, large)]
    write_changes(root, changes, blobs)
except FileError as error:
    print(error, *(f"{path.name}={path.read_text()}" for path in sorted(root.iterdir())))
"""


def test_a_full_disk_changes_nothing(place):
    mount = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"']
    if not shutil.which("unshare") or subprocess.run([*mount, place.root, "true"]).returncode:
        pytest.skip("cannot mount a small disk here")
    script = [sys.executable, "-c", FULL_DISK, place.root, place.blobs.folder]

    printed = subprocess.check_output([*mount, place.root, *script], text=True)

    assert printed == "c: No space left on device a=old b=old c=old twin=old\n"


def test_an_interrupt_at_any_step_leaves_all_or_none(place):
    def interrupt():
        raise KeyboardInterrupt

    for number in count():
        before, after, twin = every_kind_of_change(place)
        changes = place.changes_to(after)
        at_writing_call(number, interrupt)
        try:
            place.write(changes)
            break
        except KeyboardInterrupt:
            visible = {k: v for k, v in place.tree().items() if not k.startswith(".refold-")}
            assert place.tree() == before or visible == after
            assert twin.samefile(place.root / "shared")
        finally:
            sys.setprofile(None)
    assert number > 30


@pytest.mark.parametrize("finish", [True, False])
def test_a_kill_at_any_step_can_be_finished_or_taken_back(place, finish):
    for number in count():
        before, after, twin = every_kind_of_change(place)
        changes = place.changes_to(after)
        if not killed_at(number, lambda changes=changes: place.write(changes)):
            break
        todo = changes if finish else backwards(changes)
        killed_at(number * 7 % 60, lambda todo=todo: place.finish(todo))

        assert place.finish(todo) == place.finish(todo) == ()
        assert place.tree() == (after if finish else before)
        assert twin.samefile(place.root / "shared")
    assert number > 30


def test_recovery_leaves_alone_what_someone_changed_after_the_kill(place):
    for number in count(0, 2):
        _, after, _ = every_kind_of_change(place)
        changes = place.changes_to(after)
        if not killed_at(number, lambda changes=changes: place.write(changes)):
            break
        (place.root / "shared").write_bytes(b"theirs")
        (place.root / "edited").unlink()

        assert place.finish(changes) == ("edited", "shared")
        del after["edited"]
        assert place.tree() == after | {"shared": place.tree()["shared"]}
        assert (place.root / "shared").read_bytes() == b"theirs"
    assert number > 30
