import os

from refold.sandbox.files.remove import remove


def test_a_deep_locked_tree_is_removed_without_following_links(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "kept").touch()
    folder = os.open(tmp_path, os.O_RDONLY)
    for _ in range(2500):  # Deeper than Python recurses, and longer than a path may be.
        os.mkdir("deep", dir_fd=folder)
        parent, folder = folder, os.open("deep", os.O_RDONLY, dir_fd=folder)
        os.close(parent)
    os.symlink(tmp_path / "outside", "link", dir_fd=folder)
    os.fchmod(folder, 0)
    os.close(folder)

    remove(tmp_path / "deep")
    remove(tmp_path / "deep")

    assert [path.name for path in tmp_path.rglob("*")] == ["outside", "kept"]
