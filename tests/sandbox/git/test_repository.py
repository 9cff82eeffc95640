import os
import subprocess

import pytest

from refold.runtime.history.isolated_git import isolated_git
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


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
def test_a_reftable_is_read_as_git_reads_it(tmp_path, algorithm):
    main, linked = tmp_path / "main", tmp_path / "linked"
    try:
        git(
            tmp_path,
            "init",
            "-qb",
            "a",
            "--ref-format=reftable",
            f"--object-format={algorithm}",
            main,
        )
    except subprocess.CalledProcessError:
        pytest.skip("this git has no reftables")
    git(main, "commit", "-q", "--allow-empty", "-m", "first")
    updates = "".join(f"create refs/heads/many/{n:04}-{'x' * 20} HEAD\n" for n in range(900))
    subprocess.run(["git", "update-ref", "--stdin"], cwd=main, input=updates, text=True, check=True)
    git(main, "tag", "-am", "annotated", "v1")
    git(main, "branch", "-qD", f"many/0007-{'x' * 20}")
    git(main, "worktree", "add", "-qb", "b", linked)
    git(linked, "commit", "-q", "--allow-empty", "-m", "second")

    repository = Repository(str(main))
    refs = repository.table_refs(repository.common_dir)

    listed = {
        f"{value.decode()} {name}" for name, value in refs.items() if name.startswith("refs/")
    }
    assert listed == set(git(main, "show-ref").splitlines())
    for folder, branch in ((main, "a"), (linked, "b")):
        assert Repository(str(folder)).head() == (git(folder, "rev-parse", "HEAD"), branch)
        with isolated_git(Repository(str(folder)), os.environ) as isolated:
            assert isolated("symbolic-ref", "--short", "HEAD").decode().strip() == branch


def test_a_damaged_reftable_reads_as_empty(tmp_path):
    records = b"\0\x23HEAD\0\x0crefs/heads/a" + b"\0\x61refs/heads/a\0" + b"\xab" * 20
    block = records + b"\0\0\x1c\0\1"
    table = b"REFT\1\0\x10\0" + bytes(16) + b"r" + (28 + len(block)).to_bytes(3) + block + b"REFT"
    folder = tmp_path / ".git/reftable"
    folder.mkdir(parents=True)
    (tmp_path / ".git/HEAD").write_text("ref: refs/heads/.invalid\n")

    def head_with(name, content):
        (folder / name).write_bytes(content)
        (folder / "tables.list").write_text(f"{name}\n")
        return Repository(str(tmp_path)).head()

    assert head_with("whole", table) == ("ab" * 20, "a")
    for at in range(len(table) - 4):
        assert head_with(f"cut-{at}", table[:at]) == (None, None)
        commit, _ = head_with(f"changed-{at}", table[:at] + b"\xff" + table[at + 1 :])
        assert commit is None or commit.count("ab") >= 19
