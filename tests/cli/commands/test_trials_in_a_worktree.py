"""`bisect` and `compare` on a session that ran with `--worktree`."""

import venv
from pathlib import Path

import pytest

from support.evals import fake_provider, named
from support.user import DONE, shell
from support.workspaces import needs_git

pytestmark = needs_git


@pytest.fixture
def repo(user):
    """A repository with an editable install of itself, in a virtual environment that is active."""
    user.write(".gitignore", ".venv/\n")
    user.write("src/mine.py", "ANSWER = 41\n")
    user.git("init", "-qb", "main")
    user.git("config", "user.name", "Test")
    user.git("config", "user.email", "test@example.com")
    user.git("add", ".")
    user.git("commit", "-qm", "first")
    venv.create(environment := user.project / ".venv", symlinks=True)
    [site] = environment.glob("lib/*/site-packages")
    (site / "mine.pth").write_text(f"{user.project}/src\n")
    (site / "dependency.py").write_text("")
    script = f"#!{environment}/bin/python\nimport dependency, mine\nprint(mine.ANSWER)"
    user.write(".venv/bin/answer", script)
    (environment / "bin/answer").chmod(0o755)
    user.env["PATH"] = f"{environment}/bin:{user.env['PATH']}"
    return user


def answers(number):
    return f"echo ANSWER = {number} > src/mine.py"


def in_worktree(user, *commands):
    user.ask("Work.", [shell(*commands), DONE], "--worktree").expect()
    return user.log.stem, Path(user.events()[0]["workspace"])


def test_bisect_runs_each_steps_code_also_after_the_worktree_is_removed(repo):
    session, folder = in_worktree(repo, "touch a", answers(7), "touch b")
    before = repo.files(git=True)
    arguments = "bisect", session, "--link", ".venv", "--", "answer | grep 41"

    for place in (repo.project, folder):
        assert f"exec_command: {answers(7)}" in repo.run(*arguments, cwd=place).expect().out

    assert repo.files(git=True) == before
    repo.run("merge", "--remove").expect()
    assert not folder.exists() and "+ANSWER = 7" in repo.run(*arguments).expect().out


def test_compare_runs_each_models_code_and_adopts_into_the_worktree(repo):
    session, folder = in_worktree(repo, "touch a", "git add a", "git commit -qm second")
    repo.ask("Answer.", [shell(answers(40)), DONE], "--continue").expect()
    before = repo.files(git=True)
    check = "answer | grep 42 && git log --format=%s | grep second"
    check += f" && ! cat {repo.project}/src/mine.py"

    with fake_provider(repo, right=answers(42), wrong=answers(7)):
        arguments = *named("wrong", "right"), "--check", check, "--adopt", "lab/right", "--json"
        runs = repo.run("compare", *arguments).expect().lines[0]["runs"]

    assert [run["outcome"] for run in runs] == ["failed", "passed"]
    assert runs[1]["check_output"].startswith("42\nsecond\n")  # Python printed no error.
    assert (folder / "src/mine.py").read_text() == "ANSWER = 42\n"
    assert repo.files(git=True) == before
    repo.run("merge", session).expect()
    assert repo.read("src/mine.py") == "ANSWER = 42\n"
