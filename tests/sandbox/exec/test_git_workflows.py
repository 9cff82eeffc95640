"""LFS, hooks, submodules, worktrees and monorepos work, or git is stopped before any change."""

import pytest

from support.sandboxed import needs, write

pytestmark = pytest.mark.anyio

STATE = "git show-ref --head; git branch; git status --short -uall; git diff HEAD; git stash list"


async def all_work(project, *commands, **access):
    for command in commands:
        ran = await project.run(command, **access)
        assert (ran.code, ran.notes) == (0, ""), f"{command}: {ran.output}"
        assert "error:" not in ran.output and "warning: " not in ran.output, ran.output
    return ran.output


@needs("git-lfs")
async def test_lfs_files_can_be_compared_committed_and_checked_out(repository):
    repository.user(
        "git lfs install; git lfs track '*.bin'; head -c 2000000 /dev/zero > b.bin;"
        "git add -A; git commit -qm big; head -c 2000000 /dev/urandom > b.bin"
    )
    content = (repository.workspace / "b.bin").read_bytes()

    for mode in ("read-only", "workspace-write"):
        assert "oid sha256" in await all_work(repository, "git status", "git diff", sandbox=mode)
    await all_work(repository, "git commit -qam new", "git switch -q side", "git switch -q main")
    await repository.run("git add a; d=.gi; rm -rf ${d}t/lfs")

    assert (repository.workspace / "b.bin").read_bytes() == content
    assert "OK" in repository.user("git lfs fsck main~ && git lfs fsck")


@needs("pre-commit")
async def test_pre_commit_runs_by_itself_and_as_a_hook_beside_unstaged_changes(repository):
    hook = "{id: a, name: lint, entry: grep -q good, language: system, files: ^a$}"
    write(repository, {".pre-commit-config.yaml": f"repos: [{{repo: local, hooks: [{hook}]}}]"})
    repository.user("pre-commit install; echo good > a; git add -A; echo unstaged > a")

    await all_work(repository, "pre-commit run", "git commit -qm three")

    assert repository.user("git show HEAD:a; cat a") == "good\nunstaged"


async def test_branches_are_tracked_renamed_and_pushed(repository):
    repository.user(
        "git clone -q --bare . ../up.git; git -C ../up.git branch topic;"
        "git remote add origin ../up.git; git fetch -q"
    )

    await all_work(
        repository,
        "git config user.name Me",
        "git switch topic",
        "git branch -m renamed",
        "git switch -c new && git push -u origin new",
        "git branch -d renamed",
        writable=("../up.git",),
    )

    assert repository.user("git config user.name; git config branch.new.remote") == "Me\norigin"
    assert "renamed" not in repository.user("git config -l")


@pytest.mark.parametrize("setting", ["core.fsmonitor x", "remote.a.url x", "submodule.a.update !x"])
async def test_other_settings_do_not_survive_beside_a_call_that_may_change_config(
    repository, setting
):
    before = repository.user("git config --local -l")

    ran = await repository.run(f"git switch -q side; git config {setting}")

    assert repository.user("git config --local -l") == before
    assert "restored config" in ran.notes


async def test_a_submodule_is_cloned_updated_moved_and_removed(repository):
    repository.user(
        "git config --global protocol.file.allow always; git clone -q . ../lib;"
        "git submodule -q add ../lib; git commit -qm lib; git clone -q . ../clone"
    )
    repository.workspace = repository.folder / "clone"

    await all_work(repository, "git submodule update --init", "cat lib/a")
    await repository.next_session()
    await all_work(
        repository,
        "git -C lib checkout -q v1",
        "git submodule update && grep two lib/a",
        "git mv lib moved && git commit -qm moved && git -C moved status",
        "git submodule deinit moved && git rm -q moved",
    )

    assert repository.user("git status --short").split() == ["M", ".gitmodules", "D", "moved"]


async def test_a_worktree_is_added_and_removed_or_refused_whole(repository):
    before = repository.user(STATE)
    outside = await repository.run(f"git worktree add -b topic {repository.user_home}/tree")
    assert repository.user(STATE) == before
    assert f"--writable {repository.user_home}/tree, once" in outside.notes

    await all_work(repository, "git worktree add -qb topic tree")
    await repository.next_session()
    await all_work(
        repository,
        "cd tree && git commit -qm three --allow-empty",
        "git worktree move tree moved",
        "git worktree remove moved",
    )

    assert len(repository.user("git worktree list").splitlines()) == 1


async def test_a_shell_script_that_runs_git_works_the_first_time(repository):
    write(repository, {"bin/release": "#!/bin/sh\necho more >> a\ngit commit -qam more"})
    repository.user("chmod +x bin/release")

    await all_work(repository, "sh -e bin/release", "true && ./bin/release")

    assert repository.user("git show HEAD:a").split() == ["two", "more", "more"]


async def test_another_program_that_runs_git_can_write_when_it_is_run_again(repository):
    write(repository, {"release": "git commit -qm three --allow-empty"})

    first = await repository.run("sh < release")
    if repository.backend == "bubblewrap":
        assert "same command again" in first.notes
        await all_work(repository, "sh < release")

    assert repository.user("git log --format=%s").split() == ["three", "two", "one"]


@pytest.fixture
def monorepo(project):
    """The workspace is `web`. Branch `inner` differs only there, and `other` also outside."""
    project.user(
        "git init -qb main; mkdir web; echo 1 | tee root web/a web/b; git add .; git commit -qm 1;"
        "git switch -qc inner; echo 2 > web/a; git commit -qam inner;"
        "git switch -qc other main; echo 3 | tee root web/b; git commit -qam other;"
        "git format-patch -q -1 -o ..; git switch -q main; git remote add origin .; git fetch -q;"
        "git update-ref refs/remotes/origin/far other; echo 4 | tee root web/a; git stash -q"
    )
    project.workspace /= "web"
    return project


async def test_in_a_subfolder_a_git_call_that_reaches_outside_changes_nothing(monorepo):
    monorepo.user("echo mine > ../root; echo dirty > a; touch ../new")
    before = monorepo.user(STATE)

    for command in (
        *("git checkout other", "git switch far", "git checkout -qb new other; git status"),
        *("git checkout -f", "git checkout other -- ..", "git -C .. restore .", "git rm ../root"),
        *("git merge -m inner other", "git rebase other", "git pull . other", "git reset --hard"),
        *("git cherry-pick other", "git revert main..other", "git am ../../0001-other.patch"),
        *("git stash", "git stash -u -- ../new", "git stash pop", "git bisect start other main"),
    ):
        ran = await monorepo.run(command)

        assert monorepo.user(STATE) == before, command
        assert f"--writable {monorepo.workspace.parent}." in ran.notes, (command, ran.output)
        assert f'`writable: ["{monorepo.workspace.parent}"]`' in ran.notes


async def test_in_a_subfolder_a_git_call_that_stays_inside_works(monorepo):
    monorepo.user("echo mine > ../root")

    await all_work(
        monorepo,
        "git switch -q inner && git checkout -q - && git checkout -qb new",
        "git merge -q inner && git revert --no-edit HEAD && git cherry-pick inner",
        "git checkout other -- b && git restore -SW . && git reset -q HEAD~",
        "git stash -q -- . && git stash pop -q",
    )

    assert monorepo.user("git status --short").split() == ["M", "../root", "M", "a"]


async def test_in_a_subfolder_a_hook_or_an_alias_cannot_apply_half_of_a_checkout(monorepo):
    """pre-commit takes unstaged changes out of the way with this call."""
    monorepo.user(
        "echo mine | tee ../root a; git config alias.co checkout; cd ../.git/hooks;"
        r"printf '#!/bin/sh\ngit checkout -- .' > pre-commit; chmod +x pre-commit"
    )
    before = monorepo.user(STATE)

    for command in ("git commit --allow-empty -m x", "git add b; git co -f other"):
        ran = await monorepo.run(command)

        assert monorepo.user(STATE) == before
        assert "--writable" in ran.notes, ran.output


async def test_with_the_top_writable_a_checkout_in_a_subfolder_is_whole(monorepo):
    await all_work(monorepo, "git checkout -q other", writable=("..",))

    assert monorepo.user("git status --short; cat ../root b") == "3\n3"


async def test_a_remote_that_needs_the_users_keys_says_so(repository):
    repository.install("ssh", "#!/bin/sh\necho Host key verification failed. >&2; exit 255")

    ran = await repository.run("git pull git@localhost:a.git", network=True)

    assert "hides ~/.ssh" in ran.notes and "`outside_sandbox: true`" in ran.notes
