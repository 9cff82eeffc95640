import shutil

import pytest

from refold.events.errors import RefoldError

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(not shutil.which("git"), reason="git is not installed"),
]
LOOK = "git status -sb; git diff; git diff --cached; git log --oneline --decorate --all"


async def test_git_shows_the_same_work_and_commits_stay_in_the_tree(source, on_each_backend):
    source.make_repository()
    source.user(
        "echo staged > b; git add b; echo edited > a; echo new > c;"
        "echo '*.log' >> .git/info/exclude; echo x > x.log"
    )
    before = source.contents()

    async with source.tree() as tree:
        assert await tree.run(LOOK) == source.user(LOOK)
        await tree.run("git add -A && git commit -qm mine && git switch -q side")
        assert await tree.run("git log --format=%s main") == "mine\ntwo\none"
        assert await tree.run("git describe --tags") == "v1"

    assert source.contents() == before


async def test_a_linked_worktree_is_copied_with_its_own_branch(source):
    source.make_repository()
    source.user("git worktree add -q ../linked side; echo edited > ../linked/a")

    async with source.tree("../linked") as tree:
        assert await tree.run("git status -sb; git log --format=%s") == "## side\n M a\none"


async def test_a_folder_inside_a_repository_has_the_rest_around_it(source):
    source.write({".gitignore": "*.log\n", "base.json": "base", "lib/b": "", "apps/web/a": "1"})
    source.write({"apps/api/a": ""})
    source.user("git init -q; git add .; git commit -qm one; cd apps/web; echo 2 > a; touch x.log")

    async with source.tree("apps/web") as tree:
        assert tree.folder.name == "web"
        assert await tree.run("git status --porcelain; cat ../../base.json") == "M apps/web/a\nbase"
        await tree.run("echo 2 > ../../base.json", fails=True)
        shown = await tree.run("git add -A && git commit -qm two && git show --name-only --format=")
        assert shown == "apps/web/a"


async def test_a_nested_repository_keeps_its_own_history_and_rules(source):
    source.make_repository()
    source.write({".gitignore": "out/\n", "inner/out/b": "1"})
    source.user("cd inner; git init -q; git add .; git commit -qm inner")

    async with source.tree() as tree:
        assert await tree.run("git -C inner log --format=%s; git -C inner status -s") == "inner"
        assert source.covered(tree.folder) == source.covered(source.workspace)


async def test_a_named_commit_comes_without_what_followed_it(source):
    source.make_repository()
    source.user("git switch -q side")
    files, commit = source.covered(source.workspace), source.user("git rev-parse HEAD")
    source.user("git switch -q main; echo answer > b; git add b")

    async with source.tree(files=files, commit=commit) as tree:
        assert await tree.run("git status -s; git log --all --format=%s") == "one"


@pytest.mark.parametrize("commit", ["1" * 40, "--index-output=x"])
async def test_an_unknown_commit_is_refused_by_name(source, commit):
    source.make_repository()

    with pytest.raises(RefoldError, match=commit):
        async with source.tree(commit=commit):
            pass

    assert not list(source.home.glob("trees/*"))


async def test_a_hidden_path_is_not_copied_linked_or_in_any_object(source):
    source.write({".gitignore": "node_modules/\n", "keys/k": "SECRET old", "a": "1"})
    source.write({"node_modules/p/key": "SECRET", "node_modules/p/index.js": "open"})
    source.user("git init -q; git add .; git commit -qm 1; echo SECRET >keys/k; git commit -qam 2")
    source.write({"a": "2"})
    hidden = [source.workspace / "keys", source.workspace / "node_modules/p/key"]

    async with source.tree(hidden=hidden) as tree:
        everything = await tree.run("git cat-file --batch-all-objects --batch | tr -cd '[:print:]'")
        assert "node_modules/" in everything
        assert "SECRET" not in everything
        await tree.run("grep -R SECRET .", fails=True)
        assert await tree.run("git status -s; cat node_modules/p/index.js") == "M a\nopen"


async def test_no_program_that_the_repository_names_is_run(source):
    source.make_repository()
    ran = source.folder / "ran"
    source.write({".git/hooks/post-index-change": f"#!/bin/sh\ntouch {ran}"})
    source.user("git config core.fsmonitor $PWD/.git/hooks/post-index-change")
    source.user("git config user.name 'Of This Project'")
    source.environment["GIT_DIR"] = str(source.workspace / ".git")

    async with source.tree(commit=source.user("git rev-parse side")) as tree:
        assert await tree.run("git config user.name") == "Of This Project"
        await tree.run("git config core.fsmonitor", fails=True)

    assert not ran.exists()


async def test_a_large_tracked_file_is_readable_and_no_change(source):
    source.user("git init -q; truncate -s 21M big; git add big; git commit -qm big")

    async with source.tree() as tree:
        assert tree.linked == ("big",)
        assert await tree.run("git status -s; wc -c < big") == str(21 * 2**20)
        await tree.run("echo > big", fails=True)


@pytest.mark.parametrize("hide", [[], ["a"]])
async def test_git_need_not_be_installed(source, hide):
    source.make_repository()
    commit = source.user("git rev-parse HEAD")
    source.environment["PATH"] = str(source.folder / "empty")

    async with source.tree(commit=commit, hidden=[source.workspace / p for p in hide]) as tree:
        assert (tree.folder / "a").exists() != bool(hide)
        assert (tree.folder / ".git/objects/info/alternates").exists() != bool(hide)
