import pytest

from refold.events.errors import BlobError
from refold.events.files import FileChange, FileState
from refold.sandbox.checkpoints.restore import plan_restore
from refold.sandbox.files.transaction import write_changes
from support.workspaces import walk


def edit(project, old, new):
    file = project.path / "f"
    file.write_bytes(file.read_bytes().replace(old, new))
    return project.scan()


def test_the_users_edits_stay_also_those_made_between_two_steps(project):
    (project.path / "f").write_bytes(b"a\r\nb\r\nc\xe9\nd\r\ne")
    project.start()
    first = edit(project, b"a", b"AGENT")
    edit(project, b"b", b"user")
    second = edit(project, b"d", b"AGENT")
    project.sh("printf ' too' >> f; echo mine > other")
    before = walk(project.path)

    plan = project.undo(first, second)

    assert (project.path / "f").read_bytes() == b"a\r\nuser\r\nc\xe9\nd\r\ne too"
    assert [change.path for change in plan.changes] == ["f"]
    redo = plan_restore(project.path, [c.reversed() for c in plan.changes], project.blobs)
    write_changes(project.path, redo.changes, project.blobs)
    assert walk(project.path) == before


@pytest.mark.parametrize(
    ("setup", "agent", "user", "reason"),
    [
        ("echo 1 > f", "echo 2 > f", "echo 3 > f", "same lines"),
        (r"printf '\0\n1\n2\n3\n' > f", "echo 4 >> f", r"printf '\0x\n1\n2\n3\n4\n' > f", "binary"),
        ("echo 1 > f", "echo 2 > f", "rm f", "deleted since"),
        ("", "echo 1 > f", "echo 2 >> f", "would be deleted"),
        ("echo 1 > f", "rm f", "echo 2 > f", "put there since"),
        ("ln -s a f", "ln -sf b f", "ln -sf c f", "would be replaced"),
        ("mkdir d; echo 1 > d/f", "rm d/f", "rmdir d; ln -s .. d", "would not be a folder"),
    ],
)
def test_a_clash_is_named_and_force_takes_the_steps_side(project, setup, agent, user, reason):
    project.start(setup)
    original = walk(project.path)
    look = project.run(agent)
    project.sh(user)
    users = walk(project.path)

    (conflict,) = project.plan_undo(look).conflicts
    assert conflict.path.endswith("f") and reason in conflict.reason

    plan = project.undo(look, force=True)
    assert walk(project.path) == original
    write_changes(project.path, [change.reversed() for change in plan.changes], project.blobs)
    assert walk(project.path) == users


@pytest.mark.parametrize("user", ["rm -r f; mkfifo f", "touch f/mine"])
def test_force_never_removes_what_is_not_stored(project, user):
    project.start("echo 1 > f")
    look = project.run("rm f; mkdir f")
    project.sh(user)

    assert [conflict.path for conflict in project.plan_undo(look, force=True).conflicts] == ["f"]


def test_modes_merge_apart_from_content(project):
    project.start("echo 1 | tee a > b; chmod 644 a b")
    look = project.run("chmod +x a; echo 2 > b")
    project.sh("echo mine > a; chmod o-r a; chmod 600 b")

    project.undo(look)

    files = walk(project.path)
    assert (project.blobs[files["a"].blob], files["a"].mode) == (b"mine\n", 0o640)
    assert (project.blobs[files["b"].blob], files["b"].mode) == (b"1\n", 0o600)


def test_a_folder_that_holds_a_file_of_the_users_stays(project):
    project.start()
    look = project.run("mkdir -p d/e d/gone; touch d/e/agents")
    project.sh("touch d/e/mine")

    assert project.undo(look).kept == ("d", "d/e")
    assert set(walk(project.path)) == {"d", "d/e", "d/e/mine"}


def test_a_file_comes_back_even_if_its_folder_has_gone(project):
    project.start("mkdir -p d/e; echo 1 > d/e/f")
    look = project.run("rm d/e/f")
    project.sh("rm -r d")

    project.undo(look)

    assert (project.path / "d/e/f").read_text() == "1\n"


def test_keep_skips_a_path_or_a_folder(project):
    project.start()
    look = project.run("mkdir d e; touch d/a dd e/b e/c")

    assert project.undo(look, keep=["d/", "./e/b"]).kept == ("d", "d/a", "e", "e/b")
    assert set(walk(project.path)) == {"d", "d/a", "e", "e/b"}


def test_steps_that_cancel_out_touch_nothing(project):
    project.start("echo 1 > f")
    looks = project.run("echo 2 > f"), project.run("echo 1 > f")
    project.sh("echo 2 > f")

    assert project.undo(*looks).changes == ()


def test_a_dry_run_gives_the_same_plan_and_stores_nothing(project):
    project.start("seq 5 > f")
    look = edit(project, b"1", b"agent")
    project.sh("echo user >> f")
    store = walk(project.home)

    plan = project.plan_undo(look, dry_run=True)

    assert walk(project.home) == store
    assert plan.changes and plan == project.plan_undo(look)


@pytest.mark.parametrize("problem", ["missing", "damaged"])
def test_a_lost_blob_is_an_error_that_names_the_path(project, problem):
    project.start("echo 1 > notes")
    look = project.run("rm notes")
    blob = project.blobs.path(look.changes[0].before.blob)
    blob.unlink() if problem == "missing" else blob.write_text("2\n")

    with pytest.raises(BlobError, match=f"'notes'.*{problem}"):
        project.plan_undo(look, dry_run=True)


@pytest.mark.parametrize("path", ["../f", "/f", ".git/hooks/f", "a//f", "a\0b", "link/f"])
def test_a_path_that_leads_elsewhere_is_refused(project, path):
    project.sh("ln -s .. link")
    step = FileChange(path, None, FileState(project.blobs.put(b"x"), 0o644))

    plan = plan_restore(project.path, [step], project.blobs)

    assert (plan.changes, [conflict.path for conflict in plan.conflicts]) == ((), [path])
