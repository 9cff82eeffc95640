import pytest

from refold.events.errors import RefoldError, UsageError
from refold.events.files import FileState
from refold.sandbox.copies.materialize import materialize
from support.workspaces import walk


def test_a_points_files_are_built_exactly(project, tmp_path):
    project.start("mkdir -p d/empty; echo 1 > d/f; echo 2 > gone; ln -s /nowhere link")
    project.run("rm gone; echo 3 > run; chmod 750 run; chmod 555 d")

    materialize(project.inventory().files, tmp_path / "new/copy", project.blobs)

    assert walk(tmp_path / "new/copy") == walk(project.path)


@pytest.mark.parametrize("path", ["../f", "link/f", ".git/config", "file/f", "a\0b", "lost"])
def test_a_bad_path_or_blob_is_refused_and_nothing_is_left(project, tmp_path, path):
    file = FileState(project.blobs.put(b"x"), 0o644)
    files = {"file": file, "link": FileState(link="..")}
    files[path] = FileState("0" * 64, 0o644) if path == "lost" else file
    before = walk(tmp_path)

    with pytest.raises(RefoldError):
        materialize(files, tmp_path / "copy", project.blobs)

    assert walk(tmp_path) == before


def test_a_folder_with_files_in_it_is_left_alone(project):
    project.sh("touch mine")

    with pytest.raises(UsageError, match="not empty"):
        materialize({}, project.path, project.blobs)

    assert list(walk(project.path)) == ["mine"]
