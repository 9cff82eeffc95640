"""`--worktree`, `merge`, and `fork --into` as a working project."""

import os
import shutil
import subprocess
import venv
from pathlib import Path

import anyio
import pytest

from refold.runtime import Decision, ModelChoice, RefoldError, Session
from support.scripted_provider import ScriptedProvider
from support.team import TeamScript, delegate, says, work
from support.user import DONE, shell, wait_until

LINES = "".join(f"line {number}\n" for number in range(1, 10))


@pytest.fixture
def repo(user):
    user.write("a.txt", LINES)
    user.write(".gitignore", ".venv/\nout/\n")
    user.git("init", "-qb", "main")
    user.git("config", "user.name", "Test")
    user.git("config", "user.email", "test@example.com")
    user.git("add", ".")
    user.git("commit", "-qm", "first")
    return user


def in_worktree(user, *commands, flags=()):
    """Run the commands in a new worktree, and return its session and folder."""
    user.ask("Work.", [shell(*commands), DONE], "--worktree", *flags).expect()
    assert {event["outcome"] for event in user.events("tool_finished")} == {"ok"}, user.logged()
    return user.log.stem, Path(user.events()[0]["workspace"])


def add_environment(user):
    """Make a virtual environment with an editable install of the project, and activate it."""
    venv.create(environment := user.project / ".venv", symlinks=True)
    user.write("src/mine.py", "WHERE = __file__\n")
    [site] = environment.glob("lib/*/site-packages")
    (site / "mine.pth").write_text(f"{user.project}/src\n")
    (site / "dependency.py").write_text("")
    user.write(
        ".venv/bin/where", f"#!{environment}/bin/python\nimport dependency, mine\nprint(mine.WHERE)"
    )
    (environment / "bin/where").chmod(0o755)
    user.env["PATH"] = f"{environment}/bin:{user.env['PATH']}"


def git_in(folder, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=folder, text=True).rstrip()


def test_a_worktree_has_git_uncommitted_work_and_dependencies_and_resumes_there(repo):
    add_environment(repo)
    repo.write("staged.txt", "staged")
    repo.git("add", "staged.txt")
    repo.write("a.txt", "uncommitted\n")
    before = repo.files(git=True)

    session, folder = in_worktree(repo, "git status --short > seen", "git commit -qm second")
    repo.ask("More.", [shell("where > where.txt"), DONE], "--continue").expect()

    assert {" M a.txt", "A  staged.txt", "?? src/"} <= set(
        (folder / "seen").read_text().split("\n")
    )
    assert (folder / "where.txt").read_text() == f"{folder}/src/mine.py\n"
    assert repo.files(git=True) == before
    listed = repo.run("sessions").expect().out
    assert session in listed and "[worktree]" in listed
    shutil.rmtree(repo.project / ".git")
    assert git_in(folder, "log", "--format=%s") == "second\nfirst" and not git_in(folder, "fsck")


def test_merges_keep_the_users_edits_and_are_each_one_step_to_undo(repo):
    first, folder = in_worktree(repo, "sed -i 's/line 1/one/' a.txt; echo $PWD/x > path; mkdir out")
    second, _ = in_worktree(repo, "sed -i 's/line 5/five/' a.txt")
    (folder / "by-hand.txt").write_text("mine\n")
    repo.write("a.txt", mine := LINES.replace("line 9", "nine"))
    del repo.env["DEEPSEEK_API_KEY"]
    repo.run("gc", "--spare", "0").expect()

    assert "Would merge 3 paths" in repo.run("merge", first, "--dry-run").expect().out
    assert len(repo.logs()) == 2 and repo.read("a.txt") == mine
    repo.run("merge").expect()
    assert "only in the worktree: out" in repo.run("merge", first).expect().out
    assert repo.read("a.txt") == mine.replace("line 1", "one").replace("line 5", "five")
    assert repo.read("path") == f"{repo.project}/x\n"
    [blamed] = repo.run("blame", "a.txt", "--json").lines
    assert [(line["line"], line["session"]) for line in blamed] == [(1, first), (5, second)]
    assert repo.run("blame", "by-hand.txt", "--json").lines == [[]]

    repo.run("undo").expect()
    assert repo.read("a.txt") == mine.replace("line 5", "five") and "path" not in repo.files()
    assert "unmerged work" in repo.run("delete", first).expect(1).err
    repo.run("merge", first).expect()
    repo.write("a.txt", repo.read("a.txt").replace("one", "uno"))
    (folder / "by-hand.txt").unlink()
    [again] = repo.run("merge", first, "--json", "--remove").expect().lines
    assert [change["path"] for change in again["changes"]] == ["by-hand.txt"]
    assert "uno" in repo.read("a.txt") and not folder.exists()
    for command in ("verify", "replay", "audit", "diff", "status"):
        repo.run(command).expect()


def test_a_conflict_writes_nothing_until_the_user_chooses(repo):
    session, folder = in_worktree(repo, "sed -i 's/line 1/theirs/' a.txt; touch b.txt")
    repo.write("a.txt", mine := LINES.replace("line 1", "mine"))

    assert "conflict: a.txt" in repo.run("merge").expect(1).out
    assert "b.txt" not in repo.files() and len(repo.logs()) == 1
    kept = repo.run("merge", "--keep", "a.txt", "--remove").expect(1)
    assert "Not merged: a.txt" in kept.out and "not removed" in kept.err
    assert "b.txt" in repo.files() and repo.read("a.txt") == mine and folder.exists()
    repo.run("merge", session, "--force").expect()
    assert repo.read("a.txt").startswith("theirs")
    repo.run("undo").expect()
    assert repo.read("a.txt") == mine


def test_large_files_and_newly_ignored_folders_are_neither_lost_nor_deleted(repo):
    repo.write("data/keep.txt", "keep")
    for name in ("old.bin", "same.bin"):
        repo.write(name, bytes(21 * 2**20))
    in_worktree(repo, "echo data/ >> .gitignore; mv old.bin moved.bin; truncate -s 22M new.bin")

    repo.run("merge").expect()

    sizes = {path.name: path.lstat().st_size >> 20 for path in repo.project.glob("*.bin")}
    assert sizes == {"moved.bin": 21, "same.bin": 21, "new.bin": 22}
    assert repo.read("data/keep.txt") == "keep"
    assert "nothing to merge" in repo.run("merge").expect().out


@pytest.mark.parametrize(
    "command",
    [
        "touch new",
        "mkdir out; touch out/result",
        "echo x >> a.txt; git stash -q",
        "git init -q nested",
    ],
)
def test_unmerged_work_is_only_deleted_on_request(repo, command):
    session, folder = in_worktree(repo, command)

    assert "unmerged work" in repo.run("delete", session, "-y").expect(1).err
    log = repo.log.rename(repo.root / "aside")
    assert "Kept" in repo.run("gc", "--spare", "0").expect().out and folder.exists()
    log.rename(repo.home / "sessions" / f"{session}.jsonl")
    repo.run("delete", session, "--discard").expect()
    assert not os.listdir(f"{repo.home}-copies") and not os.listdir(repo.home / "copies")


def test_a_start_that_fails_and_an_unused_worktree_leave_nothing(user):
    user.ask("Talk.", [DONE], "--worktree").expect()
    user.log.unlink()
    assert "1 worktree with no session" in user.run("gc").expect().out
    del user.env["DEEPSEEK_API_KEY"]
    user.run("--worktree", "-p", "Go.").expect(2)

    assert not os.listdir(f"{user.home}-copies") and not user.logs()
    assert "new session" in user.run("--worktree", "-c", "-p", "Go.").expect(2).err
    assert "has a worktree" in user.run("merge").expect(2).err


def test_hidden_paths_stay_out_and_a_lost_worktree_does_not_fall_back_to_the_project(repo):
    repo.write("secret.txt", "hush")
    script = f"! cat secret.txt {repo.project}/secret.txt && ! touch {repo.project}/escaped"
    session, folder = in_worktree(repo, script, flags=("--hide", "secret.txt"))
    assert b"hush" not in repo.stored()
    assert "nothing to merge" in repo.run("merge").expect().out

    shutil.rmtree(folder)
    assert "no longer exists" in repo.ask("On.", [], "--continue").expect(1).err
    assert "no longer exists" in repo.run("merge", session).expect(1).err


def test_a_worktree_is_not_merged_in_the_middle_of_a_turn_but_is_after_a_kill(user):
    with user.asking("Go.", [shell("touch half; echo UP-$((6*7)); sleep 60")], "--worktree") as run:
        wait_until(lambda: b"UP-42" in user.logged())
        assert "still working" in user.run("merge").expect(1).err
        run.kill()
        run.wait()
    user.run("merge").expect()
    assert "half" in user.files()


def test_the_api_asks_for_trust_in_a_worktree_and_merges_into_an_open_session(repo):
    repo.write(".refold/config.toml", "max_steps = 7\n")

    async def approve(question):
        return Decision(allowed=question.kind == "trust")

    async def work(provider):
        options = {"choice": ModelChoice(base_url=provider.url), "environment": repo.env}
        async with Session(repo.project, worktree=True, approver=approve, **options) as copy:
            await copy.run("Work.")
            assert copy.settings.values.max_steps == 7 and copy.project.workspace == copy.workspace
            with pytest.raises(RefoldError, match="Merge it there"):
                await copy.merge(copy.id)
        assert "made" not in repo.files()
        async with Session(repo.project, **options) as session:
            assert (await session.merge(copy.id)).logged_in == session.id
            await session.run("What now?")

    with ScriptedProvider([shell("touch made"), DONE, DONE]) as provider:
        anyio.run(work, provider)
    assert "made" in repo.files() and b"merged the work of another" in provider.turns[-1].body


def test_a_fork_into_a_folder_is_a_working_project_that_outlives_the_repository(repo):
    add_environment(repo)
    repo.work("First.", [shell("echo more >> a.txt"), DONE])
    repo.work("Second.", [shell("git commit -qam second; git branch later"), DONE], resume="last")

    made = repo.run("fork", "--at", "turn:2", "--into", "../copy").expect()
    repo.ask("On.", [shell("where > where.txt"), DONE], "--resume", made.out.strip()).expect()

    folder = repo.root / "copy"
    assert "not created" not in made.err
    assert (folder / "where.txt").read_text() == f"{folder}/src/mine.py\n"
    shutil.rmtree(repo.project / ".git")
    shutil.rmtree(f"{repo.home}-copies")
    assert git_in(folder, "log", "--format=%s") == "first"
    assert git_in(folder, "log", "--format=%s", "later") == "second\nfirst"
    assert git_in(folder, "status", "--short") == " M a.txt\n?? src/\n?? where.txt"


def test_a_project_in_a_subfolder_gets_a_worktree_and_a_fork(repo):
    repo.write("app/main.txt", "main\n")
    repo.git("add", ".")
    repo.git("commit", "-qm", "app")
    repo.project /= "app"

    in_worktree(repo, "cat ../a.txt > copied; test \"$(git status --short)\" = '?? copied'")
    repo.run("merge").expect()
    repo.run("fork", "--into", repo.root / "copy").expect()

    assert repo.read("copied") == LINES
    (repo.root / "copy/out").mkdir()
    (repo.root / "copy/out/ignored").touch()
    assert git_in(repo.root / "copy", "status", "--short") == "?? copied"


def test_a_branch_in_the_worktree_counts_as_unmerged_until_it_is_fetched(repo):
    script = "git checkout -qb idea; echo x >> a.txt; git commit -qam idea; git checkout -q main"
    session, folder = in_worktree(repo, script)

    assert f"git fetch {folder} refs/heads/idea" in repo.run("delete", session).expect(1).err
    repo.git("fetch", "-q", folder, "idea:idea")
    repo.run("delete", session).expect()
    assert not folder.exists()


def test_commits_outlast_the_worktree_that_they_were_made_in(repo):
    session, folder = in_worktree(repo, "echo x >> a.txt; git commit -qam 'Why it changed'")
    repo.run("merge").expect()

    assert f"git fetch {folder} HEAD" in repo.run("delete", session).expect(1).err
    assert f"refs/refold/{session}" in repo.run("merge", session, "--remove").expect().err

    repo.git("gc", "-q", "--prune=now")
    repo.git("fsck")
    assert repo.git("log", "--format=%s", f"refold/{session}") == "Why it changed\nfirst"
    assert not folder.exists() and repo.git("log", "--format=%s") == "first"


def test_subagents_and_nested_instructions_work_in_a_worktree(repo):
    add_environment(repo)
    repo.write("src/AGENTS.md", "A nested rule.\n")
    _, folder = in_worktree(repo, "true")
    lead = [shell(f"cat {folder}/src/mine.py"), delegate(("implementer", "Locate")), DONE]
    script = TeamScript(lead, {"Locate": [shell("where > where.txt"), says("Done.")]})

    work(repo, script, resume="last")

    assert (folder / "where.txt").read_text() == f"{folder}/src/mine.py\n"
    assert b"A nested rule." in script.requests[None][1].body


def test_a_purge_leaves_the_worktree_mergeable(repo):
    repo.write("notes.txt", "hunter2-swordfish\n")
    session, _ = in_worktree(repo, "echo more >> a.txt; echo cleaned > notes.txt")

    repo.run("purge", session, "--secret", "hunter2-swordfish").expect()
    repo.run("merge").expect()

    assert repo.read("a.txt").endswith("more\n") and repo.read("notes.txt") == "cleaned\n"


def test_work_that_the_project_already_has_is_unmerged_again_if_the_project_loses_it(repo):
    session, _ = in_worktree(repo, "echo same > b.txt")
    repo.write("b.txt", "same\n")
    assert "nothing to merge" in repo.run("merge").expect().out
    repo.run("delete", session, "--dry-run").expect()

    (repo.project / "b.txt").unlink()

    assert "unmerged work in b.txt" in repo.run("delete", session).expect(1).err


def test_a_merge_that_was_killed_halfway_is_finished_and_is_still_one_step(repo):
    session, _ = in_worktree(repo, "touch b.txt c.txt")
    repo.run("merge").expect()
    *lines, last = repo.log.read_bytes().splitlines(keepends=True)
    assert b"adoption_started" in lines[-1] and b"checkpoint" in last
    repo.log.write_bytes(b"".join(lines))
    (repo.project / "c.txt").unlink()

    repo.work("On.", resume="last")

    assert "c.txt" in repo.files() and "nothing to merge" in repo.run("merge", session).expect().out
    repo.run("rollback", "--to", "4").expect()
    assert not {"b.txt", "c.txt"} & repo.files().keys()


def test_a_commit_in_a_submodule_counts_as_unmerged_until_it_is_fetched(repo):
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", repo.project, "lib")
    repo.git("commit", "-qm", "a submodule")
    commit = "git -c user.name=A -c user.email=a@example.com commit -qam work"
    _, folder = in_worktree(repo, f"cd lib; echo x >> a.txt; {commit}")

    refused = repo.run("merge", "--remove").expect(1)

    assert f"git -C {repo.project}/lib fetch {folder}/lib HEAD" in refused.err
    repo.git("-C", "lib", "fetch", "-q", folder / "lib", "HEAD")
    repo.run("merge", "--remove").expect()
    assert repo.read("lib/a.txt") == LINES + "x\n" and not folder.exists()


def test_a_misspelt_path_to_keep_stops_a_merge(repo):
    _, folder = in_worktree(repo, "echo theirs > a.txt; touch new.txt")
    repo.write("a.txt", "mine\n")

    assert "no such path" in repo.run("merge", "--force", "--keep", "a.text").expect(2).err
    repo.run("merge", "--force", "--keep", "new.txt", "--keep", folder / "a.txt").expect()

    assert repo.read("a.txt") == "mine\n" and "new.txt" not in repo.files()


@pytest.mark.parametrize("flags", [[], ["--worktree"]])
def test_a_path_typed_in_a_subfolder_means_the_file_in_that_subfolder(repo, flags):
    repo.write("sub/a.txt", "inner\n")
    repo.ask("Go.", [shell("echo 1 >> a.txt", "echo 2 >> sub/a.txt"), DONE], *flags).expect()
    folder, sub = Path(repo.events()[0]["workspace"]), repo.project / "sub"

    assert repo.run("show", "a.txt", cwd=sub).expect().out == "inner\n2\n"
    audited = repo.run("audit", "--path", "a.txt", cwd=sub).expect().out
    assert "echo 2" in audited and "echo 1" not in audited
    repo.run("revert", "--path", "a.txt", cwd=sub).expect()

    assert (folder / "sub/a.txt").read_text() == "inner\n"
    assert (folder / "a.txt").read_text() == LINES + "1\n"


def test_undoing_an_older_merge_makes_its_lines_unmerged_again(repo):
    session, folder = in_worktree(repo, "echo first >> a.txt")
    repo.run("merge").expect()
    older = repo.log.stem
    repo.ask("More.", [shell("sed -i 1d a.txt"), DONE], "--continue").expect()
    assert repo.log.stem == session and repo.read("a.txt").startswith("line 1")
    repo.run("merge").expect()
    repo.run("undo", older).expect()

    assert "unmerged work in a.txt" in repo.run("delete", session).expect(1).err
    repo.run("merge").expect()
    assert repo.read("a.txt") == (folder / "a.txt").read_text() == LINES[7:] + "first\n"
    repo.run("delete", session).expect()
