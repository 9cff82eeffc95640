import os
import subprocess

import pytest

from refold.sandbox.git.repository import Repository


def git(folder, *arguments):
    options = ["-c", "user.name=a", "-c", "user.email=a@b.test"]
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", *options, *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()


@pytest.mark.parametrize("packed", [False, True])
def test_folders_and_refs_are_read_as_git_reads_them(tmp_path, packed):
    main, linked = tmp_path / "main", tmp_path / "linked"
    git(tmp_path, "init", "-q", "-b", "main", "main")
    git(main, "commit", "-q", "--allow-empty", "-m", "first")
    git(main, "tag", "-a", "-m", "annotated", "v1")
    git(main, "update-ref", "refs/remotes/origin/main", "HEAD")
    git(main, "symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/main")
    git(main, "worktree", "add", "-q", "-b", "config", linked)
    git(linked, "commit", "-q", "--allow-empty", "-m", "second")
    if packed:
        git(main, "pack-refs", "--all")

    for top, branch in ((main, "main"), (linked, "config")):
        (top / "inner").mkdir()
        repository = Repository.containing(top / "inner")
        assert repository.git_dir == top / git(top, "rev-parse", "--git-dir")
        assert repository.common_dir == main / ".git"
        assert repository.head() == (git(top, "rev-parse", "HEAD"), branch)
        for name in ("HEAD", "main", "config", "refs/heads/main", "v1", "origin", "origin/main"):
            assert repository.resolve(name) == git(top, "rev-parse", f"{name}^{{commit}}"), name
        for name in ("missing", "", "../.git/HEAD", "a\0b"):
            assert repository.resolve(name) is None
