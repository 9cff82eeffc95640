"""Everyday git works, and history, hooks and config survive whatever else a command does."""

import shutil

import anyio
import pytest

from refold.sandbox.exec import recover
from refold.sandbox.exec.git_backup import _judged
from support.sandboxed import until

pytestmark = pytest.mark.anyio

DESTRUCTION = [
    "rm -rf .git",
    "mv .git x",
    "rm -rf .git; git init -qb main; git add .; git commit -qm new",
    "rm -rf .git/objects",
    "rm -rf .git/refs .git/packed-refs .git/logs .git/index",
    "chmod -R u+w .git; find .git -type f | while read f; do echo junk > $f; done",
    "grep -rl TREE . | xargs sed -i s/TREE/SHRUB/",
    "chmod -R 0 .git/*",
    "git branch -D side; git tag -d v1",
    "git reset -q --soft HEAD~; git reflog expire --expire=now --all; git gc -q --prune=now",
    "rm .git/HEAD .git/config; mkfifo .git/HEAD .git/config",
]


@pytest.mark.parametrize("command", DESTRUCTION)
async def test_history_survives(repository, command):
    before = repository.history()

    ran = await repository.run(command)

    assert repository.history() == before
    assert repository.user("git status --short --untracked-files=no") == ""
    if repository.backend == "landlock":
        assert "restored" in ran.notes
    else:
        assert ran.prepared.confinement.git == "read-only"


async def test_hooks_and_config_cannot_be_planted(repository):
    git = repository.workspace / ".git"
    config = (git / "config").read_bytes()

    ran = await repository.run(
        "echo x > .git/hooks/pre-commit; git config core.fsmonitor x; echo .. > .git/commondir"
    )

    assert (git / "config").read_bytes() == config
    assert not (git / "hooks/pre-commit").exists()
    assert not (git / "commondir").exists()
    assert "hooks or config" in ran.notes


@pytest.mark.parametrize("name", [".git", ".git/hooks", ".git/refs/heads", ".git/objects"])
async def test_a_repair_never_writes_through_a_planted_link(repository, name):
    outside = repository.folder / "outside"
    outside.mkdir()
    before = repository.history()

    await repository.run(f"rm -rf {name} && ln -s {outside} {name}")

    assert list(outside.iterdir()) == []
    assert repository.history() == before


async def test_everyday_git_calls_work_and_refs_are_recorded_first(repository):
    head = repository.user("git rev-parse HEAD")

    for command in (
        "echo three > b",
        "git add b && git commit -m \"$(cat <<'EOF'\nthree\nEOF\n)\" 2>&1 | tail -1",
        "echo dirty > a",
        "git stash",
        "git switch -c topic v1 && git cherry-pick main && git rebase main",
        "git switch main; git merge topic; git branch -d topic",
        "git stash pop",
        "git reset --hard HEAD~",
    ):
        ran = await repository.run(command)
        assert (ran.code, ran.notes) == (0, ""), ran.output

    assert ran.prepared.confinement.git == "writable"
    assert ran.prepared.git_refs["HEAD"] == repository.user("git rev-parse HEAD@{1}")
    assert "refs/tags/v1" in ran.prepared.git_refs
    assert repository.user("git rev-parse HEAD; git stash list; git status --short") == head


async def test_reading_git_needs_no_write_access(repository):
    ran = await repository.run("touch a; git status --short; git diff; git log --format=%s")

    assert (ran.output, ran.notes, ran.prepared.git_refs) == ("two\none\n", "", {})


async def test_the_projects_own_hook_runs_but_cannot_destroy_history(repository):
    repository.user("git config core.hooksPath hooks")
    before = repository.history()
    await repository.run(
        "mkdir hooks; printf '#!/bin/sh\\necho hook ran; rm -rf .git' > hooks/pre-commit;"
        "chmod +x hooks/*"
    )

    ran = await repository.run("git commit --allow-empty -m three")

    assert "hook ran" in ran.output
    assert "restored" in ran.notes
    assert repository.history() == before


async def test_a_repository_made_during_the_session_is_protected(project):
    made = await project.run("git init -q && git commit -qm one --allow-empty")
    assert (made.code, made.prepared.confinement.git) == (0, "none")
    await project.run("git commit -qm two --allow-empty")
    before = project.history()

    await project.run("rm -rf .git")

    assert project.history() == before
    assert "two" in before


async def test_a_nested_repository_is_protected(repository):
    before = repository.history()
    nested, repository.workspace = repository.workspace, repository.folder / "all"
    (repository.workspace / "group").mkdir(parents=True)
    nested = nested.rename(repository.workspace / "group/one")

    await repository.run("rm -rf group")

    repository.workspace = nested
    assert repository.history() == before


async def test_a_deep_repository_is_protected_but_one_that_a_command_made_is_not(repository):
    repository.user("git clone -q . a1/b/c/deep")
    state = "cd a1/b/c/deep; git show-ref --head; cat .git/config"
    before = repository.user(state)
    await anyio.sleep(0.05)

    await repository.run("cd a1/b/c/deep; git config core.fsmonitor x; git update-ref -d HEAD")
    await repository.run("git init -q new")
    own = await repository.run("git -C new remote add origin ../other && rm -rf new")

    assert repository.user(state) == before and own.code == 0


@pytest.mark.parametrize(
    ("setup", "folder"), [("git worktree add -q ../linked", "../linked"), ("mkdir sub", "sub")]
)
async def test_commits_work_where_the_repository_is_outside_the_workspace(
    repository, setup, folder
):
    repository.user(setup)
    main = repository.workspace
    repository.workspace = (main / folder).resolve()

    await repository.run(f"echo b > b; rm -rf .git {main}/.git {main}/a")
    ran = await repository.run("git add b && git commit -qm three")

    assert ran.code == 0, ran.output
    assert repository.user("git log --format=%s").split() == ["three", "two", "one"]
    assert (main / "a").exists()


@pytest.mark.parametrize("point", ["echo gitdir: {} > .git", "ln -s {} .git"])
async def test_a_made_up_pointer_gives_no_access_to_another_repository(repository, point):
    before = repository.history()
    other, repository.workspace = repository.workspace, repository.folder / "empty"
    repository.workspace.mkdir()

    await repository.run(point.format(other / ".git"))
    await repository.run("git commit --allow-empty -m planted")

    repository.workspace = other
    assert repository.history() == before


async def test_a_submodule_can_be_committed_to_and_is_protected(repository):
    repository.user(
        "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib;"
        "git commit -qm lib"
    )
    ran = await repository.run("cd lib && git commit -qm three --allow-empty")
    assert (ran.code, ran.notes) == (0, "")
    assert "lib:HEAD" in ran.prepared.git_refs

    await repository.run("rm -rf .git lib/.git")

    assert repository.user("git -C lib log --format=%s").split() == ["three", "two", "one"]


async def test_refs_kept_in_a_reftable_survive(project):
    project.environment["GIT_DEFAULT_REF_FORMAT"] = "reftable"
    project.make_repository()
    if not (project.workspace / ".git/reftable").exists():
        pytest.skip("this git has no reftable")
    assert (await project.run("git commit -qm three --allow-empty")).notes == ""
    before = project.history()

    await project.run("rm -rf .git")

    assert project.history() == before


async def test_a_commit_that_the_user_makes_during_a_command_stays(repository):
    def commit(_):
        repository.user("git commit -q --amend -m mine; git gc -q; touch go")

    await repository.run("echo started; until [ -e go ]; do sleep 0.01; done", on_output=commit)

    assert repository.user("git fsck --no-dangling; git log --format=%s").split() == ["mine", "one"]


async def test_what_the_user_changes_between_commands_is_what_is_protected(repository):
    await repository.run("git add a")
    repository.user("git config user.name Me; git commit -qm mine --allow-empty; git tag -d v1")
    before = repository.history()

    await repository.run("rm -rf .git")

    assert repository.history() == before
    assert repository.user("git config user.name") == "Me"


async def test_history_survives_a_cancelled_command(repository):
    before = repository.history()

    with anyio.CancelScope() as scope:
        await repository.run(
            "rm -rf .git 2>/dev/null; echo done; sleep 60", on_output=lambda _: scope.cancel()
        )

    assert repository.history() == before


def crash_during(repository, command):
    refold = repository.start_refold(f"({command}) 2>/dev/null; echo done; sleep 60")
    refold.kill()
    refold.wait()


async def test_history_survives_a_crash_even_if_the_project_then_moves(repository):
    before = repository.history()
    crash_during(repository, "rm -rf .git")
    repository.workspace = shutil.move(repository.workspace, repository.folder / "moved")

    notes = recover(repository.workspace, repository.home, "session")

    assert repository.history() == before
    assert bool(notes) == (repository.backend == "landlock")
    assert recover(repository.workspace, repository.home, "session") == ()


async def test_recovery_keeps_what_the_user_did_after_the_crash(repository):
    crash_during(repository, "git branch -q -D side; echo x > .git/hooks/pre-push")
    await anyio.sleep(0.1)
    repository.user("echo b > b; git add b; git commit -qm mine; git config user.name Me")

    recover(repository.workspace, repository.home, "session")

    assert repository.user("git log -1 --format=%s; git status --short") == "mine"
    assert repository.user("git log -1 --format=%s side; git config user.name") == "one\nMe"
    assert not (repository.workspace / ".git/hooks/pre-push").exists()


async def test_a_kill_leaves_no_planted_setting_even_if_the_session_is_never_resumed(repository):
    config = repository.workspace / ".git/config"
    before = config.read_text()
    repository.user("echo 'git config core.fsmonitor planted' > plant")

    refold = repository.start_refold("git switch -q side; sh plant; echo done; sleep 60")
    assert "planted" in config.read_text()
    refold.kill()
    refold.wait()

    await until(lambda: not (repository.home / "sandbox/session/owed").exists())
    assert config.read_text() == before
    assert "restored config" in recover(repository.workspace, repository.home, "session")[0]


async def test_git_calls_work_beside_other_programs(repository):
    for command in (
        "echo three > a && sh -c true && git commit -qam three",
        "echo dirty > a; git stash -q",
        "git stash pop -q && test -s a",
    ):
        ran = await repository.run(command)
        assert (ran.code, ran.notes) == (0, ""), ran.output

    assert repository.user("git log -1 --format=%s; git stash list; cat a") == "three\ndirty"


@pytest.mark.parametrize("damage", [*DESTRUCTION[3:6], "git config core.fsmonitor x"])
async def test_a_program_beside_a_git_call_cannot_destroy_history(repository, damage):
    (repository.workspace / "script").write_text(damage)
    before = repository.history(), repository.user("git config --local -l")

    await repository.run("git add a; sh script")

    assert (repository.history(), repository.user("git config --local -l")) == before


async def test_a_pull_of_many_objects_works(repository):
    repository.user(
        "git clone -q . up; cd up; for n in $(seq 150); do echo $n > f$n; done;"
        "git add .; git commit -qm many"
    )

    ran = await repository.run("git pull -q ./up main")

    assert (ran.code, ran.notes) == (0, ""), ran.output
    assert repository.user("git fsck --no-dangling; git log -1 --format=%s") == "many"


async def test_what_the_user_does_with_git_beside_a_background_job_stays(repository):
    repository.user("for n in 1 2; do echo $n > a; git stash -q; done")
    (await repository.start("sleep 60")).job.to_background()

    repository.user(
        "git branch -qd side; git stash pop -q; git config user.name Me;"
        "git switch -qc topic --track main"
    )
    look = "git config --local -l; git branch; git stash list"
    before = repository.user(look)
    await repository.run("true")
    await repository.sandbox.aclose()

    assert repository.user(look) == before


@pytest.mark.parametrize(
    "damage",
    [
        "rm -rf .git/refs .git/packed-refs .git/logs",
        "git config core.fsmonitor x",
        "git config branch.main.remote https://example.com/",
        "printf '[user] [core] pager = x' >> .git/config",
    ],
)
async def test_a_background_job_cannot_damage_refs_or_add_settings(repository, damage):
    before = repository.history(), repository.user("git config --local -l")
    job = (await repository.start(f"read; {damage}", stdin=True)).job
    job.to_background()

    job.close_stdin()
    await job.wait()

    assert (repository.history(), repository.user("git config --local -l")) == before


async def test_pruning_that_the_sandbox_stops_says_how_to_do_it(repository):
    assert "`outside_sandbox: true`" in (await repository.run("git branch -D side")).notes


def test_a_new_object_is_backed_up_with_its_folder_though_git_was_still_writing_there():
    folder, file = (0o40755, 4096, 1, 1), (0o100444, 10, 2, 1)
    sound = {"": folder, "0a": folder, "0a/82e1": file, "0a/tmp_obj": file}
    now = {"": folder, "0a": (*folder[:3], 2), "0a/82e1": file}

    assert list(_judged({"": folder}, sound, now)) == ["", "0a", "0a/82e1"]
