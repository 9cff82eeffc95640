import shutil
import subprocess
from random import Random

import pytest

from refold.events.errors import UsageError
from refold.events.files import FileState
from refold.sandbox.copies.lease import CopyLayout
from refold.sandbox.copies.workspace_copy import WorkspaceCopy
from support.workspaces import walk


@pytest.fixture
def copy(source, tmp_path):
    folder = tmp_path / "copy/project"
    return WorkspaceCopy(source.store, source.workspace, CopyLayout(folder.parent, folder, folder))


def test_sync_rewrites_only_what_differs_and_removes_the_rest(source, copy):
    source.write({"same": "1", "edited": "1", "d/old": "1", "e/f": "1"})
    copy.sync_to(source.covered(source.workspace))
    untouched = (copy.folder / "same").stat()
    (copy.folder / "edited").write_text("by a command")
    (copy.folder / "extra").write_text("by a command")
    shutil.rmtree(copy.folder / "e")
    (copy.folder / "e").symlink_to(source.workspace / "d")
    (source.workspace / "d/old").rename(source.workspace / "d/new")
    expected = walk(source.workspace)

    copy.sync_to(source.covered(source.workspace))

    assert walk(copy.folder) == walk(source.workspace) == expected
    assert (copy.folder / "same").stat().st_ctime_ns == untouched.st_ctime_ns


PATHS = ["a", "b", "a/a", "a/b", "b/é", "a/a/a", "a/a/b"]
COMMANDS = [
    *["true"] * 8,
    "echo more >> a/b",
    "ln a/b new; echo more >> new; rm new",
    "mkdir new; ln a/a/a new/link; echo more >> new/link",
    "rm -rf a; mkdir a",
    "mv a c; mv c a; chmod 700 a/a; touch b",
]


def test_a_watched_copy_ends_up_as_a_new_one_would(source, tmp_path, monkeypatch):
    monkeypatch.setattr("refold.sandbox.copies.folder_sync.WATCHED_ABOVE", 0)
    random, blobs = Random(1), source.store.blobs
    states = [FileState(blobs.put(text), 0o644) for text in (b"1", b"2")]
    states += FileState(link="b"), *[FileState(mode=0o755)] * 3, FileState(mode=0o555), None

    def copy_in(folder, **options):
        layout = CopyLayout(folder, folder, folder)
        return WorkspaceCopy(source.store, source.workspace, layout, backdate=True, **options)

    def times(folder):
        return {path: (folder / path).lstat().st_mtime for path in files}

    watched, chosen, order = copy_in(tmp_path / "watched", watch=True), {}, {}
    for step in range(150):
        chosen[random.choice(PATHS)], order[random.choice(PATHS)] = random.choice(states), step
        leaves = tuple(
            f"{path}/" for path, state in chosen.items() if state and not state.is_folder
        )
        files = {p: state for p, state in chosen.items() if state and not p.startswith(leaves)}
        copy_in(new := tmp_path / str(step)).sync_to(files, order)

        watched.sync_to(files, order)

        assert walk(watched.folder) == walk(new) and times(watched.folder) == times(new)
        if (command := random.choice(COMMANDS)) != "true":
            subprocess.run(command, shell=True, cwd=watched.folder, stderr=subprocess.DEVNULL)


def test_the_first_sync_refuses_a_folder_that_has_files(copy):
    copy.folder.mkdir(parents=True)
    (copy.folder / "mine").write_text("work")

    for _ in range(2):
        with pytest.raises(UsageError, match="not empty"):
            copy.sync_to({})

    assert (copy.folder / "mine").read_text() == "work"


def test_restore_writes_only_the_named_paths(source, copy):
    source.write({"a": "1", "b": "1", "c": "1"})
    copy.sync_to(files := source.covered(source.workspace))
    for name in ("a", "b", "new"):
        (copy.folder / name).write_text("2")

    assert copy.restore({"a": files["a"], "c": files["c"], "new": None}) == ("a", "new")
    assert [change.path for change in copy.changes()] == ["b"]


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_permanent_copy_reports_its_changes_and_keeps_git_and_dependencies(source, copy):
    source.write({".gitignore": "node_modules/\nout/\n", "node_modules/lib/x": "", "a": "1"})
    source.write({"gone": "1", ".git/HEAD": "ref: refs/heads/main\n", ".git/objects/keep": ""})
    copy.sync_to(files := source.covered(source.workspace))
    copy.make_project(source.environment)
    assert copy.changes() == []
    (copy.folder / "a").write_text("2")
    (copy.folder / "gone").unlink()
    (copy.folder / "new").symlink_to("a")
    (copy.folder / "out").mkdir()
    (copy.folder / "out/built").touch()

    assert {change.path: change.after for change in copy.changes()} == {
        "a": FileState(source.store.blobs.put(b"2"), 0o644),
        "gone": None,
        "new": FileState(link="a"),
    }
    copy.sync_to(files)
    assert copy.changes() == []
    assert (copy.folder / ".git/HEAD").exists() and (copy.folder / "node_modules/lib/x").exists()
