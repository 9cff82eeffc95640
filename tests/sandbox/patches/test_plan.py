import os

import pytest

from refold.events.values import PatchedFile
from refold.sandbox.files.transaction import StaleFileError, write_changes
from refold.sandbox.patches import PatchError, plan_patch


def update(path, old="a", new="b"):
    return f"*** Update File: {path}\n-{old}\n+{new}\n"


def test_a_plan_lists_every_change_and_can_be_reversed(project):
    for name in ("edit", "move", "delete"):
        project[name] = "a\n"
    before = project.contents()

    plan = project.apply(
        f"*** Delete File: delete\n{update('edit')}*** Add File: x/y/new\n+1\n+2\n"
        "*** Update File: move\n*** Move to: x/moved\n-a\n+c"
    )

    assert plan.summary == (
        "Success. Updated the following files:\nA x/y/new\nM edit\nM x/moved\nD delete"
    )
    assert plan.files == (
        PatchedFile(path="delete", action="deleted", added=0, removed=1),
        PatchedFile(path="edit", action="modified", added=1, removed=1),
        PatchedFile(path="x/y/new", action="added", added=2, removed=0),
        PatchedFile(path="x/moved", action="moved", added=1, removed=1, source="move"),
    )
    assert project.contents() == {
        "edit": b"b\n",
        "x/y/new": b"1\n2\n",
        "x/moved": b"c\n",
        "x": False,
        "x/y": False,
    }
    write_changes(project.root, [change.reversed() for change in plan.changes], project.blobs)
    assert project.contents() == before


def test_a_third_hunk_that_fails_changes_nothing(project):
    for name in "123":
        project[name] = "a\n"

    assert project.refusal(update("1") + update("2") + update("3", "z")).startswith("3: ")
    assert not project.blobs.folder.exists()


def test_sections_for_one_file_all_land_in_order(project):
    plan = project.apply("*** Add File: f\n+a\n" + update("./f") + update("f", "b", "c"))

    assert project["f"] == b"c\n"
    assert plan.files == (PatchedFile(path="f", action="added", added=1, removed=0),)


def test_add_and_move_refuse_an_existing_destination(project):
    project["f"] = project["g"] = "a\n"
    (project.root / "dangling").symlink_to("nowhere")

    for taken in ("g", "dangling"):
        assert "already exists" in project.refusal(f"*** Add File: {taken}\n+b")
        assert "already exists" in project.refusal(f"*** Update File: f\n*** Move to: {taken}")
    assert "in the way" in project.refusal("*** Add File: g/below\n+b")


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (update("f"), "f"),
        ("*** Update File: f\n*** Move to: g", "g"),
        ("*** Update File: f\n*** Move to: f\n-a\n+b", "f"),
        ("*** Delete File: f\n*** Add File: f\n+b", "f"),
    ],
)
def test_the_executable_bit_survives(project, body, name):
    project["f"] = "a\n"
    (project.root / "f").chmod(0o750)

    assert len(project.apply(body).files) == 1
    assert (project.root / name).stat().st_mode & 0o777 == 0o750


def test_new_files_and_folders_get_the_usual_modes(project):
    project["usual/f"] = "a\n"
    project.apply("*** Add File: new/f\n+a")

    for path in ("", "f"):
        modes = {(project.root / folder / path).stat().st_mode for folder in ("usual", "new")}
        assert len(modes) == 1


def test_a_binary_file_can_be_moved_and_deleted(project):
    project["f"] = project["g"] = b"\0\xff"
    project.apply("*** Update File: f\n*** Move to: f/inside\n*** Delete File: g")

    assert project.contents() == {"f": False, "f/inside": b"\0\xff"}


def test_hard_links_survive(project):
    project["f"] = "a\nx\n"
    (project.root / "twin").hardlink_to(project.root / "f")

    assert "same file" in project.refusal(update("f") + update("twin", "x"))
    project.apply(update("f"))
    assert project["twin"] == b"b\nx\n"


def test_an_edit_goes_through_a_link_and_a_delete_does_not(project):
    project["real/f"] = "a\n"
    (project.root / "link").symlink_to("real/f")
    (project.root / "folder").symlink_to("real")

    assert project.apply(update("link") + update("folder/f", "b", "c")).files[0].path == "real/f"
    assert (project.root / "link").is_symlink()
    project.apply("*** Delete File: link\n*** Delete File: folder\n*** Add File: folder/f\n+new")
    assert project.contents() == {
        "real/f": b"c\n",
        "folder/f": b"new\n",
        "real": False,
        "folder": False,
    }


def test_paths_may_be_absolute_or_start_from_another_folder(project, tmp_path):
    project["sub/f"] = project["g"] = "a\n"
    alias = tmp_path / "alias"
    alias.symlink_to(project.root)

    project.apply(update("f") + update("../g"), folder=alias / "sub")
    project.apply(update(project.root / "g", "b", "c") + update(alias / "sub/f", "b", "d"))

    assert (project["g"], project["sub/f"]) == (b"c\n", b"d\n")


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("../outside/f", "outside the workspace"),
        ("{outside}/f", "outside the workspace"),
        ("to-outside/f", "outside the workspace"),
        ("to-outside/../outside/f", "outside the workspace"),
        (".git/f", "git's own"),
        ("sub/.GIT/f", "git's own"),
        ("to-git/f", "git's own"),
        ("private/f", "hidden"),
        ("private/missing", "hidden"),
        ("to-private/f", "hidden"),
    ],
)
def test_forbidden_places_are_refused_without_showing_their_content(project, tmp_path, path, said):
    project["ok"] = "a\n"
    for name, folder in {"outside": "../outside", "git": ".git", "private": "private"}.items():
        project[f"{folder}/f"] = "token = hunter2\n"
        (project.root / f"to-{name}").symlink_to(folder)
    path = path.format(outside=tmp_path / "outside")
    (project.root / "direct").symlink_to(path)

    for body in (
        update(path, "token = x"),
        update("direct", "token = x"),
        f"*** Delete File: {path}",
        f"*** Add File: {path}.new\n+a",
        f"*** Update File: {path}\n*** Move to: copy",
        f"*** Update File: ok\n*** Move to: {path}.new",
        "*** Update File: direct\n*** Move to: moved\n" + update("moved", "token = x"),
    ):
        refusal = project.refusal(body, hidden=[project.root / "private"])
        assert said in refusal
        assert "hunter2" not in refusal


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("missing", "no such file"),
        ("folder", "is a folder"),
        (".", "is a folder"),
        ("pipe", "not a file"),
        ("loop", "loop"),
        ("", "not a file's path"),
        ("a\x1bb", "not a file's path"),
        ("~/f", "not expanded"),
        ("n" * 300, "too long"),
        ("n" * 2000, "characters long"),
        ("n/" * 100 + "n", "names deep"),
    ],
    ids=lambda value: value[:12],
)
def test_what_is_no_file_is_refused_by_name(project, path, said):
    (project.root / "folder").mkdir()
    (project.root / "loop").symlink_to("loop")
    os.mkfifo(project.root / "pipe")

    assert said in project.refusal(update(path))


def test_oversized_files_are_refused_unread(project):
    assert "2,000,000 lines" in project.edit_refusal("\n" * 2_000_001, "+a")
    os.truncate(project.root / "f", 2 * 1024**3)

    with pytest.raises(PatchError, match="over 20 MB"):
        plan_patch(f"*** Begin Patch\n{update('f')}*** End Patch", project.root, project.blobs)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_read_only_file_is_not_edited(project):
    project["f"] = "a\n"
    (project.root / "f").chmod(0o444)

    assert "read-only" in project.refusal(update("f"))


def test_a_file_saved_while_approval_was_pending_is_not_overwritten(project):
    project["f"] = "a\n"
    plan = project.plan(update("f"))
    project["f"] = "a\nthe user's line\n"

    with pytest.raises(StaleFileError):
        write_changes(project.root, plan.changes, project.blobs)
    project.apply(update("f"))
    assert project["f"] == b"b\nthe user's line\n"
